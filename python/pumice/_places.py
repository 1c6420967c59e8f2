"""Finds every place in which a model can keep Python state.

The search follows containers, closures, and the attributes and globals that code names. It does not
enter the workings of Python, NumPy or PyTorch. What no code names, such as a trainer's dataset, may
be huge or in use by another thread, so it is left alone.
"""

import abc
import argparse
import array
import collections
import contextlib
import contextvars
import functools
import pickle
import random
import string
import sys
import threading
import types
import typing
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from pumice._code import SHADOWED, Run, Scope, digest_of_code, globals_in, is_library, names_in

Contents = dict[Any, Any]
PLAIN = (type(None), bool, int, float, complex, str, bytes)
_RECORDS = ("argparse", "collections", "functools", "torch.distributions", "torch.nn", "types")
_NAMESPACES = (torch.nn.Module, types.SimpleNamespace, argparse.Namespace, threading.local)
_CALLED_BY_SYNTAX = {
    "forward", "__call__", "__enter__", "__exit__", "__getattr__", "__getitem__", "__iadd__",
    "__iter__", "__next__", "__setitem__",
}  # fmt: skip
_OF_EVERY_MODULE = set(vars(torch.nn.Module()))
_SHARED_GENERATORS = [
    ("Python's random generator", random.seed.__self__),  # type: ignore[attr-defined]
    ("NumPy's random generator", np.random.mtrand._rand),
]
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")


class Place(NamedTuple):
    """Values by key: the items of a container, the attributes of an object, and so on."""

    name_of: Callable[[Any], str]
    read: Callable[[], Contents]
    write: Callable[[Contents], Any]
    guarded: Callable[[], Contents] = dict
    """The values that are followed only if some code names their key."""
    named_among: Callable[[Contents], Contents] | None = None
    """If it reads only those of `guarded` that are named so far: which these are."""
    containers: tuple[Any, ...] | None = None
    """It changes only if one of these does, as `_core.still_hold` sees them. None if unknown."""


class _Names:
    """The words in the code and the texts that the search has met. With `is_all`, every word."""

    def __init__(self, is_all: bool) -> None:
        self._is_all = is_all
        self._words = set(_CALLED_BY_SYNTAX)
        self._waiting: dict[str, list[tuple[str, Any]]] = collections.defaultdict(list)

    def __contains__(self, key: Any) -> bool:
        return self._is_all or not self._words.isdisjoint(_spellings(key))

    def put_off(self, key: Any, found: tuple[str, Any]) -> None:
        for word in _spellings(key):
            self._waiting[word].append(found)

    def add(self, words: list[str]) -> list[tuple[str, Any]]:
        """Gives what has waited for them."""
        self._words.update(words)
        return [found for word in words for found in self._waiting.pop(word, [])]


def _class_in(key: Any) -> str | None:
    """The name of a key that is a class, or the text of one."""
    if isinstance(key, type):
        return key.__name__
    is_text = type(key) is str and key.startswith("<class '")
    return key[8:-2].rpartition(".")[2] if is_text else None


@functools.lru_cache(maxsize=1 << 14)
def _spellings(key: Any) -> list[str]:
    """The words from which code could make a name, as f"cache_{i}" and f"{kind}_cache" do."""
    if name := _class_in(key):
        return [name]
    key = str(key)
    cuts = [i for i, letter in enumerate(key[1:-1], 1) if "_" == letter != key[i - 1]]
    parts = [part for i in cuts for part in (key[: i + 1], key[i:]) if part.strip("_")]
    return [key, key.rstrip(string.digits), *parts]


class Encoded(NamedTuple):
    """State that no Python object holds, so that it is compared by value."""

    text: bytes


_NOT_FOLLOWED = {*PLAIN, Encoded, *weakref.ProxyTypes}  # Looking at a dead proxy raises.


def _is_library_code(function: Any) -> bool:
    return is_library(function.__globals__.get("__name__"))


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

    return Place(name_of, lambda: dict(base.items(table)), write, containers=(table,))


def _rank(item: Any) -> str:
    """For an order among the members of a set that is the same in every process."""
    if isinstance(item, type | types.FunctionType):
        return f"{item.__module__}.{item.__qualname__}"
    if type(item) is tuple:
        return repr([*map(_rank, item)])
    return repr(item) if type(item) in PLAIN else type(item).__qualname__


