"""Picks tokens from logits that are on the GPU, so that only the tokens come to the host."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pumice._arrays import DeviceArray
from pumice._model import Model, Option
from pumice.llm._edits import UNCHANGED, Edits
from pumice.llm._sampling import Sampler

NOT_FINITE, NO_TOKEN = -1, -2
"""What a row gives in place of a token."""
FEW = 128
"""Up to this top-k, the vocabulary is not sorted whole."""
_OPTIONS = ("device", "target", "tuning")
_SMALLEST = 1e-30  # A GPU takes what is much less for 0.


class DeviceSampler:
    def __init__(self, path: Path, vocabulary: int, options: dict[str, Option]) -> None:
        own = {name: options[name] for name in _OPTIONS if name in options}
        self._method = functools.cache(Model(path, method="likeliest", **own).method)
        self._vocabulary = vocabulary

    def __call__(
        self, logits: DeviceArray, samplers: Sequence[Sampler], edits: Sequence[Edits | None]
    ) -> list[int]:
        if any(edits):
            logits = self._edited(logits, edits)
        if not any(sampler.temperature for sampler in samplers):
            return [*self._method("likeliest")(logits).tolist()]
        settings = [self._settings_of(sampler) for sampler in samplers]
        ranked = [k for _, k, p, *_ in settings if k < self._vocabulary or p < 1]
        name = "draw_from_few" if ranked and max(ranked) <= FEW else "draw_from_ranked"
        draw = self._method(name if ranked else "draw")
        return [*draw(logits, np.array(settings, np.float32)).tolist()]

    def _settings_of(self, sampler: Sampler) -> tuple[float, ...]:
        if sampler.temperature < _SMALLEST:
            return 0, self._vocabulary, 1, 0, 0
        return (
            min(sampler.temperature, 1 / _SMALLEST),
            min(sampler.top_k or self._vocabulary, self._vocabulary),
            sampler.top_p or 1,
            sampler.min_p or 0,
            sampler.random.random(),
        )

    def _edited(self, logits: DeviceArray, edits: Sequence[Edits | None]) -> DeviceArray:
        # A length that grows by doubling is seldom new to the device.
        most = max(len(own.tokens) for own in edits if own)
        shape = len(edits), min(1 << max(most, 32).bit_length(), self._vocabulary + 1)
        tokens, terms = np.full(shape, self._vocabulary, np.int64), np.tile(UNCHANGED, (*shape, 1))
        allowed = np.full((len(edits), -(-self._vocabulary // 32)), -1, np.int32)
        for row, own in enumerate(edits):
            if own:
                tokens[row, : len(own.tokens)], terms[row, : len(own.tokens)] = (
                    own.tokens,
                    own.terms,
                )
            if own and own.allowed is not None:
                allowed[row] = own.allowed
        edited: DeviceArray = self._method("edit").on_device(logits, tokens, terms, allowed)
        return edited
