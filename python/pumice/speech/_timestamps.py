"""Whisper's timestamps: tokens after all others, which stand before and after each segment."""

import itertools

import numpy as np
from numpy.typing import NDArray


class Timestamps:
    def __init__(self, first: int, end_token: int, latest_start: int | None) -> None:
        self.first, self._end_token, self._latest_start = first, end_token, latest_start

    def constrain(self, logits: NDArray[np.float32], said: list[int]) -> None:
        """Leaves only what may follow: they come in pairs, never fall, and begin the text."""
        first = self.first
        logits[first - 1] = -np.inf  # <|notimestamps|>
        is_last = bool(said) and said[-1] >= first
        closes = is_last and len(said) > 1 and said[-2] < first
        if closes:
            logits[: self._end_token] = -np.inf
        elif is_last:
            logits[first:] = -np.inf
        if earlier := [token for token in said if token >= first]:
            logits[first : earlier[-1] + (not closes)] = -np.inf
        if not said:
            logits[:first] = -np.inf
            if self._latest_start is not None:
                logits[first + self._latest_start + 1 :] = -np.inf
        # Its chance is spread over many near times, so they count together.
        if np.logaddexp.reduce(logits[first:]) > logits[:first].max():
            logits[:first] = -np.inf

    def split(
        self, said: list[int], length: float
    ) -> tuple[list[tuple[float, float, list[int]]], float]:
        """The whole segments of a window, and how far they reach, both in timestamps' steps."""
        first = self.first
        cuts = [i for i in range(1, len(said)) if min(said[i - 1], said[i]) >= first]
        if not cuts:
            last = max([first, *said]) - first
            return [(0, last or length, said)], length
        is_whole = said[-1] >= first > said[-2]
        parts = [said[a:b] for a, b in itertools.pairwise([0, *cuts, *[len(said)] * is_whole])]
        segments = [(float(own[0] - first), float(own[-1] - first), own) for own in parts]
        # What the window has cut off is heard again in the next.
        return segments, length if is_whole else segments[-1][1] or length
