"""Runs seeded random blocks of layers on a GPU, at real sizes and in several precisions, and
compares them with eager PyTorch. Failures and the summary go to standard output."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence

from pumice import Error
from pumice._command import exit_status, note
from pumice.sweep._summary import describe_failure, summarize
from pumice.sweep._sweep import COMMAND, Sweep, add_flags


def _judge(sweep: Sweep) -> int:
    if importlib.util.find_spec("torch") is None:
        raise Error("the sweep needs PyTorch: pip install 'pumice[sweep]'")
    try:
        for outcome in sweep.run():
            if outcome.failure:
                print(describe_failure(outcome, sweep.repeat_command(outcome.seed)), flush=True)
    finally:
        if sweep.outcomes:
            print(summarize(sweep.outcomes, sweep.device, sweep.seconds), flush=True)
    if not sweep.outcomes:
        note("error: no block was started, so nothing was judged. Give more --seconds")
        return 1
    return int(any(outcome.failure for outcome in sweep.outcomes))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=COMMAND, description=__doc__)
    add_flags(parser, most_jobs=16)
    sweep = Sweep(parser.parse_args(arguments))
    return exit_status(lambda: _judge(sweep))


if __name__ == "__main__":
    sys.exit(main())
