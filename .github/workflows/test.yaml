name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # The tests include the gate on the suite's counters, which needs no GPU.
  test:
    runs-on: ubuntu-24.04
    # The checks of other platforms take their packages from Debian's archive.
    container: buildpack-deps:bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - run: git config --global --add safe.directory "$PWD"
      - uses: mamba-org/setup-micromamba@v3
      - run: .ci/run

  full:
    if: github.event_name == 'push'
    runs-on: ubuntu-24.04
    timeout-minutes: 240
    env:
      PUMICE_TEST_FULL: 1
    steps:
      - uses: actions/checkout@v7
      - uses: mamba-org/setup-micromamba@v3
      - run: ./dev test --slow

  platforms:
    if: github.event_name == 'push'
    runs-on: ubuntu-24.04
    container: buildpack-deps:bookworm
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v7
      - uses: mamba-org/setup-micromamba@v3
      - run: platforms/check

  preset:
    if: github.event_name == 'push'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        preset: [debug, relwithdebinfo, asan, tsan, lto]
    env:
      PRESET: ${{ matrix.preset }}
    steps:
      - uses: actions/checkout@v7
      - uses: mamba-org/setup-micromamba@v3
      - run: ./dev exec cmake --preset "$PRESET"
      - run: ./dev exec cmake --build --preset "$PRESET"
      - run: ./dev exec ctest --preset "$PRESET"
