"""Times `python -m pumice.llm` from its start to its first text, beside importing what it spares.

The arguments are the command's. Exits with 1 if a later run's text is not the first's.
"""

import os
import statistics
import subprocess
import sys
import time

RUNS = 9


def run(*arguments: str) -> tuple[float, float, bytes]:
    """Seconds to the first byte, the peak of resident megabytes, and all that it printed."""
    start = time.perf_counter()
    words = [sys.executable, *arguments]
    process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    assert process.stdout
    first, seconds = process.stdout.read(1), time.perf_counter() - start
    text = first + process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(words)} failed")
    return seconds, usage.ru_maxrss * 1024 / 1e6, text


def main() -> int:
    command = "-m", "pumice.llm", *sys.argv[1:]
    expected = run(*command)[2]
    imports = "-c", "import torch, transformers; print(flush=True)"
    ours, theirs = zip(*((run(*command), run(*imports)) for _ in range(RUNS)), strict=True)
    first, importing = (statistics.median(own[0] for own in runs) for runs in (ours, theirs))
    print(f"the first text after {first:.2f} s, in at most {max(own[1] for own in ours):.0f} MB")
    print(f"importing torch and transformers takes {importing:.2f} s: {first / importing:.2f}")
    return 0 if all(own[2] == expected for own in ours) else 1


if __name__ == "__main__":
    sys.exit(main())
