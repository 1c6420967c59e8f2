"""The keys and tensors of a GGUF file, checked."""

from collections.abc import Mapping
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from pumice._core import Error
from pumice._ggml import BLOCK_TYPES

FLOAT_TYPES = ("F32", "F16", "BF16")
# Several times what the largest vocabularies take.
_MOST_VALUES = 5_000_000


class _BoundedReader(gguf.GGUFReader):  # type: ignore[misc]
    """The package's own reads on past the end of a file, for as long as a damaged count says."""

    _values_read = 0

    def _get(self, offset: int, dtype: Any, count: int = 1, *rest: Any, **others: Any) -> Any:
        if int(offset) + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise ValueError("it ends before all that it lists")
        self._values_read += 1
        if self._values_read > _MOST_VALUES:
            raise ValueError(f"it has more than the limit of {_MOST_VALUES:,} values")
        return super()._get(offset, dtype, count, *rest, **others)


class Contents:
    def __init__(self, path: str) -> None:
        self.path = path
        try:
            # Privately, since PyTorch takes no array that cannot be written to.
            self._reader = _BoundedReader(path, "c")
        except (ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
            raise Error(f"{path} is truncated or damaged: {str(error)[:200]}") from error
        if self._reader.byte_order != "I":
            raise Error(f"{path} is big-endian; convert it with gguf-convert-endian")
        self.tensors: dict[str, Any] = {tensor.name: tensor for tensor in self._reader.tensors}

    def keys(self) -> dict[str, Any]:
        """With the shape of each tensor, under its name."""
        fields = self._reader.fields
        keys = {name: fields[name].contents() for name in fields if not name.startswith("GGUF.")}
        if keys.get("split.count", 1) not in (0, 1):
            raise Error(f"{self.path} is one of several parts; join them with llama-gguf-split")
        for name, tensor in self.tensors.items():
            if (kind := tensor.tensor_type.name) not in (*FLOAT_TYPES, *BLOCK_TYPES):
                raise Error(
                    f"{self.path} has {name} in {kind}; "
                    f"accepted are {', '.join((*FLOAT_TYPES, *BLOCK_TYPES))}"
                )
        return keys | {name: shape_of(tensor) for name, tensor in self.tensors.items()}

    def floats(self, name: str) -> NDArray[np.float32]:
        tensor = self.tensors[name]
        return np.array(gguf.dequantize(tensor.data, tensor.tensor_type), np.float32)


def shape_of(tensor: Any) -> list[int]:
    return [int(size) for size in reversed(tensor.shape)]


class Keys:
    """`{}` in a name stands for the architecture."""

    def __init__(self, path: str, values: Mapping[str, Any]) -> None:
        self.path, self._values, self.architecture = path, values, ""
        self.architecture = self.required("general.architecture", str)

    def __len__(self) -> int:
        return len(self._values)

    def get(self, name: str, kind: type, default: Any = None) -> Any:
        name = name.format(self.architecture)
        if (value := self._values.get(name)) is None:
            return default
        if not isinstance(value, int | float if kind is float else kind):
            raise Error(f"{self.path} has {value!r:.40} as {name}; accepted is {kind.__name__}")
        return value

    def required(self, name: str, kind: type) -> Any:
        if (value := self.get(name, kind)) is None:
            raise Error(f"{self.path} lacks {name.format(self.architecture)}")
        return value

    def count(self, name: str, default: int | None = None) -> int:
        value: int = self.required(name, int) if default is None else self.get(name, int, default)
        if value < 1:
            raise Error(f"{self.path} has {value} as {name.format(self.architecture)}")
        return value
