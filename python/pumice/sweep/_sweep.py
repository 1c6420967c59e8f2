"""One sweep: its flags, its progress and the outcomes so far."""

import argparse
import itertools
import math
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator

from pumice._command import note
from pumice.sweep._forms import RUNS_PER_BLOCK
from pumice.sweep._outcome import Outcome
from pumice.sweep._workers import Settings, run_blocks

COMMAND = "python -m pumice.sweep"
_PROGRESS_SECONDS = 10


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0; it got {text}")
    return int(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**62:
        raise argparse.ArgumentTypeError(f"must be a whole number from 0 to 2^62; it got {text}")
    return int(text)


def add_flags(parser: argparse.ArgumentParser, most_jobs: int, seconds: float = math.inf) -> None:
    """`most_jobs` and `seconds` are defaults. Each job has its own memory on the GPU."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    add = parser.add_argument
    add("--device", metavar="X", help="An index or part of a name. Default: the best hardware GPU")
    add("--small", action="store_true", help="Sizes that a software driver can run")
    add(
        "--blocks",
        type=_count,
        default=583,
        metavar="N",
        help=f"How many, each with {RUNS_PER_BLOCK} runs. Default: %(default)s",
    )
    add("--first-seed", type=_seed, default=0, metavar="S", help="Default: %(default)s")
    add("--seed", type=_seed, nargs="+", metavar="S", help="Run only these blocks")
    add(
        "--seconds",
        type=_count,
        default=seconds,
        metavar="N",
        help="Start no block after this. Default: %(default)s",
    )
    add(
        "--jobs",
        type=_count,
        default=min(cores, most_jobs),
        metavar="N",
        help=f"Worker processes. Default: one for each core, up to {most_jobs}",
    )
    add(
        "--timeout",
        type=_count,
        default=180,
        metavar="N",
        help="Seconds after which one run counts as hung. Default: %(default)s",
    )


class Sweep:
    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags = flags
        self.outcomes: list[Outcome] = []
        self.device = ""
        self.start = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.start

    def repeat_command(self, seed: int) -> str:
        """Quoted for this system's shell."""
        words = ["--small"] if self.flags.small else []
        words += ["--device", self.flags.device] if self.flags.device else []
        join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
        return f"{COMMAND} {join([*words, '--seed', str(seed)])}"

    def run(self) -> Iterator[Outcome]:
        """Gives each outcome as it comes."""
        flags = self.flags
        seeds = flags.seed or range(flags.first_seed, flags.first_seed + flags.blocks)
        in_time = itertools.takewhile(lambda _: self.seconds < flags.seconds, seeds)
        settings = Settings(flags.device, flags.small, flags.timeout)
        shown_at, failures = 0.0, 0
        for outcome in run_blocks(in_time, min(flags.jobs, len(seeds)), settings, self._on_open):
            self.outcomes.append(outcome)
            failures += bool(outcome.failure)
            yield outcome
            if self.seconds > shown_at + _PROGRESS_SECONDS:
                shown_at, total = self.seconds, len(seeds) * RUNS_PER_BLOCK
                note(f"{len(self.outcomes)} of {total} runs in {shown_at:.0f} s, {failures} failed")

    def _on_open(self, device: str) -> None:
        if not self.device:
            note(f"running on {device}")
            self.device, self.start = device, time.monotonic()
