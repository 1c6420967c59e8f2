"""Modules that put layers together, and the elementwise work around a block's main layer.

A right engine must never fail by chance. So nothing here divides by what may be near 0: a norm
has at least 16 values that no ReLU has just zeroed, and only a wide result is rectified.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pumice.sweep._draw import Draw

WIDE = 16


class Layer(nn.Module):  # type: ignore[misc]
    """The base of the sweep's own modules."""


class Op(Layer):
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        super().__init__()
        self.name, self.function = name, function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)

    def __repr__(self) -> str:
        return self.name


class Group(Layer):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        for index, layer in enumerate(layers):
            self.add_module(str(index), layer)


class Chain(Group):
    """Each layer reads all that the one before it gives."""

    def forward(self, *inputs: Tensor) -> Any:
        for layer in self.children():
            result = layer(*inputs)
            inputs = result if isinstance(result, tuple) else (result,)
        return inputs[0] if len(inputs) == 1 else inputs


class Fork(Group):
    """Every layer reads the same input."""

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(layer(x) for layer in self.children())


class Each(Group):
    """Every layer reads its own input."""

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(layer(x) for layer, x in zip(self.children(), inputs, strict=True))


class Residual(Chain):
    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0] + super().forward(*inputs)


class Affine(Layer):
    """A scale and a shift for each channel, which `trailing` axes follow."""

    def __init__(self, channels: int, trailing: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels))
        self.bias = nn.Parameter(torch.empty(channels))
        self.shape = (channels, *[1] * trailing)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight.view(self.shape) + self.bias.view(self.shape)


def add() -> nn.Module:
    return Op("add", torch.add)


def multiply() -> nn.Module:
    return Op("multiply", torch.mul)


def transpose() -> nn.Module:
    return Op("transpose", lambda x: x.transpose(-1, -2))


def activation(draw: Draw) -> nn.Module:
    kinds = nn.ReLU, nn.ReLU, nn.GELU, nn.SiLU, nn.Hardswish, nn.ReLU6, nn.LeakyReLU, nn.Tanh
    return draw.one_of(*kinds, lambda: nn.GELU("tanh"))()


def row_norm(draw: Draw, width: int) -> nn.Module:
    if draw.chance(0.4):
        return nn.RMSNorm(width, eps=1e-6)
    return nn.LayerNorm(width, elementwise_affine=draw.chance(0.85))


def smooth(draw: Draw, channels: int, trailing: int = 0) -> list[nn.Module]:
    """Elementwise work that zeroes nothing, or none."""
    scale = Op("scale", lambda x: x * 0.75)
    return draw.one_of([], [], [Affine(channels, trailing)], [scale], [nn.Tanh()])


def pointwise(draw: Draw, channels: int, trailing: int = 0) -> list[nn.Module]:
    if channels >= WIDE and draw.chance(0.45):
        return [activation(draw)]
    return smooth(draw, channels, trailing)


def prologue(draw: Draw, width: int) -> list[nn.Module]:
    """What comes before a product of rows."""
    if width >= WIDE and draw.chance(0.2):
        return [row_norm(draw, width)]
    return pointwise(draw, width) if draw.chance(0.5) else []


def epilogue(draw: Draw, width: int, depth: int) -> list[nn.Module]:
    """What comes after a product of rows."""
    if min(width, depth) >= WIDE and draw.chance(0.2):
        return [draw.one_of(row_norm(draw, width), row_norm(draw, width), nn.Softmax(-1))]
    return pointwise(draw, width)


def store(draw: Draw) -> list[nn.Module]:
    """How a result leaves the model, which decides the width and the layout of its stores."""
    half = Op("half", lambda x: x.half())
    kinds: list[list[nn.Module]] = [
        [half],
        [Op("float", lambda x: x.float())],
        [Op("transposed", lambda x: x.transpose(-1, -2).contiguous())],
        [Fork(nn.Identity(), Chain(nn.Tanh(), half))],
    ]
    return draw.one_of(*kinds) if draw.chance(0.35) else []