def _sequence(items: Any, name: str) -> Place:
    def write(contents: Contents) -> None:
        items.clear()
        (items.update if isinstance(items, set) else items.extend)(contents.values())

    if isinstance(items, set):
        place = Place(lambda _: name, lambda: {x: x for x in sorted(items, key=_rank)}, write)
        return place._replace(containers=(items,))
    place = Place(_subscripts(name), lambda: dict(enumerate(items)), write)
    if isinstance(items, list | tuple):
        return place._replace(containers=(items,) if isinstance(items, list) else ())
    return place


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


def _entries(scope: dict[str, Any], keys: Callable[[], Iterable[str]], name: str) -> Place:
    """Part of a table, whose other entries are never touched."""

    def read() -> Contents:
        return {key: scope[key] for key in keys() if key in scope}

    def write(contents: Contents) -> None:
        for key in read().keys() - contents.keys():
            if not isinstance(scope[key], types.ModuleType):  # An import cannot be undone.
                del scope[key]
        scope.update(contents)

    return Place(_attributes(name), read, write)


def _named_entries(scope: dict[str, Any], names: Sequence[str], name: str) -> Place:
    keys = tuple(key for key in dict.fromkeys(names) if key not in SHADOWED)
    return _entries(scope, lambda: keys, name)._replace(containers=((scope, keys),))


def _function_places(function: Any) -> Iterator[Place]:
    code = function.__code__
    if function.__globals__.get("__package__") == __package__:  # such as the hooks that watch
        return
    for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        place = _slots(cell, ["cell_contents"], {"cell_contents": variable}.__getitem__)
        yield place._replace(containers=(cell,))
    if _is_library_code(function):
        return
    defaults = _slots(function, ["__defaults__", "__kwdefaults__"], _attributes(code.co_name))
    yield defaults._replace(containers=(function,))
    yield _table(vars(function), _attributes(code.co_name))
    yield from _global_places(function.__globals__, globals_in(code), names_in(code))


def _global_places(
    scope: dict[str, Any], own: Sequence[str], names: Sequence[str]
) -> Iterator[Place]:
    yield _named_entries(scope, own, "")
    for key in dict.fromkeys(names):  # as in `settings.STEP += 1`
        module = scope.get(key, sys.modules.get(key))
        if isinstance(module, types.ModuleType) and not is_library(module.__name__):
            yield _named_entries(vars(module), names, key)


def _class_place(kind: type) -> Place:
    def read() -> Contents:
        # Python itself adds some, such as `__annotations__` and `__slotnames__`, when asked.
        return {k: v for k, v in vars(kind).items() if not k.startswith("__") or _is_method(v)}

    return _fields(kind, _attributes(kind.__name__), read)._replace(
        guarded=read, containers=(kind,)
    )


def _attribute_place(value: Any, table: dict[str, Any], name: str, names: _Names) -> Place:
    whole = _table(table, _attributes(name))
    bases = {base for base in type(value).__mro__ if is_library(base.__module__)}
    if bases - {object, abc.ABC, typing.Generic, *_NAMESPACES}:
        return whole  # A library's code uses them, and that is not read.
    if isinstance(value, torch.nn.Module):
        return whole._replace(
            guarded=lambda: {k: v for k, v in table.copy().items() if k not in _OF_EVERY_MODULE}
        )

    def named_among(contents: Contents) -> Contents:
        return {key: item for key, item in contents.items() if key in names}

    named = _entries(table, lambda: named_among(table.copy()), name)
    return named._replace(guarded=table.copy, named_among=named_among, containers=(table,))


def _object_places(value: Any, name: str, names: _Names) -> Iterator[Place]:
    kind = type(value)
    if isinstance(value, torch.Tensor):
        if kind in (torch.Tensor, torch.nn.Parameter):
            yield _table(vars(value), _attributes(name))
        return
    if kind is collections.OrderedDict:  # Every module has a dozen.
        return
    home = str(kind.__module__)
    if is_library(home) and not (home.startswith(_RECORDS) or isinstance(value, _NAMESPACES)):
        return
    # Only its own lookup gives this thread's part of a `threading.local`.
    base: Any = threading.local if isinstance(value, threading.local) else object
    with contextlib.suppress(AttributeError):
        yield _attribute_place(value, base.__getattribute__(value, "__dict__"), name, names)
    own_classes = [base for base in kind.__mro__ if not is_library(base.__module__)]
    if keys := [
        key
        for base in own_classes
        for key, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]:
        yield _slots(value, keys, _attributes(name))


