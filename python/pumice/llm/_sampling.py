import copy
import math

import numpy as np
from numpy.typing import NDArray

from pumice._core import Error
from pumice.llm._errors import require_count


def likeliest(logits: NDArray[np.float32]) -> int:
    best = int(logits.argmax())  # NaN counts as the largest.
    if not math.isfinite(logits[best]):
        raise Error(
            "the model's logits are not finite; if it overflows half precision, "
            "use the dtype float32 and the precision model"
        )
    return best


class Sampler:
    """Picks tokens from logits: temperature, then top-k, then top-p, as transformers does."""

    def __init__(
        self,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> None:
        if temperature is None:
            temperature = 0.0 if top_k is None and top_p is None else 1.0
        if not 0 <= temperature < math.inf:
            raise Error(f"temperature must be 0 or more; it got {temperature}")
        if top_k is not None:
            require_count("top_k", top_k, least=1)
        if top_p is not None and not 0 < top_p <= 1:
            raise Error(f"top_p must be above 0 and at most 1; it got {top_p}")
        if seed is not None:
            require_count("seed", seed, least=0)
        self.temperature, self.top_k, self.top_p = temperature, top_k, top_p
        self._random = np.random.default_rng(seed)

    def with_defaults(self, top_k: int | None, top_p: float | None) -> "Sampler":
        """The same draws, with these where none were given."""
        other = copy.copy(self)
        if self.top_k is None and top_k and self.temperature > 0:
            require_count("the model's top_k", top_k, least=1)
            other.top_k = top_k
        if self.top_p is None:
            other.top_p = top_p
        return other

    def unfiltered(self) -> "Sampler":
        """The same draws, for logits that have had the temperature, top-k and top-p applied."""
        other = copy.copy(self)
        other.temperature, other.top_k, other.top_p = 1.0, None, None
        return other

    def __call__(self, logits: NDArray[np.float32]) -> int:
        best = likeliest(logits)
        if self.temperature == 0:
            return best
        tokens, weights = self.candidates(logits)
        totals = weights.cumsum()
        return int(tokens[totals.searchsorted(self._random.random() * totals[-1], side="right")])

    def candidates(
        self, logits: NDArray[np.float32]
    ) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The tokens that may be drawn, and weights in proportion to their probabilities."""
        if self.top_k is not None and self.top_k < len(logits):
            tokens = np.sort(logits.argpartition(-self.top_k)[-self.top_k :])
            logits = logits[tokens]
        else:
            tokens = np.arange(len(logits))
        with np.errstate(over="ignore"):
            weights = np.exp((logits - logits.max()).astype(np.float64) / self.temperature)
        if self.top_p is None or self.top_p == 1:
            return tokens, weights

        # All the tokens below this weight cannot fill the tail, so they need no sorting.
        total = weights.sum()
        likely = np.flatnonzero(weights >= (1 - self.top_p) * total / (2 * len(weights)))
        order = likely[np.argsort(-weights[likely], kind="stable")]
        kept = order[: weights[order].cumsum().searchsorted(self.top_p * total) + 1]
        return tokens[kept], weights[kept]
