"""Seeded random programs of views, in-place writes, broadcasts, reductions and products."""

import random

import torch
from torch import nn


def _axis(x, choose):
    return choose(x.dim() or 1)


def _slice(x, choose):
    axis = _axis(x, choose)
    return x[(slice(None),) * axis + (slice(choose(2), None, 1 + choose(2)),)] if x.dim() else x


def _permute(x, choose):
    axes = list(range(x.dim()))
    return x.permute([axes.pop(choose(len(axes))) for _ in range(x.dim())])


def _split_axis(x, choose):
    even = [axis for axis, size in enumerate(x.shape) if size and size % 2 == 0]
    return x.unflatten(even[choose(len(even))], (2, -1)) if even and x.dim() < 6 else x


def _like(y, x):
    """`y`, or failing that a statistic of it, in a shape that broadcasts to `x`."""
    fits = y.dim() <= x.dim() and all(
        b in (1, a) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False)
    )
    return y.clone() if fits else y.tanh().sum() / (1 + y.numel())


UNARY = [
    _slice,
    _permute,
    _split_axis,
    lambda x, c: x.select(axis, -1) if x.dim() and x.shape[axis := _axis(x, c)] else x,
    lambda x, c: x.unsqueeze(c(x.dim() + 1)) if x.dim() < 6 else x,
    lambda x, c: x.flatten(_axis(x, c)),
    lambda x, c: x.contiguous(),
    lambda x, c: x.clone(),
    lambda x, c: x.expand(2, *x.shape) * 0.5 if x.dim() < 5 else x,
    lambda x, c: x.sum(_axis(x, c), keepdim=bool(c(2))),
    lambda x, c: x - x.amax(_axis(x, c), keepdim=True) if x.numel() else x,
    lambda x, c: x.softmax(_axis(x, c)),
    lambda x, c: nn.functional.pad(x, (c(3), 1), value=c(2)) if x.dim() else x,
    lambda x, c: torch.cat([x, x.tanh()], _axis(x, c)) if x.dim() else x,
    lambda x, c: (x @ x.transpose(-1, -2)).tanh() if x.dim() > 1 and x.shape[-2] < 64 else x,
    lambda x, c: x.mul_(0.5),
    lambda x, c: x.relu_(),
]
BINARY = [
    lambda x, y: x + _like(y, x),
    lambda x, y: x * _like(y, x).tanh(),
    lambda x, y: x.add_(_like(y, x)),
    lambda x, y: x.copy_(_like(y, x).expand_as(x)),  # run_decompositions() loses an implicit one
]


class TensorProgram(nn.Module):
    """Each step reads earlier values, among them the input and a buffer, and may write to them."""

    def __init__(self, seed, steps=14):
        super().__init__()
        self.seed, self.steps = seed, steps
        self.register_buffer("memory", torch.randn(4, 6))

    def forward(self, x):
        generator = random.Random(self.seed)
        values = [self.memory, x]
        for _ in range(self.steps):
            a = generator.choice(values[-4:])
            if generator.random() < 0.3:
                values.append(generator.choice(BINARY)(a, generator.choice(values)))
            else:
                values.append(generator.choice(UNARY)(a, generator.randrange))
        return values[-1], generator.choice(values), generator.choice(values) + 1


class Accumulator(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("total", torch.randn(width))

    def forward(self, x):
        before = self.total.clone()
        self.total.add_(x.mean(0).tanh())
        return x + before * self.total


class LayerProgram(nn.Module):
    """Named layers that branch and join, with state, on a dynamic number of rows."""

    WIDTH = 8

    def __init__(self, seed, count=8):
        super().__init__()
        generator = random.Random(seed)
        kinds = [
            lambda n: nn.Linear(n, n),
            nn.BatchNorm1d,
            nn.LayerNorm,
            Accumulator,
            lambda n: nn.Tanh(),
        ]
        self.layers = nn.ModuleList(generator.choice(kinds)(self.WIDTH) for _ in range(count))
        self.sources = [
            generator.choices(range(i + 1), k=generator.choice([1, 1, 2])) for i in range(count)
        ]

    def forward(self, x):
        values = [x]
        for layer, (first, *others) in zip(self.layers, self.sources, strict=True):
            values.append(layer(sum((values[i] for i in others), values[first])))
        return values[-1], torch.cat(values[-4:-1], 1)[:, 3:]
