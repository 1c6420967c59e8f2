"""Prints the table of supported operators, or with --write puts it at the end of operators.md."""

import argparse
import itertools
from pathlib import Path

from pumice import _core

HEADER = "| Operator | Overloads |\n|---|---|\n"


def table() -> str:
    targets = [name.split(".")[1:] for name in _core.operators() if name.startswith("aten.")]
    rows = (
        f"| `{name}` | {', '.join(overload for _, overload in overloads)} |\n"
        for name, overloads in itertools.groupby(sorted(targets), lambda target: target[0])
    )
    return HEADER + "".join(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    if parser.parse_args().write:
        page = Path(__file__).with_name("operators.md")
        page.write_text(page.read_text().partition(HEADER)[0] + table())
    else:
        print(table(), end="")