def is_generator(value: Any) -> bool:
    return isinstance(value, random.Random | np.random.RandomState | np.random.Generator)


def _generator_place(value: Any, name: str) -> Place:
    if isinstance(value, random.Random):
        place = _encoded(name, value.getstate, value.setstate)
    elif isinstance(value, np.random.RandomState):
        place = _encoded(name, lambda: value.get_state(legacy=False), value.set_state)
    else:
        bits = value.bit_generator
        place = _encoded(name, lambda: bits.state, functools.partial(setattr, bits, "state"))
    # Winding back a generator that all threads share would make them draw the same numbers again.
    is_shared = any(value is shared for _, shared in _SHARED_GENERATORS)
    return place._replace(write=lambda _: None) if is_shared else place


def _array_place(value: Any, name: str) -> Place:
    def write(contents: Contents) -> None:
        value[...] = np.frombuffer(contents[None].text, value.dtype).reshape(value.shape)

    def write_objects(contents: Contents) -> None:
        for index, item in contents.items():
            value[index] = item

    if value.dtype.hasobject:
        return Place(lambda _: name, lambda: dict(np.ndenumerate(value)), write_objects)
    return Place(lambda _: name, lambda: {None: Encoded(value.tobytes())}, write)


def _context_place(variable: contextvars.ContextVar[Any], name: str) -> Place:
    def read() -> Contents:
        try:
            return {None: variable.get()}
        except LookupError:
            return {None: None}

    return Place(lambda _: name, read, lambda contents: variable.set(contents[None]))


def _narrowed(registry: Place, names: _Names) -> Place:
    def guarded() -> Contents:
        return {key: item for key, item in registry.read().items() if _class_in(key)}

    def read() -> Contents:
        return {k: item for k, item in registry.read().items() if not _class_in(k) or k in names}

    return registry._replace(read=read, guarded=guarded)


def _places_of(value: Any, name: str, names: _Names) -> Iterator[Place]:
    if isinstance(value, types.FunctionType):
        yield from _function_places(value)
    elif isinstance(value, type):
        yield from [] if is_library(value.__module__) else [_class_place(value)]
    elif is_generator(value):
        yield from [] if isinstance(value, random.SystemRandom) else [_generator_place(value, name)]
    elif isinstance(value, np.ndarray):
        if value.flags.writeable and not isinstance(value, np.memmap):
            yield _array_place(value, name)
    elif isinstance(value, array.array):
        yield _encoded(name, lambda: value, functools.partial(value.__setitem__, slice(None)))
    elif isinstance(value, contextvars.ContextVar):
        yield _context_place(value, name)
    elif not isinstance(value, types.ModuleType):
        if isinstance(value, dict):
            yield _table(value, _subscripts(name))
        elif isinstance(value, list | tuple | set | bytearray | collections.deque):
            yield _sequence(value, name)
        yield from _object_places(value, name, names)


def _parts_of(value: Any, name: str) -> list[tuple[str, Any]]:
    """What `value` leads to, and cannot change."""
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return [(f"{name}.__self__", value.__self__), (name, getattr(value, "__func__", None))]
    if isinstance(value, functools.partial):
        return [(f"{name}.{key}", getattr(value, key)) for key in ("func", "args", "keywords")]
    if isinstance(value, staticmethod | classmethod):
        return [(name, value.__func__)]
    if str(type(value).__module__).startswith("pumice.") and hasattr(value, "__wrapped__"):
        return [(name, value.__wrapped__)]  # an accelerated module's own forward
    if isinstance(value, property):
        return [(name, value.fget), (name, value.fset)]
    kinds = value.__bases__ if isinstance(value, type) else [type(value)]
    return [(name, kind) for kind in kinds if not is_library(kind.__module__)]


