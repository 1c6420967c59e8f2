"""The random choices from which a block is made."""

import math
import random
from typing import NamedTuple, TypeVar

import torch

T = TypeVar("T")
Call = tuple[torch.Tensor, ...]


class Recipe(NamedTuple):
    """A module, and the inputs of each call. Sizes that differ between calls are dynamic."""

    module: torch.nn.Module
    calls: list[Call]
    is_checked: bool = False
    """Its family keeps it within the limits, since it cannot run without data to be measured."""


class Draw:
    def __init__(self, seed: str, *, is_small: bool, is_dynamic: bool) -> None:
        self._random = random.Random(seed)
        self.is_small = is_small
        self.is_dynamic = is_dynamic

    def chance(self, probability: float) -> bool:
        return self._random.random() < probability

    def one_of(self, *choices: T) -> T:
        return self._random.choice(choices)

    def between(self, least: int, most: int) -> int:
        return self._random.randint(least, most)

    def size(self, least: int, most: int) -> int:
        """A size that models have, or one beside it, or any, so that tiles are whole or ragged."""
        if self.is_small:
            least, most = min(least, 32), min(most, 96)
        size = math.exp(self._random.uniform(math.log(least), math.log(most + 1)))
        kind = self._random.random()
        if kind < 0.6:
            usual = [factor << shift for factor in (2, 3) for shift in range(20)]
            size = min(usual, key=lambda n: abs(n - size))
            size += self.one_of(-1, 1) if kind < 0.1 else 0
        elif kind < 0.8:
            multiple = self.one_of(2, 4, 8, 16)
            size = round(size / multiple) * multiple
        return min(max(int(size), least), most)

    def width(self, least: int, most: int) -> int:
        """Mostly a size that the widest stores divide."""
        size = self.size(least, most)
        return max(size - size % 32, 32) if self.chance(0.8) else size

    def rows(self, most: int) -> int:
        """As many as in decoding, in a short prompt, or in a large batch."""
        least, most = self.one_of((1, 8), (9, min(most, 256)), *[(min(most // 4, 256), most)] * 2)
        return self.size(least, most)

    def sizes(self, example: int, most: int, least: int = 1) -> list[int]:
        """One size for each call. A dynamic block's others each get kernels of their own."""
        if not self.is_dynamic:
            return [example]
        ranges = [(1, 4), (5, 48), (49, 320), (321, most)][: 3 if self.is_small else 4]
        # PyTorch takes an example's size of 1 to be fixed.
        example = max(example, 2)
        others = [
            (max(low, least), min(high, most))
            for low, high in ranges
            if max(low, least) <= min(high, most) and not low <= example <= high
        ] or [(least, most)]
        chosen = self._random.sample(others, min(len(others), 2))
        return [example, *(self.between(low, min(high, 3 * low + 1)) for low, high in chosen)]
