"""Penalties, biases and bans, as changes to a few logits which the GPU or the host then makes.

They have the meaning and the order of transformers' logits processors.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_BEFORE, _IF_NEGATIVE, _IF_POSITIVE, _AFTER = range(4)
UNCHANGED = np.array([0, 1, 1, 0], np.float32)
_NEVER = -math.inf


class Edits(NamedTuple):
    """A logit x of `tokens` becomes y = x + before, and then y * (factor for its sign) + after."""

    tokens: NDArray[np.int64]
    terms: NDArray[np.float32]
    """For each token: before, the factors for a negative and a positive y, and after."""
    allowed: NDArray[np.int32] | None = None
    """A bit for each token of the vocabulary, from the lowest on. None allows all."""

    def applied_to(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        logits, (before, if_negative, if_positive, after) = logits.copy(), self.terms.T
        old = logits[self.tokens] + before
        logits[self.tokens] = old * np.where(old < 0, if_negative, if_positive) + after
        if self.allowed is not None:
            bits = np.unpackbits(self.allowed.view(np.uint8), count=len(logits), bitorder="little")
            logits[bits == 0] = _NEVER
        return logits


def _continuations(text: Sequence[int], history: Sequence[int], size: int) -> NDArray[np.int64]:
    """The tokens that would make the end of `history` one of the n-grams of `text`."""
    if len(text) < size or len(history) < size - 1:
        return np.zeros(0, np.int64)
    grams = np.lib.stride_tricks.sliding_window_view(np.array(text, np.int64), size)
    is_begun = (grams[:, :-1] == history[len(history) - size + 1 :]).all(1)
    return np.compress(is_begun, grams[:, -1])


class Rules:
    """For one text, from settings by transformers' names, with OpenAI's two penalties and bias."""

    def __init__(
        self,
        settings: Mapping[str, Any],
        vocabulary: int,
        prompt: Sequence[int],
        start: int,
        max_new_tokens: int,
    ) -> None:
        """`start` is how many tokens the decoder has before the first new one."""
        self._settings = {key: value for key, value in settings.items() if value is not None}
        self._vocabulary, self._prompt = vocabulary, prompt
        self._start, self._limit = start, start + max_new_tokens
        self._ends = settings["eos_token_id"]
        self._biases = [(list(tokens), float(bias)) for tokens, bias in self._get("sequence_bias")]
        words = self._get("bad_words_ids")
        self._biases += [(w, _NEVER) for w in words if not (len(w) == 1 and w[0] in self._ends)]
        self._chosen = {int(k): float(v) for k, v in dict(self._get("logit_bias")).items()}
        named = [token for tokens, _ in self._biases for token in tokens] + [*self._chosen]
        named += [*self._listed("forced_bos_token_id"), *self._listed("forced_eos_token_id")]
        if strays := [token for token in named if not 0 <= token < vocabulary]:
            raise ValueError(f"the token {strays[0]} is not one of 0 to {vocabulary - 1}")
        for key in ("repetition_penalty", "encoder_repetition_penalty"):
            if not 1e-6 <= self._get(key, 1) <= 1e6:
                raise ValueError(f"{key} must be above 0, and near 1; it got {settings[key]}")
        numbers = [self._get("presence_penalty", 0), self._get("frequency_penalty", 0)]
        if not all(abs(n) <= 1e6 for n in numbers) or not all(
            n <= 1e6 for n in self._chosen.values()
        ):
            raise ValueError("a penalty or a bias must be a number of moderate size")

    def _get(self, key: str, default: Any = ()) -> Any:
        return self._settings.get(key, default)

    def _listed(self, key: str) -> list[int]:
        return [value] if isinstance(value := self._get(key), int) else [*value]

    def edits(self, history: list[int], allowed: NDArray[np.int32] | None) -> Edits | None:
        """For the token that follows `history`. None if the logits stay as they are."""
        if forced := self._forced(len(history)):
            bits = np.isin(np.arange(-(-self._vocabulary // 32) * 32), forced)
            allowed = np.packbits(bits, bitorder="little").view(np.int32)
        steps = [] if forced else [*self._penalties(history), *self._bans(history)]
        if suppressed := self._suppressed(len(history)):
            steps.append((suppressed, _AFTER, _NEVER))
        if not steps and allowed is None:
            return None
        steps = [(np.asarray(own, np.int64), term, value) for own, term, value in steps]
        tokens = np.unique(np.concatenate([np.zeros(0, np.int64), *(own for own, _, _ in steps)]))
        terms = np.tile(UNCHANGED, (len(tokens), 1))
        for own, term, value in steps:
            rows = tokens.searchsorted(own)
            if term in (_BEFORE, _AFTER):
                terms[rows, term] += value
            else:
                terms[rows, term] *= value
        is_known = (tokens >= 0) & (tokens < self._vocabulary)
        return Edits(tokens[is_known], terms[is_known], allowed)

    def _forced(self, length: int) -> list[int]:
        last = self._listed("forced_eos_token_id") if length == self._limit - 1 else []
        return last or (self._listed("forced_bos_token_id") if length == 1 else [])

    def _suppressed(self, length: int) -> list[int]:
        first = self._start + (self._start == 1 and "forced_bos_token_id" in self._settings)
        return [
            *self._get("suppress_tokens"),
            *(self._get("begin_suppress_tokens") if length == first else ()),
        ]

    def _penalties(self, history: list[int]) -> Iterable[tuple[Any, int, Any]]:
        for tokens, bias in self._biases:
            if (
                len(tokens) <= len(history)
                and history[len(history) - len(tokens) + 1 :] == tokens[:-1]
            ):
                yield tokens[-1:], _BEFORE, bias
        for seen, penalty in [
            (self._prompt, 1 / self._get("encoder_repetition_penalty", 1)),
            (history, self._get("repetition_penalty", 1)),
        ]:
            if penalty != 1:
                yield from [
                    (own := np.array(seen), _IF_NEGATIVE, penalty),
                    (own, _IF_POSITIVE, 1 / penalty),
                ]
        delay, growth = self._get("exponential_decay_length_penalty", (math.inf, 1))
        if (excess := len(history) - self._start - delay) > 0:
            share = math.exp(min(excess * math.log(growth), 60)) - 1
            yield from [
                (self._ends, _IF_NEGATIVE, 1 - share),
                (self._ends, _IF_POSITIVE, 1 + share),
            ]
        presence, frequency = self._get("presence_penalty", 0), self._get("frequency_penalty", 0)
        if presence or frequency:
            said, counts = np.unique(history[self._start :], return_counts=True)
            yield said, _AFTER, -presence - frequency * counts
        if self._chosen:
            yield [*self._chosen], _AFTER, np.array([*self._chosen.values()], np.float32)

    def _bans(self, history: list[int]) -> Iterable[tuple[Any, int, Any]]:
        for key, text in [
            ("no_repeat_ngram_size", history),
            ("encoder_no_repeat_ngram_size", self._prompt),
        ]:
            if size := self._get(key, 0):
                yield _continuations(text, history, size), _AFTER, _NEVER
        least = self._get("min_length", 0)
        if "min_new_tokens" in self._settings:
            least = self._start + self._get("min_new_tokens")
        if len(history) < least:
            yield self._ends, _AFTER, _NEVER
