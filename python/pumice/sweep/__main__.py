"""Runs seeded random blocks of layers on a GPU, at real sizes and in several precisions, and
compares them with eager PyTorch. Failures and the summary go to standard output."""

import argparse
import importlib.util
import itertools
import math
import os
import shlex
import sys
import time
from collections.abc import Sequence

from pumice import Error
from pumice._command import exit_status, note
from pumice.sweep._forms import RUNS_PER_BLOCK
from pumice.sweep._outcome import Outcome
from pumice.sweep._summary import describe_failure, summarize
from pumice.sweep._workers import Settings, run_blocks

_COMMAND = "python -m pumice.sweep"
_MOST_DEFAULT_JOBS = 16  # Each has its own memory on the GPU.
_PROGRESS_SECONDS = 10


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0; it got {text}")
    return int(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**62:
        raise argparse.ArgumentTypeError(f"must be a whole number from 0 to 2^62; it got {text}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    parser = argparse.ArgumentParser(prog=_COMMAND, description=__doc__)
    add = parser.add_argument
    add("--device", metavar="X", help="An index or part of a name. Default: the best hardware GPU")
    add("--small", action="store_true", help="Sizes that a software driver can run")
    add(
        "--blocks",
        type=_count,
        default=420,
        metavar="N",
        help=f"How many, each with {RUNS_PER_BLOCK} runs. Default: %(default)s",
    )
    add("--first-seed", type=_seed, default=0, metavar="S", help="Default: %(default)s")
    add("--seed", type=_seed, nargs="+", metavar="S", help="Run only these blocks")
    add("--seconds", type=_count, default=math.inf, metavar="N", help="Start no block after this")
    add(
        "--jobs",
        type=_count,
        default=min(cores, _MOST_DEFAULT_JOBS),
        metavar="N",
        help=f"Worker processes. Default: one for each core, up to {_MOST_DEFAULT_JOBS}",
    )
    add(
        "--timeout",
        type=_count,
        default=180,
        metavar="N",
        help="Seconds after which one run counts as hung. Default: %(default)s",
    )
    return parser


class _Sweep:
    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags = flags
        self.outcomes: list[Outcome] = []
        self.device = ""
        self.start = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.start

    def on_open(self, device: str) -> None:
        if not self.device:
            note(f"running on {device}")
            self.device, self.start = device, time.monotonic()

    def run(self) -> None:
        flags = self.flags
        seeds = flags.seed or range(flags.first_seed, flags.first_seed + flags.blocks)
        command = _COMMAND + " --small" * flags.small
        command += f" --device {shlex.quote(flags.device)}" if flags.device else ""
        in_time = itertools.takewhile(lambda _: self.seconds < flags.seconds, seeds)
        settings = Settings(flags.device, flags.small, flags.timeout)
        shown_at, failures = 0.0, 0
        for outcome in run_blocks(in_time, min(flags.jobs, len(seeds)), settings, self.on_open):
            self.outcomes.append(outcome)
            if outcome.failure:
                failures += 1
                print(describe_failure(outcome, command), flush=True)
            if self.seconds > shown_at + _PROGRESS_SECONDS:
                shown_at, total = self.seconds, len(seeds) * RUNS_PER_BLOCK
                note(f"{len(self.outcomes)} of {total} runs in {shown_at:.0f} s, {failures} failed")


def _judge(sweep: _Sweep) -> int:
    if importlib.util.find_spec("torch") is None:
        raise Error("the sweep needs PyTorch: pip install 'pumice[sweep]'")
    try:
        sweep.run()
    finally:
        if sweep.outcomes:
            print(summarize(sweep.outcomes, sweep.device, sweep.seconds), flush=True)
    if not sweep.outcomes:
        note("error: no block was started, so nothing was judged. Give more --seconds")
        return 1
    return int(any(outcome.failure for outcome in sweep.outcomes))


def main(arguments: Sequence[str] | None = None) -> int:
    sweep = _Sweep(_parser().parse_args(arguments))
    return exit_status(lambda: _judge(sweep))


if __name__ == "__main__":
    sys.exit(main())
