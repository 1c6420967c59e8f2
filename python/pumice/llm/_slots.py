"""Which text lies in each row of a decoder's cache."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pumice._core import Error
from pumice.llm._folder import Layout

if TYPE_CHECKING:
    from pumice.llm._generation import Generation


class Slot:
    """What lies beyond its tokens is masked, so another text needs no clearing."""

    def __init__(self, index: int, spare: int) -> None:
        self.index, self._spare = index, spare
        self.owner: Generation | None = None
        self.last_use = 0
        self.clear()

    def clear(self) -> None:
        self.tokens: list[int] = []
        self.source: list[int] | None = None
        """What the encoder has read."""
        self.is_inherited = False
        """Whether an earlier text has written to it."""
        self._furthest = 0

    def extend(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        self._furthest = max(self._furthest, len(self.tokens))

    def reusable_for(self, tokens: Sequence[int], source: list[int] | None) -> int:
        """The last token is always read, since logits are not kept."""
        pairs = zip(self.tokens, tokens[:-1], strict=False)
        count = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        # Further back, a ring has written over the window that the next token needs.
        has_window = not self._spare or self._furthest - count <= self._spare
        return count if source == self.source and has_window else 0

    def keep(self, count: int) -> None:
        del self.tokens[count:]
        self.is_inherited |= self._furthest > 0
        self._furthest = self._furthest if count else 0


class Slots:
    def __init__(self, layout: Layout) -> None:
        self._all = [Slot(index, layout.spare) for index in range(layout.slots)]
        self._clock = itertools.count(1)

    def clear(self) -> None:
        for slot in self._all:
            slot.clear()

    def assign(self, generations: Sequence["Generation"]) -> None:
        """A slot to each that has had none. If none is free, it takes that of one left out."""
        for generation in generations:
            if generation._slot is None:
                others = [slot for slot in self._all if slot.owner not in generations]
                free = [slot for slot in others if not slot.owner or slot.owner.stop_reason]
                self._give(self._best(free or others, generation), generation)
            generation._slot.last_use = next(self._clock)

    @staticmethod
    def _best(slots: list[Slot], generation: "Generation") -> Slot:
        """A common start is not worth the loss of more than itself."""

        def merit(slot: Slot) -> tuple[int, int]:
            count = slot.reusable_for(generation._sequence, generation._request.source)
            is_worth = 2 * count >= len(slot.tokens)
            return count if is_worth else 0, -slot.last_use

        return max(slots, key=merit)

    @staticmethod
    def _give(slot: Slot, generation: "Generation") -> None:
        if slot.owner:
            reason = "a later generation has taken the cache; a slot runs one at a time"
            slot.owner._fail(Error(reason))
        slot.owner, generation._slot = generation, slot
        slot.keep(slot.reusable_for(generation._sequence, generation._request.source))
        generation.reused_tokens = 0 if generation._request.source else len(slot.tokens)
