"""Picks a token from logits on the host."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pumice._core import Error
from pumice.llm._edits import Edits
from pumice.llm._errors import failing_as, require_count, require_packages

# Settings that only models themselves give, and that the GPU's sampler lacks.
_RARE = ("epsilon_cutoff", "eta_cutoff", "top_h", "typical_p")


class NotFiniteError(Error):
    def __init__(self) -> None:
        super().__init__(
            "the model's logits are not finite; if it overflows half precision, "
            "use the dtype float32 and the precision model"
        )


class NoTokenError(Error):
    def __init__(self) -> None:
        super().__init__("the settings for generating leave no token to choose")


def likeliest(logits: NDArray[np.float32]) -> int:
    best = int(logits.argmax())  # NaN counts as the largest.
    if not math.isfinite(logits[best]):
        raise NoTokenError() if logits[best] == -math.inf else NotFiniteError()
    return best


def _surprises(weights: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The probabilities, and minus their logarithms."""
    chances = weights / weights.sum()
    return chances, -np.log(np.maximum(chances, 1e-300))


class Sampler:
    """Applies the temperature and then each filter, in transformers' order."""

    def __init__(self, settings: Mapping[str, Any], seed: int | None = None) -> None:
        self._settings = settings
        self.temperature = settings["temperature"]
        self.top_k, self.top_p, self.min_p = map(settings.get, ("top_k", "top_p", "min_p"))
        if not 0 <= self.temperature < math.inf:
            raise Error(f"temperature must be 0 or more; it got {self.temperature}")
        if self.top_k is not None:
            require_count("top_k", self.top_k, least=1)
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise Error(f"top_p must be above 0 and at most 1; it got {self.top_p}")
        if self.min_p is not None and not 0 <= self.min_p <= 1:
            raise Error(f"min_p must be from 0 to 1; it got {self.min_p}")
        if seed is not None:
            require_count("seed", seed, least=0)
        self._seed = seed
        has_rare = self.temperature > 0 and any(key in settings for key in _RARE)
        self.needs_host = has_rare or "watermarking_config" in settings

    @functools.cached_property
    def random(self) -> "np.random.Generator":
        return np.random.default_rng(self._seed)

    def __call__(
        self, logits: NDArray[np.float32], edits: Edits | None = None, history: Sequence[int] = ()
    ) -> int:
        best = likeliest(logits)  # An edit could hide an overflow.
        if edits:
            best = likeliest(logits := edits.applied_to(logits))
        is_marked = "watermarking_config" in self._settings
        if self.temperature == 0:
            return likeliest(self._watermarked(logits, history)) if is_marked else best
        tokens, weights = self.candidates(logits)
        if is_marked:
            scores = np.full_like(logits, -np.inf)
            scores[tokens] = -_surprises(weights)[1]
            weights = np.exp(self._watermarked(scores, history)[tokens].astype(np.float64))
        totals = weights.cumsum()
        return int(tokens[totals.searchsorted(self.random.random() * totals[-1], side="right")])

    def candidates(
        self, logits: NDArray[np.float32]
    ) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The tokens that may be drawn, ascending, and weights in proportion to their chances."""
        tokens = np.arange(len(logits))
        count = 100 if "top_h" in self._settings else self.top_k
        if count is not None and count < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens] - logits.max()).astype(np.float64) / self.temperature)
        for key, keeps in _FILTERS.items():
            if (value := self._settings.get(key)) is not None:
                is_kept = keeps(weights, value)
                tokens, weights = tokens[is_kept], weights[is_kept]
        return tokens, weights

    def _watermarked(
        self, scores: NDArray[np.float32], history: Sequence[int]
    ) -> NDArray[np.float32]:
        """The mark is made of PyTorch's random numbers, so only transformers can make it."""
        require_packages("a watermark", "llm", "torch", "transformers")
        import torch
        from transformers import WatermarkingConfig

        with failing_as("apply the model's watermark"):
            if not hasattr(self, "_mark"):
                config = WatermarkingConfig.from_dict(self._settings["watermarking_config"])
                self._mark = config.construct_processor(len(scores), "cpu")
            return np.array(self._mark(torch.tensor([history]), torch.tensor(scores)[None])[0])


def _top_p(weights: NDArray[np.float64], share: float) -> Any:
    if share == 1:
        return weights >= 0
    # All the tokens below this weight cannot fill the tail, so they need no sorting.
    total = weights.sum()
    likely = -np.sort(-weights[weights >= (1 - share) * total / (2 * len(weights))])
    return weights >= likely[: likely.cumsum().searchsorted(share * total) + 1][-1]


def _top_h(weights: NDArray[np.float64], share: float) -> Any:
    ranked = -np.sort(-weights)
    entropies = np.multiply(*_surprises(ranked)).cumsum()
    return weights >= ranked[max(int((entropies <= share * entropies[-1]).sum()), 1) - 1]


def _typical(weights: NDArray[np.float64], share: float) -> Any:
    chances, surprises = _surprises(weights)
    distances = abs(surprises - chances @ surprises)
    order = distances.argsort()
    return distances <= distances[order[: chances[order].cumsum().searchsorted(share) + 1][-1]]


def _above(weights: NDArray[np.float64], chance: float) -> Any:
    return weights >= min(chance * weights.sum(), weights.max())


def _eta(weights: NDArray[np.float64], chance: float) -> Any:
    return _above(weights, min(chance, math.sqrt(chance) * math.exp(-np.dot(*_surprises(weights)))))


_FILTERS: dict[str, Any] = {
    "top_h": _top_h,
    "top_k": lambda weights, count: weights >= np.sort(weights)[-count:][0],
    "top_p": _top_p,
    "min_p": lambda weights, share: weights >= share * weights.max(),
    "typical_p": _typical,
    "epsilon_cutoff": _above,
    "eta_cutoff": _eta,
}
