"""Conversions between the caller's arrays and those of the engine."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pumice._core import Error


def is_torch(value: object) -> bool:
    # If PyTorch was never imported, no value can be one of its tensors.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_input(value: Any, name: str) -> Any:
    """`value` in a form that the engine reads in place, copied only if it has to be."""
    if is_torch(value):
        return value.detach().cpu().resolve_neg()
    if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
        value = np.from_dlpack(value)
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise Error(f"the input {name} must be an array of real numbers; it got {array.dtype}")
    if array.dtype.kind == "u" and array.dtype.itemsize > 1:
        return array.astype(np.int64)
    if not array.dtype.isnative or not array.flags.aligned:
        return array.astype(array.dtype.newbyteorder("="))
    return array


def writable_copy(value: Any) -> Any:
    """A row-major copy, for an input that the model writes to."""
    if is_torch(value):
        return value.clone(memory_format=sys.modules["torch"].contiguous_format)
    return np.array(value, order="C")


def write_back(original: Any, updated: Any) -> None:
    if is_torch(original):
        original.detach().copy_(updated)
    elif isinstance(original, np.ndarray) and original.flags.writeable:
        original[...] = updated


def as_output(array: NDArray[Any], dtype: str, for_torch: bool) -> Any:
    """NumPy has no bfloat16: the engine gives its bits, and NumPy callers get float32."""
    if for_torch:
        torch = sys.modules["torch"]
        tensor = torch.from_numpy(array)
        return tensor.view(torch.bfloat16) if dtype == "bfloat16" else tensor
    if dtype == "bfloat16":
        return np.asarray(array.astype(np.int32) << 16).view(np.float32)
    return array
