"""Leaves the user's module as it was, whatever tracing or running it does."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from pumice._code import current_scope
from pumice._places import PLAIN, Contents, Encoded, Found, Place, Search, has_code
from pumice._storages import bytes_of

_MEMOIZED = type(functools.cache(len))
_ABSENT = object()


def _is_same(before: Any, after: Any) -> bool:
    is_value = type(before) is type(after) and type(before) in (*PLAIN, Encoded)
    return before is after or (is_value and before == after)


def changed_keys(before: Contents, after: Contents) -> list[Any]:
    keys = [
        key
        for key in {**before, **after}
        if not _is_same(before.get(key, _ABSENT), after.get(key, _ABSENT))
    ]
    return keys or [a for a, b in zip(before, after, strict=True) if not _is_same(a, b)][:1]


class Snapshot:
    """The Python state that `roots` lead to, which is all but the elements of tensors."""

    def __init__(self, roots: Mapping[str, Any], on_found: Callable[[Found], Any] = len) -> None:
        """`on_found` gets each part of it once that is recorded."""
        self.objects: dict[int, tuple[str, Any]] = {}
        self.opened: set[int] = set()
        self.places: list[tuple[Place, Contents]] = []
        self._memos: list[tuple[Any, Any]] = []
        self._partly_named: list[tuple[Callable[[Contents], Contents], Contents, Contents]] = []
        self._on_found = on_found
        scope = current_scope.get() if has_code(roots) else None
        search = Search(roots, scope)
        self._add(search.found)
        if scope:
            scope.listeners.append(lambda run: self._add(search.admit(run)))

    def _add(self, found: Found) -> None:
        for named_among, whole, contents in self._partly_named:
            contents.clear()
            contents |= named_among(whole)
        for name, value, places in found:
            self.objects[id(value)] = name, value
            if isinstance(value, _MEMOIZED):
                self._memos.append((value, value.cache_info()))
            for place in places:
                self.opened.add(id(value))
                self.places.append((place, contents := place.read()))
                if place.named_among:
                    self._partly_named.append((place.named_among, place.guarded(), contents))
        self._on_found(found)

    def changes(self) -> list[str]:
        """The names of what has changed since."""
        return [
            place.name_of(key)
            for place, before in self.places
            for key in changed_keys(before, place.read())
        ]

    def restore(self) -> None:
        for place, before in self.places:
            if changed_keys(before, place.read()):
                place.write(before)
        for function, counts in self._memos:
            if function.cache_info().misses != counts.misses:  # It may hold traced values.
                function.cache_clear()


def _layout(tensor: Any) -> tuple[Any, ...]:
    storage = tensor.untyped_storage()._cdata
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class Tensors:
    """The tensors of a snapshot. Parameters are too large to copy, so only their layout is kept."""

    def __init__(self) -> None:
        self._tensors: list[tuple[str, Any, Any, bool]] = []
        self._copies: dict[int, tuple[str, Any, Any]] = {}

    def add(self, found: Found) -> None:
        tensors = [
            (name, x) for name, x, _ in found if type(x) in (torch.Tensor, torch.nn.Parameter)
        ]
        if not tensors:
            return
        with _disable_current_modes(), torch._C.DisableTorchFunction():  # A trace may be under way.
            for name, x in tensors:
                if x.layout != torch.strided or x.is_meta or x.is_nested or x.is_quantized:
                    continue
                self._tensors.append((name, x, x.detach(), x.requires_grad))
                storage = x.untyped_storage()
                if type(x) is torch.Tensor and storage._cdata not in self._copies:
                    self._copies[storage._cdata] = name, storage, bytes_of(storage).clone()

    def _moved(self) -> list[tuple[str, Any, Any]]:
        return [(n, own, old) for n, own, old, _ in self._tensors if _layout(own) != _layout(old)]

    def _written(self) -> list[tuple[str, Any, Any]]:
        return [
            (name, own, old)
            for name, own, old in self._copies.values()
            if not torch.equal(bytes_of(own), old)
        ]

    def changes(self) -> list[str]:
        return [name for name, *_ in self._moved() + self._written()]

    def restore(self) -> None:
        for _, own, old in self._written():
            bytes_of(own)[: len(old)].copy_(old)
        for _, own, old in self._moved():
            own.data = old
        for _, own, _, requires_grad in self._tensors:
            if own.requires_grad != requires_grad and own.is_leaf:
                own.requires_grad = requires_grad


@contextlib.contextmanager
def unchanged(module: Any) -> Iterator[Tensors]:
    """On leaving, puts back all that the code of `module` can reach, or all within other data.

    That is attributes, training flags, hooks, containers, buffers, closures and globals. A write
    into a parameter's own memory stays, and so does a draw from a generator that threads share.
    """
    tensors = Tensors()
    snapshot = Snapshot({"self": module}, tensors.add)
    try:
        yield tensors
    finally:
        snapshot.restore()
        tensors.restore()
