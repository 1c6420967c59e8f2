"""Finds every place in which a model can keep Python state.

The search follows attributes, containers, closures and the globals that code names. It does not
enter the workings of Python, NumPy or PyTorch.
"""

import collections
import contextlib
import functools
import pickle
import random
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

Contents = dict[Any, Any]
PLAIN = (type(None), bool, int, float, complex, str, bytes)
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "pumice", "sympy", "torch"} - {"__main__"}
_RECORDS = ("argparse", "collections", "functools", "torch.distributions", "torch.nn", "types")
_CALLED_BY_SYNTAX = ("forward", "__call__", "__enter__", "__exit__", "__getitem__", "__setitem__")
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")


class Place(NamedTuple):
    """Values by key: the items of a container, the attributes of an object, and so on."""

    name_of: Callable[[Any], str]
    read: Callable[[], Contents]
    write: Callable[[Contents], Any]


class Encoded(NamedTuple):
    """State that no Python object holds, so that it is compared by value."""

    text: bytes


_NOT_FOLLOWED = {*PLAIN, Encoded, *weakref.ProxyTypes}  # Looking at a dead proxy raises.


def _is_library(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _is_library_code(function: Any) -> bool:
    return _is_library(function.__globals__.get("__name__"))


def _subscripts(name: str) -> Callable[[Any], str]:
    owner, _, attribute = name.rpartition(".")
    if attribute in _MODULE_TABLES:
        return _attributes(owner)
    return lambda key: f"{name}[{repr(key) if isinstance(key, (*PLAIN, tuple)) else hash(key)}]"


def _attributes(name: str) -> Callable[[Any], str]:
    return lambda key: f"{name}.{key}" if name else str(key)


def _table(table: dict[Any, Any], name_of: Callable[[Any], str]) -> Place:
    # A subclass may forbid writes, or do more.
    base: Any = collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict

    def write(contents: Contents) -> None:
        if list(base.keys(table)) != list(contents):
            base.clear(table)
        for key, value in contents.items():
            base.__setitem__(table, key, value)

    return Place(name_of, lambda: dict(base.items(table)), write)


def _sequence(items: Any, name: str) -> Place:
    def write(contents: Contents) -> None:
        items.clear()
        (items.update if isinstance(items, set) else items.extend)(contents.values())

    if isinstance(items, set):
        return Place(lambda _: name, lambda: {item: item for item in items}, write)
    return Place(_subscripts(name), lambda: dict(enumerate(items)), write)


def _fields(owner: Any, name_of: Callable[[Any], str], read: Callable[[], Contents]) -> Place:
    """Attributes that can only be written one by one."""
    base: Any = type if isinstance(owner, type) else object

    def write(contents: Contents) -> None:
        now = read()
        for key in now.keys() - contents.keys():
            base.__delattr__(owner, key)
        for key, value in contents.items():
            if key not in now or now[key] is not value:
                base.__setattr__(owner, key, value)

    return Place(name_of, read, write)


def _slots(owner: Any, keys: list[str], name_of: Callable[[Any], str]) -> Place:
    def read() -> Contents:
        contents = {}
        for key in keys:
            with contextlib.suppress(AttributeError, ValueError):  # It is empty.
                contents[key] = object.__getattribute__(owner, key)
        return contents

    return _fields(owner, name_of, read)


def _encoded(name: str, get: Callable[[], Any], put: Callable[[Any], Any]) -> Place:

    return Place(
        lambda _: name,
        lambda: {None: Encoded(pickle.dumps(get()))},
        lambda contents: put(pickle.loads(contents[None].text)),
    )


def names_in(code: types.CodeType) -> list[str]:
    inner = (item for item in code.co_consts if isinstance(item, types.CodeType))
    texts = (item for item in code.co_consts if isinstance(item, str) and item.isidentifier())
    return [*code.co_names, *texts, *(name for item in inner for name in names_in(item))]


def _globals(scope: dict[str, Any], keys: list[str], name: str) -> Place:
    def read() -> Contents:
        return {key: scope[key] for key in keys if key in scope}

    def write(contents: Contents) -> None:
        for key in read().keys() - contents.keys():
            if not isinstance(scope[key], types.ModuleType):  # An import cannot be undone.
                del scope[key]
        scope.update(contents)

    return Place(_attributes(name), read, write)


def _function_places(function: Any) -> Iterator[Place]:
    code = function.__code__
    if function.__globals__.get("__package__") == __package__:  # such as the hooks that watch
        return
    for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield _slots(cell, ["cell_contents"], {"cell_contents": variable}.__getitem__)
    if _is_library_code(function):
        return
    yield _slots(function, ["__defaults__", "__kwdefaults__"], _attributes(code.co_name))
    yield _table(vars(function), _attributes(code.co_name))
    keys = list(dict.fromkeys(names_in(code)))
    yield _globals(function.__globals__, keys, "")
    for key in keys:  # as in `settings.STEP += 1`
        module = function.__globals__.get(key)
        if isinstance(module, types.ModuleType) and not _is_library(module.__name__):
            yield _globals(vars(module), keys, key)


def _class_place(kind: type) -> Place:
    def read() -> Contents:
        # Python itself adds some, such as `__annotations__` and `__slotnames__`, when asked.
        return {k: v for k, v in vars(kind).items() if not k.startswith("__") or _is_method(v)}

    return _fields(kind, _attributes(kind.__name__), read)


def _object_places(value: Any, name: str) -> Iterator[Place]:
    kind = type(value)
    if isinstance(value, torch.Tensor):
        if kind in (torch.Tensor, torch.nn.Parameter):
            yield _table(vars(value), _attributes(name))
        return
    home = str(kind.__module__)
    is_record = home.startswith(_RECORDS) or isinstance(value, torch.nn.Module)
    if _is_library(home) and not is_record:
        return
    with contextlib.suppress(AttributeError):
        yield _table(object.__getattribute__(value, "__dict__"), _attributes(name))
    own_classes = [base for base in kind.__mro__ if not _is_library(base.__module__)]
    if keys := [
        key
        for base in own_classes
        for key, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]:
        yield _slots(value, keys, _attributes(name))


def _places_of(value: Any, name: str) -> Iterator[Place]:
    if isinstance(value, types.FunctionType):
        yield from _function_places(value)
    elif isinstance(value, type):
        yield from [] if _is_library(value.__module__) else [_class_place(value)]
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        yield _encoded(name, value.getstate, value.setstate)
    elif isinstance(value, np.random.RandomState):
        yield _encoded(name, lambda: value.get_state(legacy=False), value.set_state)
    elif isinstance(value, np.random.Generator):
        bits = value.bit_generator
        yield _encoded(name, lambda: bits.state, functools.partial(setattr, bits, "state"))
    elif isinstance(value, np.ndarray):
        if value.flags.writeable and not value.dtype.hasobject and not isinstance(value, np.memmap):
            yield _encoded(name, value.copy, functools.partial(np.copyto, value))
    elif not isinstance(value, types.ModuleType):
        if isinstance(value, dict):
            yield _table(value, _subscripts(name))
        elif isinstance(value, list | tuple | set | bytearray | collections.deque):
            yield _sequence(value, name)
        yield from _object_places(value, name)


def _parts_of(value: Any, name: str) -> list[tuple[str, Any]]:
    """What `value` leads to, and cannot change."""
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return [(f"{name}.__self__", value.__self__), (name, getattr(value, "__func__", None))]
    if isinstance(value, functools.partial):
        return [(f"{name}.{key}", getattr(value, key)) for key in ("func", "args", "keywords")]
    if isinstance(value, staticmethod | classmethod):
        return [(name, value.__func__)]
    if isinstance(value, property):
        return [(name, value.fget), (name, value.fset)]
    return [
        (name, kind) for kind in (value.__bases__ if isinstance(value, type) else [type(value)])
    ]


def _is_method(value: Any) -> bool:
    return isinstance(value, types.FunctionType | property | staticmethod | classmethod)


def roots_of(module: Any) -> dict[str, Any]:
    """Where to search for the state of a module or a function."""
    generators = {
        "Python's random generator": random.seed.__self__,  # type: ignore[attr-defined]
        "NumPy's random generator": np.random.mtrand._rand,
    }
    return {"self": module, **generators}


def search(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any, list[tuple[Place, Contents]]]]:
    """Each object that `roots` lead to, with a name for it, its places and their contents."""
    pending = collections.deque(roots.items())
    seen = {id(value): value for _, value in pending}
    # A method waits until some code names it. Following them all would reach whole libraries.
    named = set(_CALLED_BY_SYNTAX)
    waiting: dict[str, list[tuple[str, Any]]] = collections.defaultdict(list)
    while pending:
        name, value = pending.popleft()
        places = [(place, place.read()) for place in _places_of(value, name)]
        yield name, value, places
        found = _parts_of(value, name)
        if isinstance(value, types.FunctionType) and not _is_library_code(value):
            for key in names_in(value.__code__):
                named.add(key)
                found += waiting.pop(key, [])
        for place, contents in places:
            for key, item in contents.items():
                if type(item) not in _NOT_FOLLOWED and id(item) not in seen:
                    waits = isinstance(value, type) and _is_method(item) and key not in named
                    (waiting[key] if waits else found).append((place.name_of(key), item))
        for name_of_item, item in found:
            if id(item) not in seen:
                seen[id(item)] = item
                # What a module holds is named after it, even if a hook or a global holds it too.
                is_own = isinstance(value, torch.nn.Module) or isinstance(item, torch.nn.Module)
                (pending.appendleft if is_own else pending.append)((name_of_item, item))
