"""Compiles Pumice's shaders with Mesa's real drivers, on fake devices that execute nothing.

The drivers come from Debian unstable, through this machine's apt configuration or from the archive
that DEBIAN_MIRROR names. They are kept in .dev/debian; delete that to update them.
The exit status is 0 if all is well, 1 if not, and 77 if the drivers cannot be fetched.
"""

import argparse
import os
import sys

from . import targets
from .check import check
from .chips import CHIPS, Chip, ChipError

# Each family. Intel has two, since only the later one uses its matrix units.
QUICK = ["radv-navi31", "anv-tgl", "anv-bmg", "nvk-ampere", "turnip-a750", "asahi-m1"]


def chip_named(name: str) -> Chip:
    if name not in CHIPS:
        raise argparse.ArgumentTypeError(f"no chip is named {name}. They are {', '.join(CHIPS)}")
    return CHIPS[name]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("platforms/drivers", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="name the chips")
    run = commands.add_parser("run", help="run a binary under one chip; its children see no GPU")
    run.add_argument("chip", type=chip_named)
    run.add_argument("program", help="such as pumice or python")
    run.add_argument("arguments", nargs=argparse.REMAINDER)
    checking = commands.add_parser("check", help="compile every template, and count the spills")
    which = checking.add_mutually_exclusive_group()
    which.add_argument("chips", type=chip_named, nargs="*", default=[], help="default: all")
    which.add_argument("--quick", action="store_true", help=f"only {', '.join(QUICK)}")
    checking.add_argument("--spills", action="store_true", help="list the pipelines that spill")
    commands.add_parser("capture", help="rewrite the built-in targets that come from these drivers")
    return parser.parse_args()


def main(given: argparse.Namespace) -> int:
    match given.command:
        case "list":
            for chip in CHIPS.values():
                print(f"{chip.name:16}{chip.product}")
        case "run":
            words = given.chip.command([given.program, *given.arguments])
            os.execve(words[0], words, given.chip.environment())
        case "check":
            chosen = given.chips or [CHIPS[name] for name in (QUICK if given.quick else CHIPS)]
            return check(chosen, given.spills)
        case "capture":
            targets.capture()
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(parse()))
    except ChipError as error:
        sys.exit(f"FAILED: {error}")
