"""What Python code names, and which of it has run."""

import contextvars
import dis
import functools
import hashlib
import sys
import traceback
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from pumice import _core

_LIBRARIES = {
    *sys.stdlib_module_names, "mpmath", "networkx", "numpy", "optree", "pumice", "sympy", "torch",
    "typing_extensions",
} - {"__main__"}  # fmt: skip
SHADOWED = ("float", "int", "isinstance", "len", "type")
"""The built-ins that have stand-ins among the globals during a trace, and are no state."""
_USE_GLOBALS = ("DELETE_GLOBAL", "LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL")


def is_library(module_name: Any) -> bool:
    """Whether it is of Python, NumPy or PyTorch, or of what those use."""
    return str(module_name).partition(".")[0] in _LIBRARIES


def digest_of(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _inner(code: types.CodeType) -> list[types.CodeType]:
    return [item for item in code.co_consts if isinstance(item, types.CodeType)]


def names_in(code: types.CodeType) -> list[str]:
    texts = (item for item in code.co_consts if isinstance(item, str) and item.isidentifier())
    return [*code.co_names, *texts, *(name for item in _inner(code) for name in names_in(item))]


@functools.lru_cache(maxsize=1 << 14)
def globals_in(code: types.CodeType) -> list[str]:
    """Without the names of attributes, which a script may well give to its variables too."""
    if "globals" in code.co_names:
        return names_in(code)
    own = (step.argval for step in dis.get_instructions(code) if step.opname in _USE_GLOBALS)
    return [*own, *(name for item in _inner(code) for name in globals_in(item))]


@functools.lru_cache(maxsize=1 << 14)
def digest_of_code(code: types.CodeType) -> str:
    """The same in every process, and wherever the code stands in its file."""

    def constant(item: Any) -> Any:
        if isinstance(item, types.CodeType):
            return digest_of_code(item)
        return sorted(map(repr, item)) if isinstance(item, frozenset) else item

    return digest_of(
        code.co_code, code.co_names, code.co_varnames, [*map(constant, code.co_consts)]
    )


class Run(NamedTuple):
    """A function that has run."""

    code: str
    """Its digest."""
    home: str
    names: tuple[str, ...]
    global_names: tuple[str, ...]


class Scope:
    """The functions of a call. To follow only these keeps a search from crossing whole packages."""

    def __init__(self, runs: Iterable[Run] = ()) -> None:
        self.runs = list(runs)
        self.listeners: list[Callable[[Run], None]] = []

    def record(self, call: Callable[[], Any], on_entry: Callable[[types.FrameType], None]) -> Any:
        """Makes it. `on_entry` and the listeners hear of each function before it first runs."""
        earlier = sys.getprofile()
        _core.watch_calls(functools.partial(self._on_call, on_entry))
        try:
            return call()
        finally:
            sys.setprofile(earlier if callable(earlier) else None)

    def _on_call(self, on_entry: Callable[[types.FrameType], None], frame: types.FrameType) -> bool:
        code, home = frame.f_code, str(frame.f_globals.get("__name__"))
        if is_library(home):
            return True
        for caller, _ in traceback.walk_stack(frame):
            if caller.f_code is Scope.record.__code__:
                break
            if caller.f_code.co_name == "<module>":  # What an import runs is no part of the call.
                return False
        run = Run(digest_of_code(code), home, (*names_in(code),), (*globals_in(code),))
        if run not in self.runs:
            self.runs.append(run)
            for listener in list(self.listeners):
                listener(run)
        on_entry(frame)
        return True


current_scope: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("scope", default=None)
"""If there is one, a snapshot of a module starts with what has run in it, and grows with it."""
