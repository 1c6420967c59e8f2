"""Takes what names a person or a machine out of text that others wrote, such as a traceback."""

import contextlib
import getpass
import os
import platform
import re
import sys
import tempfile

_UUID = r"\b[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}\b"
# All of an absolute path but its last name. Those in `_folders` may hold spaces too.
_OTHER_FOLDERS = r"""(?<![\w>/\\.:)\]])([a-z]:[/\\]+|/|\\\\+)([^\s/\\"']+[/\\]+)+"""


def _folders() -> list[str]:
    """Longest first, as patterns that allow any separator, also a backslash that is doubled."""
    known = {os.path.expanduser("~"), tempfile.gettempdir(), os.getcwd(), sys.prefix, *sys.path}
    known |= {os.path.realpath(folder) for folder in known}
    names = [re.split(r"[/\\]", folder.rstrip("/\\")) for folder in sorted(known, key=len)[::-1]]
    return [r"[/\\]+".join(map(re.escape, parts)) for parts in names if len(parts) > 1]


def _names() -> list[str]:
    names = {platform.node(), platform.node().partition(".")[0]}
    with contextlib.suppress(OSError, KeyError, ImportError):  # A container's user may have none.
        names.add(getpass.getuser())
    return [re.escape(name) for name in sorted(names, key=len)[::-1] if name]


def anonymous(text: str) -> str:
    rules = [
        *((rf"(?<![\w>.]){folder}(?![\w.-])", "<folder>") for folder in _folders()),
        (_OTHER_FOLDERS, "<folder>/"),
        (_UUID, "<uuid>"),
        *((rf"(?<![^\W_]){name}(?![^\W_])", "<name>") for name in _names()),
    ]
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text, flags=re.IGNORECASE)
    return text
