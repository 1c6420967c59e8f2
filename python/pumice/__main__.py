"""The `pumice` command, which is a program of its own inside the package."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from pumice import _core


def main() -> None:
    command = Path(_core.__file__).parent / "bin" / "pumice"
    if sys.platform == "win32":
        # There `execv` neither waits nor quotes. Ctrl-C reaches the command by itself.
        signal.signal(signal.SIGINT, lambda *_: None)
        sys.exit(subprocess.call([command.with_suffix(".exe"), *sys.argv[1:]]))
    os.execv(command, ["pumice", *sys.argv[1:]])


if __name__ == "__main__":
    main()