def _is_method(value: Any) -> bool:
    return isinstance(value, types.FunctionType | property | staticmethod | classmethod)


def _may_hold_state(item: Any) -> bool:
    if type(item) is tuple:
        return any(map(_may_hold_state, item))
    return type(item) not in _NOT_FOLLOWED


def _follow(value: Any, places: list[Place], names: _Names) -> list[tuple[str, Any]]:
    """What `value` and its places lead to, and what has waited for a word among them."""
    found = []
    if isinstance(value, types.FunctionType) and not _is_library_code(value):
        found += names.add(names_in(value.__code__))
    if isinstance(value, str):  # as in `getattr(self, self.chosen)`
        found += names.add([value])
    if value is random or value is np.random:
        found += names.add(["random"])
    for place in places:
        guarded = place.guarded()
        for key, item in (place.read() | guarded).items():
            if not (_may_hold_state(item) or (type(item) is str and item.isidentifier())):
                continue
            if key in guarded and key not in names:
                names.put_off(key, (place.name_of(key), item))
            else:
                found.append((place.name_of(key), item))
    return found


Found = list[tuple[str, Any, list[Place]]]
"""Objects, each with a name for it and its places."""


class Search:
    """Finds each object that `roots` lead to. With a scope, it enters only functions that have run.

    Among mere data, such as a call's arguments, no code is at hand, so every attribute counts.
    """

    def __init__(
        self, roots: Mapping[str, Any], scope: Scope | None = None, narrows_registries: bool = False
    ) -> None:
        """A registry has classes for keys, and grows with every import. A narrowed one has only the
        entries of classes that are named or met elsewhere, and cannot be written."""
        self._narrows_registries = narrows_registries
        self.names = _Names(is_all=not has_code(roots))
        for generator in _SHARED_GENERATORS:
            self.names.put_off("random", generator)
        self._pending = collections.deque(roots.items())
        self._seen = {id(value): value for value in roots.values()}
        self._is_scoped = scope is not None
        self._have_run: set[str] = set()
        self._unrun: dict[str, list[tuple[str, Any]]] = collections.defaultdict(list)
        self.found = self._advance()
        for run in scope.runs if scope else ():
            self.admit(run)

    def admit(self, run: Run) -> Found:
        """Gives what it adds."""
        self._have_run.add(run.code)
        waiting = self._unrun.pop(run.code, [])
        self._pending += waiting
        found: Found = []
        if not waiting and (home := sys.modules.get(run.home)):  # It is reached in an unseen way.
            places = list(_global_places(vars(home), run.global_names, run.names))
            found.append((run.home, run, places))
            self._put(None, _follow(None, places, self.names))
        self._put(None, self.names.add(list(run.names)))
        found += self._advance()
        self.found += found
        return found

    def _put(self, holder: Any, items: list[tuple[str, Any]]) -> None:
        for name, item in items:
            if id(item) not in self._seen:
                self._seen[id(item)] = item
                # What a module holds is named after it, even if a hook or a global holds it too.
                is_own = isinstance(holder, torch.nn.Module) or isinstance(item, torch.nn.Module)
                (self._pending.appendleft if is_own else self._pending.append)((name, item))

    def _advance(self) -> Found:
        found = []
        while self._pending:
            name, value = self._pending.popleft()
            is_own_code = isinstance(value, types.FunctionType) and not _is_library_code(value)
            code = digest_of_code(value.__code__) if is_own_code and self._is_scoped else None
            if code and code not in self._have_run:
                self._unrun[code].append((name, value))
                continue
            places = list(_places_of(value, name, self.names))
            if self._narrows_registries and isinstance(value, type):
                self._put(None, self.names.add([value.__name__]))
            elif (
                self._narrows_registries
                and type(value) in (dict, set)
                and any(map(_class_in, value))
            ):
                places = [_narrowed(places[0], self.names)]
            found.append((name, value, places))
            self._put(value, _parts_of(value, name) + _follow(value, places, self.names))
        return found


def has_code(roots: Mapping[str, Any]) -> bool:
    return any(isinstance(root, torch.nn.Module) for root in roots.values())


def search(roots: Mapping[str, Any]) -> Found:
    return Search(roots).found
