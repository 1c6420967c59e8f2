"""Exports a module so that the program does what its calls would, or refuses."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from pumice._code import current_scope
from pumice._core import Error
from pumice._modes import refuse_autocast
from pumice._python_state import guard_iterators, guard_seed, refuse_state, watching
from pumice._second_call import Arguments, compare_calls
from pumice._signature import SIGNATURE_KEY
from pumice._traceable import traceable_functions
from pumice._unchanged import unchanged

_Kind = inspect.Parameter


def export(module: Any, args: Any, kwargs: dict[str, Any], dynamic_shapes: Any) -> Any:
    """Takes a module, a function or an ExportedProgram, and leaves it as it was."""
    if isinstance(module, torch.export.ExportedProgram):
        return module
    refuse_autocast(torch)
    module = _as_module(module)
    parameters = _parameters_of(module.forward)
    positional = [name for name, p in parameters.items() if p.kind <= _Kind.POSITIONAL_OR_KEYWORD]
    # The flat inputs, which C++ and the command take by position, then have forward's order too.
    kwargs = {name: kwargs[name] for name in [*parameters, *kwargs] if name in kwargs}
    args, kwargs = _as_examples(args, kwargs)
    with unchanged((args, kwargs)):  # A failed export leaves marks on tensors.
        program, _ = trace(module, (args, kwargs), dynamic_shapes, positional)

    given = dict(zip(positional, args, strict=False)) | kwargs
    others = [name for name in kwargs if name not in parameters]
    keeps_order = _depends_on_key_order(module, program, others)
    custom = program.graph_module.meta.get("custom", {})
    program.graph_module.meta["custom"] = custom | {
        SIGNATURE_KEY: {
            "positional": positional[: len(args)] if _intercepts_calls(module) else positional,
            "defaults": {
                name: parameter.default
                for name, parameter in parameters.items()
                if _may_record(parameter.default, given.get(name))
            },
            "keyword_order": others if keeps_order else [],
            "keeps_key_order": keeps_order,
        }
    }
    return program


def _as_module(function: Callable[..., Any]) -> Any:
    if isinstance(function, torch.nn.Module):
        has_hooks = function._forward_hooks or function._forward_pre_hooks
        # Under torch.compile, the user's module is inside another.
        return function if has_hooks else getattr(function, "_orig_mod", function)
    module = torch.nn.Module()
    module.forward = function
    return module


def _as_examples(args: Any, kwargs: dict[str, Any]) -> Arguments:
    seen: set[int] = set()

    def example(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
        # Given one tensor for two arguments, export would read the same argument for both.
        if isinstance(value, torch.Tensor) and id(value) in seen:
            return value.clone()
        seen.add(id(value))
        return value

    args = tuple(args) if type(args) in (tuple, list) else (args,)
    examples: Arguments = tree_map(example, (args, kwargs))
    return examples


def _is_constant(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)


def _may_record(default: Any, given: Any) -> bool:
    """A text may be a path or a secret, so it is saved only if the example has it anyway."""
    is_plain = _is_constant(default) and _is_constant(given)
    return is_plain and (type(default) is not str or default == given)


def _parameters_of(function: Any) -> dict[str, inspect.Parameter]:
    """Those with names. A decorator that has its own is believed over the function inside it."""
    variadic = (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD)
    while True:
        try:
            parameters = inspect.signature(function, follow_wrapped=False).parameters
        except (TypeError, ValueError):  # It is not written in Python.
            return {}
        named = {name: p for name, p in parameters.items() if p.kind not in variadic}
        passes_on = [p.kind in variadic for p in parameters.values()][:1] == [True]
        if not (passes_on and hasattr(function, "__wrapped__")):
            return named
        inner = function.__wrapped__
        function = MethodType(inner, function.__self__) if inspect.ismethod(function) else inner


def _has_own_call(module: Any) -> bool:
    is_graph = isinstance(module, torch.fx.GraphModule)  # Its own only improves tracebacks.
    return type(module).__call__ is not torch.nn.Module.__call__ and not is_graph


def _intercepts_calls(module: Any) -> bool:
    """Whether something before `forward` can tell an argument by position from one by name."""
    return bool(module._forward_pre_hooks) or _has_own_call(module)


@contextlib.contextmanager
def _tracing(module: Any) -> Iterator[None]:
    with (
        unchanged(module) as tensors,
        torch.no_grad(),
        traceable_functions(),
        guard_seed(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "The tensor attribute.* assigned during export")
        guard_iterators(module)
        try:
            yield
        finally:
            if scope := current_scope.get():
                scope.listeners.clear()
        # Tracing really computes with small tensors that are not buffers.
        if names := tensors.changes():
            refuse_state(names)


def trace(
    module: Any, examples: Arguments, dynamic_shapes: Any, positional: list[str]
) -> tuple[Any, list[str]]:
    """The program, and the names under which `forward` keeps what it computed from its inputs."""
    with _tracing(module), watching(module, positional) as calls:
        try:
            program = torch.export.export(module, *examples, dynamic_shapes=dynamic_shapes)
        except Error:
            raise
        except Exception as error:  # It may come from the user's code, so it may be of any kind.
            changed = [f", whose forward changes {n}" for call in calls for n in call.changes]
            raise Error(
                f"torch.export cannot trace this model{''.join(changed[:1])}: {error}\n"
                'torch.compile(module, backend="pumice") takes any Python code.'
            ) from error
    changes = [name for call in calls for name in call.changes]
    if changes or _has_own_call(module) or any(call.may_read_a_clock() for call in calls):
        with _tracing(module):
            second = compare_calls(module, program)
        if not second.is_same:
            refuse_state(second.names or changes or ["a value from a clock or a random source"])
    return program, [name for call in calls for name in call.kept_results]


def _is_dict(value: Any) -> bool:
    return isinstance(value, dict) and type(value).__module__ in ("builtins", "collections")


def _rotated(tree: Any) -> Any:
    """The same, with every key of every dict in another place."""

    def rotate(value: Any) -> Any:
        if not _is_dict(value):
            return value
        keys, rotated = list(value), value.copy()
        rotated.clear()
        rotated.update({key: _rotated(value[key]) for key in keys[1:] + keys[:1]})
        return rotated

    return tree_map(rotate, tree, is_leaf=_is_dict)


def _has_key_order(tree: Any) -> bool:
    dicts = filter(_is_dict, tree_leaves(tree, is_leaf=_is_dict))
    return any(len(value) > 1 or _has_key_order(list(value.values())) for value in dicts)


def _depends_on_key_order(module: Any, program: Any, other_keywords: list[str]) -> bool:
    """Whether `forward` goes through a dict among its arguments, or `**kwargs`, in order."""
    args, kwargs = program.example_inputs
    if len(other_keywords) < 2 and not _has_key_order([args, *kwargs.values()]):
        return False

    def rearrange(arguments: Arguments) -> Arguments:
        args, kwargs = arguments
        order = [*(k for k in kwargs if k not in other_keywords[:1]), *other_keywords[:1]]
        return _rotated(args), {name: _rotated(kwargs[name]) for name in order}

    with _tracing(module):
        return not compare_calls(module, program, rearrange).is_same
