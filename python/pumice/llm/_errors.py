import contextlib
import math
from collections.abc import Iterator
from importlib.util import find_spec
from numbers import Integral

from pumice._core import Error


class ContextError(Error):
    """A prompt is longer than the model's cache."""

    @classmethod
    def of(cls, count: object, most: int) -> "ContextError":
        return cls(
            f"the prompt has {count} tokens, but the cache holds {most}; "
            "shorten it, or raise the context length"
        )


def require_packages(user: str, extra: str, *packages: str) -> None:
    if missing := [name for name in packages if not find_spec(name)]:
        raise Error(f"{user} needs {' and '.join(missing)}: install pumice[{extra}]")


@contextlib.contextmanager
def failing_as(action: str) -> Iterator[None]:
    """transformers and PyTorch report a bad model with exceptions of many kinds."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise Error(f"cannot {action}: {error}") from error


def require_count(name: str, value: object, least: int, most: float = math.inf) -> None:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        bounds = f"{least} or more" if most == math.inf else f"from {least} to {most}"
        raise Error(f"{name} must be a whole number, {bounds}; it got {value!r}")
