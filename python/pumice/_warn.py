import sys
import traceback
import warnings
from types import FrameType


def callers() -> list[FrameType]:
    """The frames from the caller's outwards."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]


def warn(message: str) -> None:
    """Warns at the user's own line, however deep in Pumice or PyTorch this is."""
    ours = ("pumice", "torch", "contextlib", "")
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in callers()]
    level = next((i for i, package in enumerate(packages, 1) if package not in ours), 2)
    warnings.warn(message, stacklevel=level)
