"""How the package writes a file: through the engine's routine, as the command does."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO

from pumice import _core
from pumice._core import Error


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
                with open(output.descriptor(), "wb", closefd=False) as stream:
                    shutil.copyfileobj(file, stream)
        else:
            with open(output.descriptor(), "w+b", closefd=False) as file:
                yield file
        output.commit()


@contextlib.contextmanager
def scratch() -> Iterator[IO[bytes]]:
    """A file with no name, which lasts as long as a model that was loaded from it."""
    with _reported("a temporary file"), tempfile.TemporaryFile(prefix="pumice-") as file:
        yield file


def source_of(file: IO[bytes], name: str | os.PathLike[str]) -> _core.Source:
    """All that has been written to `file`, which must not be written to again."""
    file.flush()
    return _core.Source.open_as(file.fileno(), name)
