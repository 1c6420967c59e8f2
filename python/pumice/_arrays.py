"""Conversions between the caller's arrays and those of the engine."""

import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pumice._core import Error, Kept

_DLPACK_CPU = 1


class DeviceArray:
    """An array on the GPU, from `Model.on_device` or `Model.to_device`.

    Any model takes it as an input, and only one that writes to that input changes it.
    `numpy.asarray` downloads it.
    """

    def __init__(self, kept: Kept) -> None:
        self._kept = kept
        self.shape = tuple(kept.shape())
        self.dtype = kept.dtype()
        self._history: Any = None  # a tensor that leads autograd to what it was computed from

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a DeviceArray cannot be read without a copy")
        return np.asarray(as_output(self._kept.download(), self.dtype, False), dtype)

    def item(self) -> Any:
        """Its one element, as a Python number."""
        return np.asarray(self).item()

    def __repr__(self) -> str:
        return f"<pumice.DeviceArray {self.dtype}{list(self.shape)}>"


def is_torch(value: object) -> bool:
    # If PyTorch was never imported, no value can be one of its tensors.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _as_numpy(value: Any) -> NDArray[Any]:
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return np.asarray(value)
    return np.from_dlpack(value)


def _from_torch(tensor: Any, name: str) -> Any:
    dtype, torch = tensor.dtype, sys.modules["torch"]
    is_8_bit_float = dtype.is_floating_point and dtype.itemsize == 1
    if dtype == torch.complex32 or is_8_bit_float or tensor.is_quantized:
        raise Error(f"the input {name} has a dtype that Pumice lacks: {dtype}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise Error(f"the input {name} must be a dense tensor that holds data")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Error(f"the input {name} must be a tensor that holds data; it got a {type(tensor)}")
    if tensor.requires_grad or not tensor.is_cpu or tensor.is_neg() or tensor.is_conj():
        tensor = tensor.detach().cpu().resolve_neg().resolve_conj()
    return tensor if dtype.is_signed or dtype.itemsize == 1 else as_input(tensor.numpy(), name)


def as_input(value: Any, name: str) -> Any:
    """`value` in a form that the engine reads in place, copied only if it has to be."""
    if is_torch(value):
        return _from_torch(value, name)
    if isinstance(value, DeviceArray):
        return value._kept
    try:
        array = _as_numpy(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _DLPACK_CPU:
            return value  # NumPy lacks bfloat16, which the engine has.
        raise Error(f"the input {name} is not an array in host memory: {error}") from None
    kind = array.dtype.kind
    if kind not in "biufc" or array.itemsize > (16 if kind == "c" else 8):
        # Only here, since a dtype takes microseconds to make its name.
        if array.dtype.name == "bfloat16":  # of the ml_dtypes package
            return array.astype(np.float32)
        raise Error(f"the input {name} must be an array of numbers; it got {array.dtype}")
    if kind == "u" and array.itemsize > 1:
        if array.size > 0 and array.max() > np.iinfo(np.int64).max:
            raise Error(f"the input {name} has the value {array.max()}, which int64 cannot hold")
        return array.astype(np.int64)
    if not array.dtype.isnative or not array.flags.aligned:
        return array.astype(array.dtype.newbyteorder("="))
    return array


def as_named_inputs(values: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        raise Error("tensors must be given by name, as in a state_dict")
    return {name: as_input(value, name) for name, value in values.items()}


def _memory_of(value: Any) -> NDArray[Any] | None:
    """The caller's own elements, for their addresses and flags. None if there are none here."""
    if is_torch(value):
        if value.device.type != "cpu":
            return None
        size = value.element_size()
        layout = {
            "version": 3,
            "data": (value.data_ptr(), False),
            "typestr": f"|V{size}",
            "shape": tuple(value.shape),
            "strides": tuple(size * stride for stride in value.stride()),
        }
        return np.asarray(SimpleNamespace(__array_interface__=layout))
    if isinstance(value, DeviceArray | Kept):
        return None
    try:
        return _as_numpy(value)
    except (BufferError, RuntimeError, TypeError, ValueError):
        return None


def check_written(given: list[Any], inputs: list[Any], names: list[str], written: int) -> None:
    """Refuses a call whose writes to an input would be lost, or would be missed by another input.

    `inputs` are what `as_input` made of `given`. The engine checks those that it reads in place.
    """
    own = _memory_of(given[written])
    if own is not None and own.size == 0:
        return
    refusal = f"the model writes to its input {names[written]}, which"
    if own is not None and not own.flags.writeable:
        raise Error(f"{refusal} is read-only. Pass a copy")
    for position, (original, passed) in enumerate(zip(given, inputs, strict=True)):
        if passed is original or isinstance(passed, Kept):
            continue
        before, after = _memory_of(original), _memory_of(passed)
        if before is not None and after is not None and np.may_share_memory(before, after):
            continue
        if position == written:
            raise Error(
                f"{refusal} cannot be written where it is. Accepted are aligned arrays in host "
                "memory and native byte order, of bool, uint8, signed integers, floats or complex "
                "numbers"
            )
        if own is not None and before is not None and np.shares_memory(own, before):
            raise Error(f"{refusal} shares memory with {names[position]}. Pass a copy")


def note_written(value: Any) -> None:
    """Lets autograd notice, if it has saved the tensor."""
    if is_torch(value):
        sys.modules["torch"].autograd.graph.increment_version(value)


def as_output(array: NDArray[Any], dtype: str, for_torch: bool) -> Any:
    """NumPy has no bfloat16: the engine gives its bits, and NumPy callers get float32."""
    if for_torch:
        torch = sys.modules["torch"]
        tensor = torch.from_numpy(array)
        return tensor.view(torch.bfloat16) if dtype == "bfloat16" else tensor
    if dtype == "bfloat16":
        return np.asarray(array.astype(np.int32) << 16).view(np.float32)
    return array
