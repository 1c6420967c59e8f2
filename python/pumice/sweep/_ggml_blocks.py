"""Random weights in ggml's blocks. The `gguf` package reads every type, but writes only some."""

from collections.abc import Sequence

import gguf
import numpy as np
from numpy.typing import NDArray

# For each type: where its halves lie, and what gives random weights a spread of 1 around 0.
_HALVES = {
    "Q8_0": (0, [1 / 74]),
    "Q4_0": (0, [1 / 4.6]),
    "Q4_1": (0, [1 / 4.6, -7.5 / 4.6]),
    "Q5_0": (0, [1 / 9.2]),
    "Q5_1": (0, [1 / 9.2, -15.5 / 9.2]),
    "Q4_K": (0, [1 / 260, 7.5 / 260]),
    "Q5_K": (0, [1 / 530, 15.5 / 530]),
    "Q6_K": (208, [1 / 1370]),
}


def random_blocks(
    draw: np.random.RandomState, shape: Sequence[int], kind: str, spread: float
) -> NDArray[np.uint8]:
    """The bytes of weights of `shape`. Every bit is random, but for those of the halves."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    counts = (*shape[:-1], shape[-1] // weights)
    blocks = draw.randint(0, 256, (*counts, size), dtype=np.uint8)
    start, factors = _HALVES[kind]
    halves = (draw.uniform(0.5, 1.5, (*counts, 1)) * spread * factors).astype(np.float16)
    blocks[..., start : start + 2 * len(factors)] = halves.view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)
