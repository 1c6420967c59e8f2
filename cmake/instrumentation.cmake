# What measuring needs: benchmark suites, build identity, sanitizers and Tracy.
