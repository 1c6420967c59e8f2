"""How the package's commands end: with the statuses of the `pumice` command."""

import os
import signal
import sys
from collections.abc import Callable

from pumice._core import DeviceError, Error

_BROKEN_PIPE = 141  # what a shell gives for SIGPIPE, which Windows lacks


def note(message: object) -> None:
    print(f"pumice: {message}", file=sys.stderr, flush=True)


def _drop_unwritten_output() -> None:
    """Python would try it again on exit, and then end with a traceback and 120."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def exit_status(work: Callable[[], int], if_reader_leaves: int = _BROKEN_PIPE) -> int:
    """What `work` gives, if it ends well and all that it printed could be written."""
    if sys.platform == "win32":  # where a file or a pipe would get the code page
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        status = work()
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return if_reader_leaves
    except (Error, OSError) as error:
        note(f"error: {error}")
        return 3 if isinstance(error, DeviceError) else 2
    finally:
        _drop_unwritten_output()
