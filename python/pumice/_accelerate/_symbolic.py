"""Lets ordinary Python take a trace's sizes for the numbers that they stand for.

`int(height * scale)` and `len(x)` must give real numbers, so export holds such a call to the sizes
of its example, and `type` and `isinstance` tell a size from a number. During a trace, the files of
the code that runs get stand-ins for those built-ins.
"""

import contextlib
import dis
import math
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch

from pumice._code import SHADOWED, is_library
from pumice.backend._description import NUMBERS

_MODES = ("is_grad_enabled", "is_inference_mode_enabled")
_PLAIN_KINDS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def _stand_in_for(kind: type, convert: Callable[[Any], Any]) -> type:
    """Called with a symbolic number it gives what `convert` does, and is otherwise `kind`."""

    class StandIn(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return _is_instance(value, kind)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            is_symbolic = len(args) == 1 and type(args[0]) in (torch.SymInt, torch.SymFloat)
            return convert(*args) if is_symbolic else kind(*args, **kwargs)

    return StandIn(kind.__name__, (), {})


def _is_instance(value: Any, kinds: Any) -> bool:
    plain = _PLAIN_KINDS.get(type(value))
    return isinstance(value, kinds) or (plain is not None and isinstance(plain(), kinds))


def _length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else len(value)


_STAND_INS = {
    "float": _stand_in_for(float, torch.sym_float),
    "int": _stand_in_for(int, torch.sym_int),
    "isinstance": _is_instance,
    "len": _length,
    "type": _stand_in_for(type, lambda number: _PLAIN_KINDS[type(number)]),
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
    return needed & {"float", "int", "type"}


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


def _is_called_by_the_model() -> bool:
    return not is_library(sys._getframe(2).f_globals.get("__name__"))


class Observations:
    """What the model's code has met with in a trace, and would not have in a plain call."""

    def __init__(self) -> None:
        self.modes = {name: getattr(torch, name)() for name in _MODES}
        self.conditions: list[str] = []
        """Python source for what it was told of the caller's modes."""
        self.errors: list[BaseException] = []
        """Those that PyTorch raised. If the trace went on, the code has caught them."""

    def _mode(self, name: str) -> Callable[[], bool]:
        real = getattr(torch, name)

        def answer() -> bool:
            if not _is_called_by_the_model():
                return bool(real())
            self.conditions.append(f"torch.{name}() == {self.modes[name]}")
            return bool(self.modes[name])

        return answer

    def _noting_errors(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def convert(number: Any) -> Any:
            try:
                return method(number)
            except RuntimeError as error:
                self.errors += [error] if _is_called_by_the_model() else []
                raise

        return convert

    @contextlib.contextmanager
    def being_made(self) -> Iterator[None]:
        errors = self.errors

        class NotingErrors(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
            def __torch_function__(
                self, call: Any, _: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                try:
                    return call(*args, **kwargs or {})
                except RuntimeError as error:
                    errors.append(error)
                    raise

        with contextlib.ExitStack() as patches:
            for name in _MODES:
                patches.enter_context(mock.patch.object(torch, name, self._mode(name)))
            for kind in NUMBERS:
                for name in vars(kind).keys() & {"__bool__", "__float__", "__index__", "__int__"}:
                    noting = self._noting_errors(getattr(kind, name))
                    patches.enter_context(mock.patch.object(kind, name, noting))
            patches.enter_context(NotingErrors())
            yield


@contextlib.contextmanager
def with_open_sizes(ones: bool) -> Iterator[None]:
    """Export would also fix each size whose root is taken and, but for `ones`, each that is 1."""
    attend, root, is_scalar = (
        torch.nn.functional.scaled_dot_product_attention,
        math.sqrt,
        np.isscalar,
    )

    # Code that passes `length > 1 and ...` passes the symbolic answer where that is false.
    def with_plain_flag(*args: Any, **kwargs: Any) -> Any:
        flags = {name: bool(x) for name, x in kwargs.items() if isinstance(x, torch.SymBool)}
        return attend(*args, **kwargs | flags)

    def any_root(x: Any) -> Any:
        return torch.sym_sqrt(x) if isinstance(x, NUMBERS) else root(x)

    # A text may be a key, so it has the number itself, which fixes that.
    def as_text(number: Any, form: str = "") -> str:
        is_known = _is_called_by_the_model() and number.node.has_hint()
        return format(_PLAIN_KINDS[type(number)](number), form) if is_known else repr(number)

    replacements = [
        (torch.nn.functional, "scaled_dot_product_attention", with_plain_flag),
        (math, "sqrt", any_root),
        (np, "isscalar", lambda x: isinstance(x, NUMBERS) or is_scalar(x)),
        *((kind, name, as_text) for kind in NUMBERS for name in ("__str__", "__format__")),
    ]
    with contextlib.ExitStack() as patches:
        patches.enter_context(torch.fx.experimental._config.patch(backed_size_oblivious=ones))
        for replacement in replacements:
            patches.enter_context(mock.patch.object(*replacement))
        yield
