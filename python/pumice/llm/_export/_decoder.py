"""A transformers decoder as one program that both reads a prompt and generates."""

import contextlib
import inspect
import logging
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer

from pumice._core import Error
from pumice.llm._errors import failing_as
from pumice.llm._export._cache import AddressedLayer, bind, masking_by
from pumice.llm._export._self_check import SelfCheck
from pumice.llm._export._tracing import Wrapper, trace
from pumice.llm._folder import Layout

_log = logging.getLogger("pumice.llm")


def _windows_of(model: Any, context_length: int) -> list[int]:
    """How far back each layer looks."""
    layers = transformers.StaticCache(model.config, context_length).layers
    others = set(map(type, layers)) - {StaticLayer, StaticSlidingWindowLayer}
    if others or "past_key_values" not in inspect.signature(model.forward).parameters:
        raise Error(
            f"{type(model).__name__} keeps a state other than keys and values; "
            "accepted are decoders whose layers all use attention"
        )
    return [layer.max_cache_len for layer in layers]


class Decoder(Wrapper):
    """`model` with a static cache. With one slot, it is called as transformers' own exportable
    wrappers are."""

    def __init__(
        self,
        model: Any,
        context_length: int,
        padding_mask: bool = False,
        layout: Layout = Layout(),  # noqa: B008
    ) -> None:
        super().__init__(model)
        self._accepted = set(inspect.signature(model.forward).parameters)
        self._context_length = context_length
        # A cache of full length leaves a sliding window to the mask, which the self-check tests.
        lengths = [
            min(window + (layout.spare or context_length), context_length)
            for window in _windows_of(model, context_length)
        ]
        self._cache = transformers.StaticCache(model.config, context_length)
        self._cache.layers = [AddressedLayer(n, is_ring=n < context_length) for n in lengths]
        ones = torch.ones(1, context_length, dtype=torch.int64, device=model.device)
        self._mask = ones if padding_mask else None

        # A call gives each layer's cache its shape.
        positions = torch.arange(2, device=model.device)
        with torch.no_grad():
            self(positions[None], positions)
        for index, layer in enumerate(self._cache.layers):
            for name, one in (("keys", layer.keys), ("values", layer.values)):
                self.register_buffer(f"{name}_{index}", one.new_zeros(layout.slots, *one.shape[1:]))

    def forward(self, input_ids: Any, cache_position: Any, slots: Any = None) -> Any:
        layers = self._cache.layers
        for layer in layers:
            layer.positions, layer.slots = cache_position, slots
        if hasattr(self, "keys_0"):
            bind(self, layers)
        positions = cache_position[None] if slots is None else cache_position
        optional = {
            "attention_mask": None
            if self._mask is None
            else self._mask.expand(positions.size(0), -1),
            "cache_position": cache_position if slots is None else positions[0],
            "position_ids": positions,
            "logits_to_keep": 1,
        }
        with contextlib.ExitStack() as stack:
            if slots is not None or any(layer.is_sliding for layer in layers):
                stack.enter_context(masking_by(positions, self._context_length))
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


def _trace(model: Any, context_length: int, padding_mask: bool, layout: Layout) -> Any:
    decoder = Decoder(model.eval(), context_length, padding_mask, layout)
    length = torch.export.Dim("length", min=1, max=layout.spare or context_length)
    # PyTorch would take an example of one token to mean a fixed length.
    two = torch.arange(2, device=model.device)
    inputs: tuple[Any, ...] = (torch.zeros_like(two)[None], two)
    sizes: tuple[Any, ...] = ({1: length}, {0: length})
    if layout.slots > 1:
        texts = torch.export.Dim("texts", min=1, max=layout.slots)
        inputs = (two.new_zeros(2, 2), two.repeat(2, 1), two)
        sizes = ({0: texts, 1: length}, {0: texts, 1: length}, {0: texts})
    with _fixed_frequencies(model):
        program = trace(decoder, inputs, sizes)
    _log.info("comparing the export with the model")
    with torch.no_grad():
        SelfCheck(model, program, len(decoder._cache.layers), context_length).run()
    return program


def _trace_either_way(model: Any, context_length: int, layout: Layout) -> Any:
    with failing_as(f"export {type(model).__name__}"):
        try:
            return _trace(model, context_length, False, layout)
        except RuntimeError:
            # Given no such mask, some models make one whose size depends on the position.
            return _trace(model, context_length, True, layout)


def trace_decoder(
    model: Any, context_length: int, slots: int = 1, with_rings: bool = False
) -> tuple[Any, Layout]:
    """A model that goes wrong with slots or with rings does without, as the layout then says."""
    with failing_as(f"export {type(model).__name__}"):
        window = min(_windows_of(model, context_length))
    # Enough to read a prompt at a good rate, and not much more than the window itself.
    spare = min(max(window, 64), 512)
    spares = (spare, 0) if with_rings and window + spare < context_length else (0,)
    for layout in [Layout(n, own) for n in sorted({slots, 1}, reverse=True) for own in spares][:-1]:
        with contextlib.suppress(Error):
            return _trace_either_way(model, context_length, layout), layout
    return _trace_either_way(model, context_length, Layout()), Layout()
