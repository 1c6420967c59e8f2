"""How the package writes a file, through the engine's routine, and tells that one has changed."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from typing import IO

from pumice import _core
from pumice._core import Error

# On Windows the engine has the system's handles, since a descriptor belongs to one C runtime.
if sys.platform == "win32":
    import msvcrt

    _handle_of = msvcrt.get_osfhandle

    def _descriptor_of(handle: int) -> int:
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
else:
    _handle_of = _descriptor_of = int


@contextlib.contextmanager
def _reported(name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot write {name}: {error.strerror or error}") from error


@contextlib.contextmanager
def writing(path: str | os.PathLike[str], is_cached: bool = False) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` if the block ends well, and else leaves no trace."""
    with contextlib.closing(_core.OutputFile(path, is_cached)) as output, _reported(path):
        if _core.is_pipe_or_device(path):
            with scratch() as file:
                yield file
                file.seek(0)
                with open(_descriptor_of(output.duplicate()), "wb") as stream:
                    shutil.copyfileobj(file, stream)
        else:
            with open(_descriptor_of(output.duplicate()), "w+b") as file:
                yield file
        output.commit()


@contextlib.contextmanager
def scratch(folder: str | os.PathLike[str] | None = None) -> Iterator[IO[bytes]]:
    """A file with no name, which lasts as long as a model that was loaded from it."""
    with (
        _reported("a temporary file"),
        tempfile.TemporaryFile(prefix="pumice-", dir=folder) as file,
    ):
        yield file


def source_of(file: IO[bytes], name: str | os.PathLike[str]) -> _core.Source:
    """All that has been written to `file`, which must not be written to again."""
    file.flush()
    return _core.Source.open_as(_handle_of(file.fileno()), name)


def revision_of(path: str | os.PathLike[str]) -> tuple[int, ...]:
    facts = os.stat(path)
    # Unlike the other two, the inode and its change time cannot be set back.
    return facts.st_size, facts.st_mtime_ns, facts.st_ino, facts.st_ctime_ns
