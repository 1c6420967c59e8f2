"""Notices when a weight has changed, by whatever route.

A tensor's version counter misses writes through `.data`, and reading every weight for every call
would take longer than the call. But storage that is marked copy-on-write loses the mark as soon as
anything may write to it, and with no copy alive that costs nothing. So only storage that has lost
its mark is read again. What NumPy, a file, another process or the holder of a DLPack capsule could
change unseen is never marked.
"""

import contextlib
import gc
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from pumice import _core
from pumice._storages import bytes_of

Holders = dict[Any, dict[int, Any]]
"""For each storage, tensors that lie in it, by their ids."""

is_marked = torch._C._is_cow_tensor
address_of = torch._C._data_address  # of its storage. `data_ptr` would take the mark away.

epoch = 0
"""It grows whenever a mark that is there may no longer mean what it did."""

_checksums: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
# How many references each had when some were not found, so that none is looked for twice.
_with_strangers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_own: weakref.WeakSet[Any] = weakref.WeakSet()  # PyTorch has allocated them.
_taken_in: weakref.WeakSet[Any] = weakref.WeakSet()


def advance_epoch() -> None:
    global epoch
    epoch += 1


def is_plain(value: Any) -> bool:
    """Whether it is a tensor whose elements lie in its storage as they are."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.is_cpu
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized or value.is_neg() or value.is_conj())
        and torch._C._has_storage(value)
    )


def _by_storage(tensors: Iterable[Any]) -> Holders:
    holders: Holders = {}
    for tensor in tensors:
        holders.setdefault(tensor.untyped_storage(), {})[id(tensor)] = tensor
    return holders


def _references(storage: Any) -> int:
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1  # but for `storage` itself


def _is_held_only_by(storage: Any, tensors: dict[int, Any]) -> bool:
    """Whether only these refer to it, and only Python, their views and autograd to them."""

    def is_alone(tensor: Any) -> bool:
        tensor._fix_weakref()  # Python's reference counts even if only a capsule kept it alive.
        expected = 1 + sum(other._base is tensor for other in tensors.values())
        if tensor._use_count() == expected or not (tensor.requires_grad and tensor.is_leaf):
            return bool(tensor._use_count() == expected)
        with torch.inference_mode(False), torch.enable_grad():
            edge = torch.autograd.graph.get_gradient_edge(tensor)  # the one that a loss may hold
        return bool(edge and tensor._use_count() == expected + 1)

    return _references(storage) == len(tensors) and all(map(is_alone, tensors.values()))


def _private_among(holders: Holders) -> set[Any]:
    """Those that change only through PyTorch. It adds other holders, such as a state dict's."""
    unshared = [storage for storage in holders if not storage.is_shared()]
    alone = {storage for storage in unshared if _is_held_only_by(storage, holders[storage])}
    # `numpy()` fixes a storage's size for good, and its array looks like any other holder.
    own = {each for each in unshared if each.resizable() or (each in alone and each in _own)}
    _own.update(own)
    doubtful = own - alone
    if any(_with_strangers.get(storage) != _references(storage) for storage in doubtful):
        for storage, tensors in _by_storage(filter(is_plain, gc.get_objects())).items():
            if storage in doubtful:
                holders[storage] = tensors
        doubtful = {each for each in doubtful if not _is_held_only_by(each, holders[each])}
        _with_strangers.update({storage: _references(storage) for storage in doubtful})
    return own - doubtful


def checksums(weights: Sequence[Any]) -> list[int]:
    """Of the storage of each."""
    storages = [weight.untyped_storage() for weight in weights]
    pairs = zip(weights, storages, strict=True)
    # PyTorch fails once marked storage has grown, and empty storage is there to grow.
    filled = ((weight, storage) for weight, storage in pairs if storage.nbytes())
    unknown = _by_storage(
        w for w, storage in filled if not (is_marked(w) and storage in _checksums)
    )
    private = _private_among(unknown)
    for storage in unknown:
        whole = bytes_of(storage)
        checksum = _core.checksum(whole)
        if _checksums.get(storage) != checksum or storage in private:
            advance_epoch()
        _checksums[storage] = checksum
        if storage in private:
            with contextlib.suppress(RuntimeError):
                torch._lazy_clone(whole)
    return [_checksums.get(storage, 0) for storage in storages]


def unmark(weights: Iterable[Any]) -> None:
    for weight in filter(is_plain, weights):
        weight.data_ptr()


def take_in(weights: Iterable[Any]) -> None:
    """Moves those that cannot be marked into private memory, keeping their ties.

    Each storage gets one chance: what is shared after that was shared on purpose, as is memory
    that another process has.
    """
    holders = _by_storage(filter(is_plain, weights))
    holders = {s: own for s, own in holders.items() if s not in _taken_in and not s.is_shared()}
    private = _private_among(holders)
    _taken_in.update(holders)
    for storage in holders.keys() - private:
        with torch.inference_mode(False):
            _taken_in.add(moved := bytes_of(storage).clone().untyped_storage())
        for tensor in holders.pop(storage).values():
            with torch.inference_mode(tensor.is_inference()):
                layout = tensor.storage_offset(), tensor.shape, tensor.stride()
                tensor.data = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(moved, *layout)
