"""Lets ordinary Python compute with a trace's sizes without fixing them.

`int(height * scale)` and `len(x)` must give real numbers, so export holds such a call to the sizes
of its example. During a trace, the files of the code that runs get stand-ins for those built-ins.
"""

import contextlib
import dis
import math
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from pumice._code import SHADOWED
from pumice.backend._description import NUMBERS


def _stand_in_for(kind: type, symbolic: type, convert: Callable[[Any], Any]) -> type:
    class StandIn(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, (kind, symbolic))

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            is_symbolic = len(args) == 1 and isinstance(args[0], torch.SymInt | torch.SymFloat)
            return convert(*args) if is_symbolic else kind(*args, **kwargs)

    return StandIn(kind.__name__, (), {})


def _length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else len(value)


_STAND_INS = {
    "int": _stand_in_for(int, torch.SymInt, torch.sym_int),
    "float": _stand_in_for(float, torch.SymFloat, torch.sym_float),
    "len": _length,
}
assert tuple(_STAND_INS) == SHADOWED


def _needs_real(code: types.CodeType) -> set[str]:
    """The built-ins that it does more with than to call them, or to give them to `isinstance`."""
    needed, callee = set(), None
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL" and "NULL" in step.argrepr:
            callee = step.argval
        elif step.opname == "CALL":
            callee = None
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and callee != "isinstance":
            needed.add(step.argval)
    return needed & _STAND_INS.keys()


class Shadows:
    """Puts the stand-ins into the globals of each function, until one there needs the real ones."""

    def __init__(self) -> None:
        self._scopes: dict[int, dict[str, Any]] = {}
        self._spoilt: set[tuple[int, str]] = set()

    def add(self, frame: types.FrameType) -> None:
        scope = self._scopes[id(frame.f_globals)] = frame.f_globals
        self._spoilt |= {(id(scope), name) for name in _needs_real(frame.f_code)}
        for name, stand_in in _STAND_INS.items():
            if (id(scope), name) not in self._spoilt:
                scope.setdefault(name, stand_in)
            elif scope.get(name) is stand_in:
                del scope[name]

    def remove(self) -> None:
        for scope in self._scopes.values():
            for name, stand_in in _STAND_INS.items():
                if scope.get(name) is stand_in:
                    del scope[name]


@contextlib.contextmanager
def with_open_sizes(ones: bool) -> Iterator[None]:
    """Export would also fix each size whose root is taken and, but for `ones`, each that is 1."""
    attend, root = torch.nn.functional.scaled_dot_product_attention, math.sqrt

    # Code that passes `length > 1 and ...` passes the symbolic answer where that is false.
    def with_plain_flag(*args: Any, **kwargs: Any) -> Any:
        flags = {name: bool(x) for name, x in kwargs.items() if isinstance(x, torch.SymBool)}
        return attend(*args, **kwargs | flags)

    def any_root(x: Any) -> Any:
        return torch.sym_sqrt(x) if isinstance(x, NUMBERS) else root(x)

    with (
        torch.fx.experimental._config.patch(backed_size_oblivious=ones),
        mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", with_plain_flag),
        mock.patch.object(math, "sqrt", any_root),
    ):
        yield
