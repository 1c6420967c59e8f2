"""Compares an exported decoder with its module, from the start of the context to its end."""

import bisect
import inspect
from typing import Any

import torch
import transformers

from pumice._core import Error
from pumice.llm._export._tracing import is_close

_OPENING_TOKENS = 4
# Far above any real value, and finite in half precision.
_CONSPICUOUS = 1e4


class SelfCheck:
    """Reading a whole context would take minutes. So both sides are given the same made-up cache,
    and read only the token or two that follow it."""

    def __init__(self, model: Any, program: Any, layers: int, context_length: int) -> None:
        self._model, self._module = model, program.module()
        self._context_length = context_length
        self._buffers = [
            (self._module.get_buffer(f"keys_{i}"), self._module.get_buffer(f"values_{i}"))
            for i in range(layers)
        ]
        self._caches = [(keys[:1], values[:1]) for keys, values in self._buffers]
        self._tokens = self._positions(0, min(_OPENING_TOKENS, context_length))[None]
        self._samples: list[tuple[Any, Any]] = []

    def run(self) -> None:
        fault = f"{type(self._model).__name__} gives wrong results with a cache of fixed size"
        if not self._opening_agrees():
            raise Error(fault)
        last, count = self._context_length - 1, self._tokens.shape[1]
        # The first token draws most of the attention, so copies of it would hide the others.
        self._samples = [
            (keys[:, :, 1:count].clone(), values[:, :, 1:count].clone())
            for keys, values in self._caches
        ]
        for start, end in [(last // 2, last // 2 + 2), (last, last + 1)]:
            if start > 0 and not self._agrees(start, end):
                most = bisect.bisect(range(end), False, lo=1, key=self._differs_at)
                remedy = f"; try a context length of {most}" if 2 <= most < end else ""
                raise Error(f"{fault} at position {min(most, start)}{remedy}")
        for keys, values in self._buffers:
            keys.zero_()
            values.zero_()

    def _exported(self, tokens: Any, positions: Any) -> Any:
        if len(self._buffers[0][0]) == 1:
            return self._module(tokens, positions)
        # It comes after another text, which is at other positions and in a later slot.
        both = torch.stack([self._positions(0, len(positions)), positions])
        return self._module(torch.cat([tokens + 1, tokens]), both, self._positions(0, 2).flip(0))[
            1:
        ]

    def _opening_agrees(self) -> bool:
        """In two pieces, as a long prompt is read, against the module with no cache at all."""
        count = self._tokens.shape[1]
        for start, end in [(0, count // 2), (count // 2, count)]:
            ours = self._exported(self._tokens[:, start:end], self._positions(start, end))
        return self._is_close(ours, self._model(self._tokens, use_cache=False, return_dict=True))

    def _differs_at(self, position: int) -> bool:
        return not self._agrees(position, position + 1)

    def _agrees(self, start: int, end: int) -> bool:
        """Against the module with the cache and the arguments that `generate` would give it."""
        theirs, past = (
            transformers.DynamicCache(config=self._model.config),
            self._positions(0, start),
        )
        for index, (keys, values) in enumerate(self._caches):
            some_keys, some_values = self._samples[index]
            count = some_keys.shape[2]
            # Values come in long runs, so that it matters which part of the past is seen.
            all_keys = some_keys[:, :, past % count]
            all_values = some_values[:, :, past * count // start]
            theirs.update(all_keys.clone(), all_values.clone(), index)
            # Our cache forgets later, so the mask must hide even one value that theirs forgot.
            all_values[:, :, : start - theirs.layers[index].values.shape[2]] = _CONSPICUOUS
            kept = past[-keys.shape[2] :]
            keys[:, :, kept % keys.shape[2]] = all_keys[:, :, kept]
            values[:, :, kept % keys.shape[2]] = all_values[:, :, kept]

        tokens, positions = self._tokens[:, start - end :], self._positions(start, end)
        accepted = inspect.signature(self._model.forward).parameters
        optional = {
            "attention_mask": positions.new_ones(1, end),
            "cache_position": positions,
            "position_ids": positions[None],
        }
        expected = self._model(
            input_ids=tokens,
            past_key_values=theirs,
            use_cache=True,
            return_dict=True,
            **{name: value for name, value in optional.items() if name in accepted},
        )
        return self._is_close(self._exported(tokens, positions), expected)

    def _is_close(self, ours: Any, results: Any) -> bool:
        return is_close(ours, results.logits[:, -1:], self._model.dtype)

    def _positions(self, start: int, end: int) -> Any:
        return torch.arange(start, end, device=self._model.device)
