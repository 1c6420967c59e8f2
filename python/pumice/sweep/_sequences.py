"""Blocks that take one step after another."""

import torch
from torch import Tensor, nn

from pumice.sweep._draw import Draw, Recipe
from pumice.sweep._layers import Chain, Layer


class Recurrent(Layer):
    def __init__(self, layer: nn.RNNBase) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        outputs, state = self.layer(x)
        return (outputs, *state) if isinstance(state, tuple) else (outputs, state)


class Filling(Layer):
    """Writes each slice of its result from the one before."""

    def __init__(self, axis: int) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        result = torch.zeros_like(x)
        for step in range(1, x.shape[self.axis]):
            before = result.select(self.axis, step - 1)
            result.select(self.axis, step).copy_(before.tanh() / 2 + x.select(self.axis, step))
        return result

    def extra_repr(self) -> str:
        return f"along {self.axis}"


def recurrent(draw: Draw) -> Recipe:
    kind, features = draw.one_of(nn.LSTM, nn.LSTM, nn.GRU, nn.RNN), draw.size(4, 512)
    units = draw.one_of(draw.size(32, 128), draw.size(129, 768))
    options = {"bidirectional": draw.chance(0.4), "bias": draw.chance(0.85)}
    layer = kind(features, units, draw.between(1, 2), **options)
    # PyTorch takes a few milliseconds to export each step of each layer.
    most_steps = 1200 // layer.num_layers // (1 + layer.bidirectional) if units <= 128 else 24
    steps, batch = draw.size(2, most_steps), draw.one_of(1, 1, 3, draw.size(5, 64))
    return Recipe(Recurrent(layer), [(torch.randn(steps, batch, features),)])


def filling(draw: Draw) -> Recipe:
    axis, shape = draw.between(0, 2), [draw.size(4, 300) for _ in range(3)]
    shape[axis] = draw.between(8, 24)
    sizes = draw.sizes(shape[axis - 1], 300)
    shapes = [[n if i == (axis - 1) % 3 else size for i, size in enumerate(shape)] for n in sizes]
    return Recipe(Chain(Filling(axis)), [(torch.randn(each),) for each in shapes])
