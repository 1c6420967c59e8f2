"""Blocks whose work depends on their data. Integers decide, so that every precision agrees."""

import importlib.util

import torch
from torch import Tensor, nn

from pumice.sweep._draw import Call, Draw, Recipe
from pumice.sweep._layers import Chain, Layer, Op, activation, store


class Experts(Layer):
    def __init__(self, count: int, depth: int, width: int) -> None:
        super().__init__()
        self.stack = nn.Parameter(torch.empty(count, width, depth))

    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        x = x * x.shape[1] ** -0.5
        if torch.compiler.is_exporting():
            return torch.bmm(self.stack[ids], x[..., None])[..., 0]
        # In PyTorch, that form copies a matrix for each row.
        result = x.new_zeros(len(x), self.stack.shape[1])
        for index, matrix in enumerate(self.stack):
            result[ids == index] = x[ids == index] @ matrix.T
        return result

    def extra_repr(self) -> str:
        return str(list(self.stack.shape))


def experts(draw: Draw) -> Recipe:
    depth, width = draw.size(16, 1024), draw.size(32, 1024)
    count = min(draw.size(2, 128), (60_000 if draw.is_small else 6_000_000) // (depth * width))

    def call(rows: int) -> Call:
        used = draw.one_of(count, count, draw.between(1, count))
        return torch.randn(rows, depth), torch.randint(count - used, count, (rows,))

    module = Chain(Experts(count, depth, width), activation(draw), *store(draw))
    return Recipe(module, [call(n) for n in draw.sizes(draw.rows(4096), 4096)], is_checked=True)


def _chosen_twice(x: Tensor, marks: Tensor) -> Tensor:
    return torch.cat([x[marks < 50], x[marks < 50][marks[marks < 50] % 2 == 0]])


_SELECTIONS = {
    "rows by a mask": lambda x, marks: x[marks < 50],
    "rows by two masks": _chosen_twice,
    "repeated rows": lambda x, marks: x.repeat_interleave((marks < 50) * (marks % 3 + 1), 0),
    "rows by unique": lambda x, marks: x[torch.unique(marks * 977 % x.shape[0])],
}


def selection(draw: Draw) -> Recipe:
    """Calls select few rows or most, so that some outgrow the memory that was planned."""
    name, depth, rows = draw.one_of(*_SELECTIONS), draw.size(16, 256), draw.size(4, 6000)

    def call(rows: int) -> Call:
        marks = torch.randint(draw.one_of(50, 100, 2000), (rows,))
        marks[-1] = 0
        return torch.randn(rows, depth), marks

    after = draw.one_of([], [nn.LayerNorm(depth)], [Op("flip", lambda x: x.flip(0))])
    layers = [Op(name, _SELECTIONS[name]), *after, nn.Linear(depth, draw.size(32, 256))]
    calls = [call(n) for n in 2 * draw.sizes(rows, 6000, 2)]
    return Recipe(Chain(*layers, *store(draw)), calls, is_checked=True)


def detection(draw: Draw) -> Recipe:
    if not importlib.util.find_spec("torchvision"):
        return selection(draw)
    from torchvision import ops

    def boxes(count: int, side: int) -> Tensor:
        corners = torch.randint(side, (count, 2))
        return torch.cat([corners, corners + torch.randint(1, 60, (count, 2))], 1)

    if draw.chance(0.6):
        threshold, side = draw.one_of(0.25, 0.5, 0.75), draw.one_of(20, 200, 1000)
        nms = Op(f"nms at {threshold}", lambda b, s: ops.nms(b.float(), s.float(), threshold))
        counts = draw.sizes(draw.size(2, 12_000), 12_000, 2)
        return Recipe(nms, [(boxes(n, side), torch.randperm(n)) for n in counts], is_checked=True)

    pool, bins = draw.one_of(ops.roi_align, ops.roi_pool), draw.one_of(2, 4, 8)
    options = {"sampling_ratio": draw.one_of(2, -1)} if pool is ops.roi_align else {}
    name = f"{pool.__name__} to {bins} {options or ''}".strip()
    module = Op(name, lambda x, b: pool(x.float(), [b.float()], bins, 0.25, **options))
    x = torch.randn(1, draw.size(8, 128), draw.size(8, 64), draw.size(8, 64))
    calls: list[Call] = [(x, boxes(n, 4 * x.shape[2])) for n in draw.sizes(draw.size(8, 400), 400)]
    return Recipe(module, calls, is_checked=True)
