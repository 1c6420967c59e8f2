"""Blocks of matrix products."""

import torch
from torch import nn

from pumice.sweep._draw import Call, Draw, Recipe
from pumice.sweep._layers import (
    Chain,
    Each,
    Fork,
    Op,
    Residual,
    activation,
    add,
    epilogue,
    multiply,
    pointwise,
    prologue,
    row_norm,
    smooth,
    store,
    transpose,
)


def _linear(draw: Draw, depth: int, width: int) -> nn.Module:
    return nn.Linear(depth, width, bias=draw.chance(0.7))


def _on_rows(draw: Draw, module: nn.Module, rows: int, *widths: int) -> Recipe:
    batch = draw.one_of((), (), (1,), (draw.between(2, 4),))
    sizes = draw.sizes(rows, 4096)
    return Recipe(module, [tuple(torch.randn(*batch, n, w) for w in widths) for n in sizes])


def _layer(draw: Draw, rows: int, depth: int, width: int) -> Recipe:
    main = [*prologue(draw, depth), _linear(draw, depth, width)]
    after = [*epilogue(draw, width, depth), *store(draw)]
    if draw.chance(0.3):
        module = Chain(Each(Chain(*main), nn.Identity()), add(), *after)
        return _on_rows(draw, module, rows, depth, width)
    return _on_rows(draw, Chain(*main, *after), rows, depth)


def linear(draw: Draw) -> Recipe:
    depth, width = (draw.size(*draw.one_of((1, 64), *[(64, 4096)] * 4)) for _ in range(2))
    return _layer(draw, draw.rows(8192), depth, width)


def deep_product(draw: Draw) -> Recipe:
    depth = draw.size(2048, 16384) * (16 if draw.is_small else 1)
    if draw.chance(0.4):
        return _layer(draw, draw.size(1, 40), depth * draw.between(2, 8), draw.size(16, 256))
    return _layer(draw, draw.size(1, 256), depth, draw.size(8, 1024))


def few_rows(draw: Draw) -> Recipe:
    return _layer(draw, draw.between(1, 5), draw.size(128, 8192), draw.size(128, 32768))


def like_layers(draw: Draw) -> Recipe:
    """Products of one shape that store differently, so that they cannot share all their choices."""
    width, rows = draw.width(256, 1536), draw.size(*draw.one_of((1, 1024), *[(2048, 16384)] * 5))
    layers: list[nn.Module] = []
    for _ in range(draw.one_of(1, 1, 2)):
        layer = [_linear(draw, width, width), activation(draw)]
        layers += [Residual(*layer)] if draw.chance(0.2) else layer
    layers += [_linear(draw, width, width), *pointwise(draw, width), *store(draw)]
    return _on_rows(draw, Chain(*layers), rows, width)


def like_branches(draw: Draw) -> Recipe:
    """As `like_layers`, side by side and in either order."""
    depth, width = draw.width(64, 1536), draw.width(256, 2048)
    rows = draw.size(*draw.one_of((1, 1024), *[(1024, 8192)] * 2))
    stores = [[Op("half", lambda x: x.half())], [Op("float", lambda x: x.float())], store(draw)]
    stores = draw.one_of(stores[:2], stores[1::-1], stores, stores[::-1])
    branches = [Chain(_linear(draw, depth, width), *pointwise(draw, width), *s) for s in stores]
    return _on_rows(draw, Each(*branches), rows, *[depth] * len(branches))


def feed_forward(draw: Draw) -> Recipe:
    width, hidden = draw.size(64, 2048), draw.size(128, 6144)
    up = Chain(_linear(draw, width, hidden), activation(draw))
    if draw.chance(0.65):
        up = Chain(Fork(up, _linear(draw, width, hidden)), multiply())
    layers, norm = [up, _linear(draw, hidden, width)], row_norm(draw, width)
    module = draw.one_of(Chain(*layers), Residual(norm, *layers), Chain(Residual(*layers), norm))
    return _on_rows(draw, module, draw.rows(4096), width)


def normed_stream(draw: Draw) -> Recipe:
    """A norm between two products with few rows, which the second can take over."""
    depth, width, hidden = draw.size(32, 3072), draw.width(64, 1536), draw.size(64, 4096)
    before = Chain(Each(_linear(draw, depth, width), nn.Identity()), add())
    after = Chain(_linear(draw, width, hidden), *pointwise(draw, hidden), *store(draw))
    # After the norm the stream goes on, or only the product reads it.
    readers = draw.one_of(after, Fork(after, Op("scale", lambda x: x * 0.75)))
    module = Chain(before, row_norm(draw, width), readers)
    return _on_rows(draw, module, draw.size(5, 512), depth, width)


def projections(draw: Draw) -> Recipe:
    """Queries, keys and values, which become one product."""
    width, head = draw.size(64, 2048), draw.size(16, 128)
    shared = draw.between(1, 8)
    split = Op(f"heads of {head}", lambda x: x.unflatten(-1, (-1, head)).transpose(-2, -3))
    after = [split] if draw.chance(0.7) else []
    counts = shared * draw.one_of(1, 1, 2, 3), shared, shared
    layers = [Chain(_linear(draw, width, count * head), *after) for count in counts]
    return _on_rows(draw, Chain(*prologue(draw, width), Fork(*layers)), draw.rows(4096), width)


def embedding(draw: Draw) -> Recipe:
    words, depth, width = draw.size(100, 32768), draw.size(32, 1024), draw.size(32, 2048)
    layers = [nn.Embedding(words, depth), *prologue(draw, depth), _linear(draw, depth, width)]
    module = Chain(*layers, *epilogue(draw, width, depth), *store(draw))
    return Recipe(
        module, [(torch.randint(words, (n,)),) for n in draw.sizes(draw.rows(4096), 4096)]
    )


def batched_product(draw: Draw) -> Recipe:
    """Two inputs, of which either may be transposed, and the second shared by the batch."""
    batch = draw.one_of((), (draw.size(2, 64),), (draw.between(1, 4), draw.between(2, 12)))
    other_batch = draw.one_of(batch, batch, batch[1:], (*batch[:-1], 1))
    depth, width = draw.size(4, 2048), draw.size(4, 2048)
    flips = draw.chance(0.3), draw.chance(0.5)
    first = Chain(*[transpose()] * flips[0], *smooth(draw, depth))
    operands = Each(first, transpose() if flips[1] else nn.Identity())
    product = Op("matmul", lambda a, b: a @ b * depth**-0.5)
    is_square = draw.chance(0.25)  # so that the columns may be dynamic too
    after = [] if is_square else epilogue(draw, width, depth)

    def call(rows: int) -> Call:
        left, right = (rows, depth), (depth, rows if is_square else width)
        return (
            torch.randn(*batch, *left[:: -1 if flips[0] else 1]),
            torch.randn(*other_batch, *right[:: -1 if flips[1] else 1]),
        )

    module = Chain(operands, product, *after, *store(draw))
    return Recipe(module, [call(rows) for rows in draw.sizes(draw.rows(2048), 2048)])
