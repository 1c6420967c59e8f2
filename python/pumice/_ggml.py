"""Weights that stay in ggml's blocks while a module is exported."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import gguf
import torch
from torch.nn.utils import parametrize

BLOCK_TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K")

_stand_ins: contextvars.ContextVar[dict[object, Any] | None] = contextvars.ContextVar(
    "stand_ins", default=None
)


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "pumice::from_blocks",
    mutates_args=(),
    schema="(Tensor blocks, str type, ScalarType dtype) -> Tensor",
)
def from_blocks(blocks: Any, type: str, dtype: Any) -> Any:
    known = _stand_ins.get()
    known = {} if known is None else known
    if (key := (blocks.shape, type, dtype)) not in known:
        weights = gguf.dequantize(blocks.cpu().numpy(), gguf.GGMLQuantizationType[type])
        known[key] = torch.from_numpy(weights).to(blocks.device, dtype)
    return known[key]


@from_blocks.register_fake  # type: ignore[untyped-decorator]
def _outline(blocks: Any, type: str, dtype: Any) -> Any:
    shape = gguf.quant_shape_from_byte_shape(blocks.shape, gguf.GGMLQuantizationType[type])
    return blocks.new_empty(shape, dtype=dtype)


@contextlib.contextmanager
def with_stand_ins() -> Iterator[None]:
    """The first tensor of each shape and type stands in for the others. That is enough to compare
    a graph with its module, and takes the time and the memory of one layer."""
    token = _stand_ins.set({})
    try:
        yield
    finally:
        _stand_ins.reset(token)


class _Widening(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, kind: str, dtype: Any, is_transposed: bool) -> None:
        super().__init__()
        self.kind, self.dtype, self.is_transposed = kind, dtype, is_transposed

    def forward(self, stored: Any) -> Any:
        is_blocks = self.kind in BLOCK_TYPES
        weights = from_blocks(stored, self.kind, self.dtype) if is_blocks else stored.to(self.dtype)
        return weights.mT if self.is_transposed else weights


def store_as(module: Any, name: str, stored: Any, kind: str, is_transposed: bool = False) -> None:
    """From now on, the parameter `name` is made from `stored` whenever it is read. That is the
    bytes of blocks of `kind`, or else floats."""
    dtype = getattr(module, name).dtype
    delattr(module, name)
    module.register_buffer(name, stored)
    widening = _Widening(kind, dtype, is_transposed)
    parametrize.register_parametrization(module, name, widening, unsafe=True)
