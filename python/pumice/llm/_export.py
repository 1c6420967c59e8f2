"""A transformers decoder as one program that both reads a prompt and generates."""

import contextlib
import inspect
import io
import os
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer

from pumice import _files, _saving
from pumice._core import Error
from pumice.llm._errors import failing_as
from pumice.llm._self_check import SelfCheck


class _AddressedLayer(StaticLayer):  # type: ignore[misc]
    """A layer's cache that is written where the caller says, and so keeps no count of its own."""

    positions: Any

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        self.keys.index_copy_(2, self.positions, keys)
        self.values.index_copy_(2, self.positions, values)
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self.positions[0]


class Decoder(torch.nn.Module):  # type: ignore[misc]
    """`model` with a static cache, called as transformers' own exportable wrappers are."""

    def __init__(self, model: Any, context_length: int, padding_mask: bool = False) -> None:
        super().__init__()
        # Adopting the children keeps module paths, such as `lm_head`, as the model has them.
        for name, child in model.named_children():
            self.add_module(name, child)
        self._forward = model.forward
        self._accepted = set(inspect.signature(model.forward).parameters)
        self._cache = transformers.StaticCache(model.config, context_length)
        others = set(map(type, self._cache.layers)) - {StaticLayer, StaticSlidingWindowLayer}
        if others or "past_key_values" not in self._accepted:
            raise Error(
                f"{type(model).__name__} keeps a state other than keys and values; "
                "accepted are decoders whose layers all use attention"
            )
        # A cache of full length leaves a sliding window to the mask, which the self-check tests.
        self._cache.layers = [_AddressedLayer(context_length) for _ in self._cache.layers]
        ones = torch.ones(1, context_length, dtype=torch.int64, device=model.device)
        self._mask = ones if padding_mask else None

        # A call gives each layer's cache its shape.
        positions = torch.arange(2, device=model.device)
        with torch.no_grad():
            self(positions[None], positions)
        for index, layer in enumerate(self._cache.layers):
            self.register_buffer(f"keys_{index}", layer.keys.zero_())
            self.register_buffer(f"values_{index}", layer.values.zero_())

    def forward(self, input_ids: Any, cache_position: Any) -> Any:
        for index, layer in enumerate(self._cache.layers):
            layer.positions = cache_position
            if layer.is_initialized:  # Tracing replaces buffers with stand-ins.
                layer.keys = self.get_buffer(f"keys_{index}")
                layer.values = self.get_buffer(f"values_{index}")
        optional = {
            "attention_mask": self._mask,
            "cache_position": cache_position,
            "position_ids": cache_position[None],
            "logits_to_keep": 1,
        }
        results = self._forward(
            input_ids=input_ids,
            past_key_values=self._cache,
            use_cache=True,
            return_dict=True,
            **{name: value for name, value in optional.items() if name in self._accepted},
        )
        return results.logits[:, -1:].float()


@contextlib.contextmanager
def _fixed_frequencies(model: Any) -> Iterator[None]:
    """Some rotary embeddings change theirs at a length that the cache is never allowed to pass."""

    def fixed(kind: Any) -> Any:
        if isinstance(kind, dict):  # by type of layer
            return {layer: fixed(own) for layer, own in kind.items()}
        return "default" if kind in ("dynamic", "longrope") else kind

    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if (kind := getattr(module, "rope_type", None)) != fixed(kind):
                undo.callback(setattr, module, "rope_type", kind)
                module.rope_type = fixed(kind)
        yield


def _trace(model: Any, context_length: int, padding_mask: bool) -> Any:
    decoder = Decoder(model.eval(), context_length, padding_mask)
    length = torch.export.Dim("length", min=1, max=context_length)
    # PyTorch would take an example of one token to mean a fixed length.
    positions = torch.arange(2, device=model.device)
    inputs, sizes = (torch.zeros_like(positions)[None], positions), ({1: length}, {0: length})
    # PyTorch prints the whole graph when it fails.
    with torch.no_grad(), _fixed_frequencies(model), contextlib.redirect_stderr(io.StringIO()):
        program = torch.export.export(decoder, inputs, dynamic_shapes=sizes, strict=False)
    with torch.no_grad():
        SelfCheck(model, program, len(decoder._cache.layers), context_length).run()
    return program


def export(
    model: Any, path: str | os.PathLike[str], context_length: int, is_cached: bool = False
) -> None:
    with failing_as(f"export {type(model).__name__}"):
        try:
            program = _trace(model, context_length, padding_mask=False)
        except RuntimeError:
            # Given no such mask, some models make one whose size depends on the position.
            program = _trace(model, context_length, padding_mask=True)
        with _files.writing(path, is_cached) as file:
            _saving.save(program, file)
