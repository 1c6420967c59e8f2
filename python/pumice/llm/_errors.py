import contextlib
from collections.abc import Iterator
from numbers import Integral

from pumice._core import Error


@contextlib.contextmanager
def failing_as(action: str) -> Iterator[None]:
    """transformers and PyTorch report a bad model with exceptions of many kinds."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise Error(f"cannot {action}: {error}") from error


def require_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise Error(f"{name} must be a whole number, {least} or more; it got {value!r}")
