"""Describes this machine's GPUs, times a few models beside PyTorch, runs the sweep, and writes it
all into one file to send to Pumice's developers. It uses no network, and sends nothing."""

import argparse
import importlib.util
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from pumice import Error
from pumice._command import exit_status, note
from pumice.report._machine import LIBRARIES
from pumice.report._models import FULL_SIZE, MODELS, SMALL
from pumice.report._report import Report
from pumice.report._text import summarize
from pumice.sweep._sweep import add_flags


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m pumice.report", description=__doc__)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=time.strftime("pumice-report-%Y%m%d-%H%M%S.json"),
        metavar="FILE",
        help="Default: pumice-report-DATE-TIME.json",
    )
    parser.add_argument(
        "--models",
        nargs="+",
        choices=MODELS,
        metavar="NAME",
        help=f"Default: {' '.join(FULL_SIZE)}, or with --small, {' '.join(SMALL)}",
    )
    add_flags(parser, most_jobs=4, seconds=600)  # within a laptop's memory and patience
    return parser


def _make(flags: argparse.Namespace) -> int:
    if missing := [name for name in LIBRARIES if importlib.util.find_spec(name) is None]:
        raise Error(f"the report needs {', '.join(missing)}: pip install 'pumice[report]'")
    flags.models = flags.models or list(SMALL if flags.small else FULL_SIZE)
    report = Report(flags)

    def conclude() -> None:
        note(f"the report is in {flags.output}")
        print(summarize(report.document))

    try:
        report.make(flags.output)
    except KeyboardInterrupt:
        conclude()
        raise
    conclude()
    return report.status


def main(arguments: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(arguments)
    return exit_status(lambda: _make(flags))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are ended too
    sys.exit(main())
