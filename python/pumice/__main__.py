"""The `pumice` command, which is a program of its own inside the package."""

import os
import sys
from pathlib import Path

from pumice import _core


def main() -> None:
    command = Path(_core.__file__).parent / "bin" / "pumice"
    os.execv(command, ["pumice", *sys.argv[1:]])


if __name__ == "__main__":
    main()
