"""Blocks whose weights are in few bits as they are saved: in ggml's blocks, or as integers."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pumice._ggml import BLOCK_TYPES, from_blocks
from pumice.sweep._draw import Draw, Recipe
from pumice.sweep._ggml_blocks import random_blocks
from pumice.sweep._layers import Chain, Fork, Layer, activation, epilogue, multiply, prologue, store


class FromBlocks(Layer):
    def __init__(self, kind: str, width: int, depth: int, seed: int) -> None:
        super().__init__()
        blocks = random_blocks(np.random.RandomState(seed), (width, depth), kind, depth**-0.5)
        self.kind, self.shape = kind, [width, depth]
        self.register_buffer("blocks", torch.tensor(blocks))

    def weights(self, dtype: torch.dtype) -> Tensor:
        return from_blocks(self.blocks, self.kind, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weights(x.dtype))

    def extra_repr(self) -> str:
        return f"{self.kind} {self.shape}"


class Tied(Layer):
    def __init__(self, layer: FromBlocks) -> None:
        super().__init__()
        self.layer, self.norm = layer, nn.LayerNorm(layer.shape[1])

    def forward(self, tokens: Tensor) -> Tensor:
        return self.layer(self.norm(F.embedding(tokens, self.layer.weights(self.norm.bias.dtype))))


class FromIntegers(Layer):
    """As quantised graphs spell a weight out."""

    def __init__(self, width: int, depth: int, group: int, has_zero: bool) -> None:
        super().__init__()
        groups = (width, depth // group)
        self.register_buffer("codes", torch.randint(-128, 128, (*groups, group), dtype=torch.int8))
        self.register_buffer("zero", torch.randint(-9, 9, (*groups, 1)) if has_zero else None)
        self.register_buffer("steps", torch.randint(1, 8, (*groups, 1)))

    def forward(self, x: Tensor) -> Tensor:
        codes = self.codes.float() if self.zero is None else self.codes.float() - self.zero
        weights = codes * (self.steps / 300 * x.shape[-1] ** -0.5)
        return F.linear(x, weights.flatten(1).to(x.dtype))

    def extra_repr(self) -> str:
        return f"{list(self.codes.shape)}{'' if self.zero is None else ' with zero'}"


class OnBytes(Layer):
    """A linear layer or a convolution, both of whose operands are dequantised from bytes."""

    def __init__(self, shape: tuple[int, ...], zero: int) -> None:
        super().__init__()
        self.zero = zero
        self.register_buffer("codes", torch.randint(-128, 128, shape, dtype=torch.int8))
        self.register_buffer("steps", torch.randint(1, 8, (shape[0], *[1] * (len(shape) - 1))))
        self.bias = nn.Parameter(torch.empty(shape[0]))

    def forward(self, codes: Tensor) -> Tensor:
        x = (codes.float() - self.zero) * (1 / 64)
        weights = self.codes.float() * (self.steps / 300 * self.codes[0].numel() ** -0.5)
        x, weights = x.to(self.bias.dtype), weights.to(self.bias.dtype)
        if weights.dim() == 2:
            return F.linear(x, weights, self.bias)
        return F.conv2d(x, weights, self.bias, padding=weights.shape[2] // 2)

    def extra_repr(self) -> str:
        return f"{list(self.codes.shape)}, zero {self.zero}"


def ggml_blocks(draw: Draw) -> Recipe:
    kind = draw.one_of(*BLOCK_TYPES)
    block = 256 if kind.endswith("K") else 32
    depth = block * draw.between(1, (256 if draw.is_small else 4096) // block)
    width = draw.size(32, 6_000_000 // depth)
    rows = draw.sizes(draw.one_of(1, draw.rows(1024), draw.rows(1024)), 1024)
    first, second = (FromBlocks(kind, width, depth, draw.between(0, 1 << 30)) for _ in range(2))
    if draw.chance(0.2):
        return Recipe(Chain(Tied(first)), [(torch.randint(width, (n,)),) for n in rows])
    gated = [Fork(Chain(first, activation(draw)), second), multiply()]
    main = draw.one_of(gated, [first, *epilogue(draw, width, depth)])
    module = Chain(*prologue(draw, depth), *main, *store(draw))
    return Recipe(module, [(torch.randn(n, depth),) for n in rows])


def integer_weights(draw: Draw) -> Recipe:
    group = draw.one_of(8, 32, 128, draw.size(9, 4096))
    depth = group * (draw.size(1, 4096 // group) if group % 8 == 0 else 1)
    width = draw.size(32, 4096)
    layer = FromIntegers(width, depth, group, has_zero=draw.chance(0.5))
    module = Chain(*prologue(draw, depth), layer, *epilogue(draw, width, depth), *store(draw))
    return Recipe(module, [(torch.randn(n, depth),) for n in draw.sizes(draw.rows(2048), 2048)])


def byte_products(draw: Draw) -> Recipe:
    least, dtype = draw.one_of((-128, torch.int8), (0, torch.uint8))
    zero = least + draw.one_of(128, draw.between(96, 160))
    if draw.chance(0.6):
        depth, width = draw.size(8, 4096), draw.size(32, 4096)
        layer = OnBytes((width, depth), zero)
        module = Chain(layer, *epilogue(draw, width, depth), *store(draw))
        shapes = [[n, depth] for n in draw.sizes(draw.rows(2048), 2048)]
    else:
        depth, width, window = draw.size(3, 256), draw.size(16, 256), draw.one_of(1, 3)
        module = Chain(OnBytes((width, depth, window, window), zero), activation(draw))
        shapes = [[draw.between(1, 2), depth, draw.size(4, 112), draw.size(4, 112)]]
    return Recipe(module, [(torch.randint(least, least + 256, s, dtype=dtype),) for s in shapes])
