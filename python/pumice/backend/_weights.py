"""Notices when a weight has changed, by whatever route.

A tensor's version counter misses writes through `.data`, and reading every weight for every call
would take longer than the call. But storage that is marked copy-on-write loses the mark as soon as
anything may write to it, and with no copy alive that costs nothing. So only storage that has lost
its mark is read again.
"""

import contextlib
import weakref
from typing import Any

import torch

from pumice import _core

_checksums: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def _holders(tensor: Any) -> tuple[int, int]:
    """How many references there are to its storage, and to itself."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata), tensor._use_count()


def _is_private(weight: Any) -> bool:
    """NumPy, a file, another process or the holder of a DLPack capsule could change it unseen."""
    storage = weight.untyped_storage()
    is_alone = _holders(weight) == _holders(torch.empty(1, device="cpu"))
    return is_alone and storage.resizable() and not storage.is_shared()


def fingerprint(weight: Any) -> tuple[int, int]:
    """Differs if the elements do."""
    storage = weight.untyped_storage()
    checksum = _checksums.get(storage) if torch._C._is_cow_tensor(weight) else None
    if checksum is None:
        is_private = _is_private(weight)
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        checksum = _checksums[storage] = _core.checksum(whole)
        if is_private:
            with contextlib.suppress(RuntimeError):
                torch._lazy_clone(whole)
    return checksum, weight.storage_offset()
