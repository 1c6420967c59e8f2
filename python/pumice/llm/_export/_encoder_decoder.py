"""A model with an encoder as two methods. `encode` leaves the keys and values of cross-attention
in the state, and `decode` is called as a plain decoder is."""

import logging
from typing import Any

import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput

from pumice._core import Error
from pumice.llm._errors import failing_as
from pumice.llm._export._cache import AddressedLayer, bind
from pumice.llm._export._tracing import Wrapper, is_close, trace, without_unused

_log = logging.getLogger("pumice.llm")


def _first_step(forward: Any, source: Any, dtype: Any) -> Any:
    """Only the decoder's own pass makes the keys of cross-attention, whatever the model."""
    cache = transformers.EncoderDecoderCache(
        transformers.DynamicCache(), transformers.DynamicCache()
    )
    source = source.to(dtype) if source.is_floating_point() else source
    first = torch.zeros(1, 1, dtype=torch.int64)
    return forward(
        source, decoder_input_ids=first, past_key_values=cache, use_cache=True, return_dict=True
    )


class _Method(Wrapper):
    def __init__(self, model: Any, state: dict[str, Any], encoded: Any) -> None:
        super().__init__(model)
        for name, buffer in state.items():
            self.register_buffer(name, buffer)
        self._layers = sum(name.startswith("keys_") for name in state)
        self._width, self._dtype = encoded.shape[-1], encoded.dtype


class _Encode(_Method):
    def forward(self, source: Any) -> Any:
        step = _first_step(self._forward, source, self._dtype)
        layers = step.past_key_values.cross_attention_cache.layers
        length = layers[0].keys.shape[2]
        for index, layer in enumerate(layers):
            for name, new in (("keys", layer.keys), ("values", layer.values)):
                buffer = self.get_buffer(f"source_{name}_{index}")
                if source.is_floating_point():
                    buffer.copy_(new)
                else:
                    buffer.index_copy_(2, torch.arange(length), new)
        if hasattr(self, "source_mask"):
            self.source_mask.copy_(torch.arange(self.source_mask.shape[1]) < length)
        return torch.zeros(())  # PyTorch saves no program that has no result.


class _Decode(_Method):
    def forward(self, input_ids: Any, cache_position: Any) -> Any:
        caches = []
        for prefix in ("", "source_"):
            length = self.get_buffer(f"{prefix}keys_0").shape[2]
            layers = [AddressedLayer(length) for _ in range(self._layers)]
            bind(self, layers, prefix)
            for layer in layers:
                layer.positions = cache_position
            caches.append(transformers.Cache(layers=layers))
        cache = transformers.EncoderDecoderCache(caches[0], transformers.DynamicCache())
        cache.cross_attention_cache = caches[1]
        cache.is_updated = dict.fromkeys(range(self._layers), True)
        unread = torch.zeros(1, length, self._width, dtype=self._dtype)
        results = self._forward(
            attention_mask=getattr(self, "source_mask", None),
            encoder_outputs=BaseModelOutput(last_hidden_state=unread),
            decoder_input_ids=input_ids,
            decoder_attention_mask=torch.ones(1, self.keys_0.shape[2], dtype=torch.int64),
            past_key_values=cache,
            use_cache=True,
            return_dict=True,
        )
        return results.logits[:, -1:].float()


def _new_state(cache: Any, source_length: int | None, context_length: int) -> dict[str, Any]:
    state = {}
    for prefix, own, length in [
        ("", cache.self_attention_cache, context_length),
        ("source_", cache.cross_attention_cache, source_length),
    ]:
        for index, layer in enumerate(own.layers):
            for name, one in (("keys", layer.keys), ("values", layer.values)):
                shape = (1, one.shape[1], length or one.shape[2], one.shape[3])
                state[f"{prefix}{name}_{index}"] = one.new_zeros(shape)
    if source_length:
        state["source_mask"] = torch.zeros(1, source_length, dtype=torch.bool)
    return state


def _check(model: Any, programs: dict[str, Any], sources: list[Any], context_length: int) -> None:
    """The last source is read over the others, and the reply in two pieces."""
    encode, decode = (programs[name].module() for name in ("encode", "decode"))
    for source in sources:
        encode(source)
    tokens = torch.arange(min(4, context_length))[None]
    for piece in tokens.chunk(2, dim=1):
        ours = decode(piece, piece[0])
    expected = _first_step(model, sources[-1], model.dtype)
    for token in tokens.split(1, dim=1)[1:]:  # as `generate` would
        expected = model(
            encoder_outputs=BaseModelOutput(last_hidden_state=expected.encoder_last_hidden_state),
            decoder_input_ids=token,
            past_key_values=expected.past_key_values,
            use_cache=True,
            return_dict=True,
        )
    if not is_close(ours, expected.logits[:, -1:], model.dtype):
        raise Error(f"{type(model).__name__} gives wrong results with a cache of fixed size")


@torch.no_grad()  # type: ignore[untyped-decorator]
def trace_encoder_decoder(
    model: Any, context_length: int, features: tuple[int, int] | None = None
) -> dict[str, Any]:
    """The source is up to `context_length` tokens, or else `features` of this shape."""
    length = torch.export.Dim("length", min=1, max=context_length)
    if features:
        noise = torch.randn(1, *features, generator=torch.Generator().manual_seed(0))
        sources, sizes = [noise], None
    else:
        tokens = torch.arange(3, 3 + min(7, context_length))[None]
        sources, sizes = [tokens, tokens[:, -2:].clone()], {1: length}
    with failing_as(f"export {type(model).__name__}"):
        step = _first_step(model.eval(), sources[0], model.dtype)
        source_length = None if features else context_length
        state = _new_state(step.past_key_values, source_length, context_length)
        parts = model, state, step.encoder_last_hidden_state
        two = torch.arange(2)
        programs = {
            "encode": without_unused(trace(_Encode(*parts), (sources[-1],), (sizes,))),
            "decode": without_unused(
                trace(_Decode(*parts), (two[None].clone(), two), ({1: length}, {0: length}))
            ),
        }
        _log.info("comparing the export with the model")
        _check(model, programs, sources, context_length)
    for buffer in state.values():
        buffer.zero_()
    return programs
