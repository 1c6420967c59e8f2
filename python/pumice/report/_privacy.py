"""Takes what names a person or a machine out of text that others wrote, such as a traceback."""

import contextlib
import getpass
import os
import platform
import re
import sys
import sysconfig
import tempfile

_UUID = r"\b[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}\b"
# The folders at the start of a path. Where a space may or may not end it, more is taken out.
_FOLDERS = r"""(?:[^/\\"'\n:<>]*[^\s/\\"':<>][/\\]+)*"""
_ABSOLUTE = rf"(?<![\w>/\\.)\]])(?:[a-z]:|~)?[/\\]+(?=[^\s/\\]){_FOLDERS}"


def _patterns(folders: set[str]) -> list[str]:
    """Longest first. They allow any separator, also a backslash that is doubled."""
    both = folders | {os.path.realpath(folder) for folder in folders}
    names = [re.split(r"[/\\]", folder.rstrip("/\\")) for folder in sorted(both, key=len)[::-1]]
    patterns = [r"[/\\]+".join(map(re.escape, parts)) for parts in names if len(parts) > 1]
    return [rf"(?<![\w>.]){pattern}(?![\w.-])" for pattern in patterns]


def _names() -> list[str]:
    names = {platform.node(), platform.node().partition(".")[0]}
    with contextlib.suppress(OSError, KeyError, ImportError):  # A container's user may have none.
        names.add(getpass.getuser())
    return [re.escape(name) for name in sorted(names, key=len)[::-1] if name]


def anonymous(text: str) -> str:
    libraries = {sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}
    own = {os.path.expanduser("~"), tempfile.gettempdir(), os.getcwd(), sys.prefix, *sys.path}
    rules = [
        # Below these, folders are those of packages, which say where a fault lies.
        *((folder, "<folder>") for folder in _patterns(libraries)),
        *((rf"{folder}([/\\]+{_FOLDERS})?", "<folder>/") for folder in _patterns(own)),
        (_ABSOLUTE, "<folder>/"),
        (_UUID, "<uuid>"),
        *((rf"(?<![^\W_]){name}(?![^\W_])", "<name>") for name in _names()),
    ]
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text, flags=re.IGNORECASE)
    return text
