"""A cache of keys and values that is written where the caller says, and the masks that suit it."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from transformers.cache_utils import StaticLayer
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS


class AddressedLayer(StaticLayer):  # type: ignore[misc]
    """It keeps no count of its own. With `is_ring`, position p lies in the cell p % length."""

    positions: Any
    """[n], or with slots [texts, n]."""
    slots: Any = None
    """For each text, the row of the cache that holds it."""

    def __init__(self, length: int, is_ring: bool = False) -> None:
        super().__init__(length)
        self.is_sliding = is_ring

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        cells = self.positions % self.max_cache_len if self.is_sliding else self.positions
        if self.slots is None:
            self.keys.index_copy_(2, cells, keys)
            self.values.index_copy_(2, cells, values)
            return self.keys, self.values
        self.keys[self.slots[:, None], :, cells] = keys.transpose(1, 2)
        self.values[self.slots[:, None], :, cells] = values.transpose(1, 2)
        return self.keys.index_select(0, self.slots), self.values.index_select(0, self.slots)

    def get_seq_length(self) -> Any:
        return self.positions[(0,) * self.positions.dim()]


@contextlib.contextmanager
def masking_by(positions: Any, context_length: int) -> Iterator[None]:
    """transformers puts all texts at one position, and each key in the cell of its own. Here the
    model's rule for what a query sees is asked of the true positions instead."""
    queries = positions[:, None, :, None]

    def make(usual: Any, *, mask_function: Any, kv_length: int, **settings: Any) -> Any:
        def sees(text: Any, head: Any, _: Any, cells: Any) -> Any:
            if kv_length == context_length:
                return mask_function(text, head, queries, cells)
            keys = queries - (queries - cells) % kv_length
            return mask_function(text, head, queries, keys) & (keys >= 0)

        settings |= {"attention_mask": None, "allow_is_causal_skip": False, "use_vmap": False}
        return usual(mask_function=sees, kv_length=kv_length, **settings)

    makers = ALL_MASK_ATTENTION_FUNCTIONS
    with contextlib.ExitStack() as undo:
        for name in ("eager", "sdpa"):
            makers[name] = functools.partial(make, makers[name])
            undo.callback(makers.__delitem__, name)
        yield


def bind(module: torch.nn.Module, layers: list[Any], prefix: str = "") -> None:
    """Tracing replaces buffers with stand-ins, which the layers must then use."""
    for index, layer in enumerate(layers):
        layer.keys = module.get_buffer(f"{prefix}keys_{index}")
        layer.values = module.get_buffer(f"{prefix}values_{index}")
        layer.is_initialized = True
