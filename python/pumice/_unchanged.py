"""Leaves the user's module as it was, whatever tracing or running it does."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from pumice._places import PLAIN, Contents, Encoded, search

_MEMOIZED = type(functools.cache(len))
_ABSENT = object()


def _is_same(before: Any, after: Any) -> bool:
    is_value = type(before) is type(after) and type(before) in (*PLAIN, Encoded)
    return before is after or (is_value and before == after)


def _changed_keys(before: Contents, after: Contents) -> list[Any]:
    keys = [
        key
        for key in {**before, **after}
        if not _is_same(before.get(key, _ABSENT), after.get(key, _ABSENT))
    ]
    return keys or [a for a, b in zip(before, after, strict=True) if not _is_same(a, b)][:1]


class Snapshot:
    """The Python state that `roots` lead to, which is all but the elements of tensors."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        found = search(roots)
        self.objects = {id(value): (name, value) for name, value, _ in found}
        self.opened = {id(value) for _, value, places in found if places}
        self.places = [(place, place.read()) for _, _, places in found for place in places]
        self._memos = [(f, f.cache_info()) for _, f, _ in found if isinstance(f, _MEMOIZED)]

    def changes(self) -> list[str]:
        """The names of what has changed since."""
        return [
            place.name_of(key)
            for place, before in self.places
            for key in _changed_keys(before, place.read())
        ]

    def restore(self) -> None:
        for place, before in self.places:
            if _changed_keys(before, place.read()):
                place.write(before)
        for function, counts in self._memos:
            if function.cache_info().misses != counts.misses:  # It may hold traced values.
                function.cache_clear()


def _bytes_of(storage: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _layout(tensor: Any) -> tuple[Any, ...]:
    storage = tensor.untyped_storage()._cdata
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class Tensors:
    """The tensors of a snapshot. Parameters are too large to copy, so only their layout is kept."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._tensors = [
            (name, value, value.detach(), value.requires_grad)
            for name, value in snapshot.objects.values()
            if type(value) in (torch.Tensor, torch.nn.Parameter)
            and value.layout == torch.strided
            and not (value.is_meta or value.is_nested or value.is_quantized)
        ]
        storages = {
            value.untyped_storage()._cdata: (name, value.untyped_storage())
            for name, value, *_ in self._tensors
            if type(value) is torch.Tensor
        }
        self._copies = [(name, own, own.clone()) for name, own in storages.values()]

    def _moved(self) -> list[tuple[str, Any, Any]]:
        return [(n, own, old) for n, own, old, _ in self._tensors if _layout(own) != _layout(old)]

    def _written(self) -> list[tuple[str, Any, Any]]:
        return [
            (name, own, old)
            for name, own, old in self._copies
            if not torch.equal(_bytes_of(own), _bytes_of(old))
        ]

    def changes(self) -> list[str]:
        return [name for name, *_ in self._moved() + self._written()]

    def restore(self) -> None:
        for _, own, old in self._written():
            _bytes_of(own)[: old.nbytes()].copy_(_bytes_of(old))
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
    snapshot = Snapshot({"self": module})
    tensors = Tensors(snapshot)
    try:
        yield tensors
    finally:
        snapshot.restore()
        tensors.restore()
