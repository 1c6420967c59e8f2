"""Blocks of convolutions."""

from typing import Any

import torch
from torch import nn

from pumice.sweep._draw import Draw, Recipe
from pumice.sweep._layers import Chain, Fork, Op, Residual, activation, add, pointwise, store

_CONVOLUTIONS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
_TRANSPOSED = {1: nn.ConvTranspose1d, 2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}
_BATCH_NORMS = {1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}
_LONGEST = {1: 8192, 2: 256, 3: 40}


def on_pictures(
    draw: Draw, module: nn.Module, channels: int, rank: int, least: int, step: int = 1
) -> Recipe:
    """Either the batch or the last side, in steps, may be dynamic. No side is below `least`."""
    most = max(_LONGEST[rank] // (4 if draw.is_small else 1), least + 8)
    sides = [max(draw.size(least, most), least) for _ in range(rank)]
    if rank == 2 and draw.chance(0.5):
        sides = [max(draw.one_of(7, 14, 28, 56, 112, 224), least)] * 2
    batch = draw.one_of(1, 1, 2, draw.between(3, 12))
    if draw.chance(0.5):
        shapes = [(n, channels, *sides) for n in draw.sizes(batch, 12)]
    else:
        lasts = draw.sizes(sides[-1], most, least)
        shapes = [(batch, channels, *sides[:-1], n + (lasts[0] - n) % step) for n in lasts]
    return Recipe(module, [(torch.randn(shape),) for shape in shapes])


def _finish(draw: Draw, channels: int, rank: int) -> list[nn.Module]:
    norm = [_BATCH_NORMS[rank](channels)] if draw.chance(0.5) else []
    return [*norm, *pointwise(draw, channels, rank)]


def _window(draw: Draw, rank: int) -> tuple[dict[str, Any], int]:
    """A window's settings, and the least side that leaves more than one position."""

    def each_axis(*choices: int) -> tuple[int, ...]:
        if draw.chance(0.75):
            return (draw.one_of(*choices),) * rank
        return tuple(draw.one_of(*choices) for _ in range(rank))

    kernel = each_axis(*(1, 3, 3, 2, 3, 3, 4, 5, 7, 10, 31)[: {1: 11, 2: 9, 3: 4}[rank]])
    stride, dilation = each_axis(1, 1, 1, 2, 2, 3), each_axis(1, 1, 1, 1, 2, 3)
    reach = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    padding = tuple(r // 2 for r in reach) if draw.chance(0.7) else (0,) * rank
    settings = {"kernel_size": kernel, "stride": stride, "dilation": dilation, "padding": padding}
    return settings | {"bias": draw.chance(0.6)}, max(reach) + max(stride)


def _around(draw: Draw, layer: nn.Module, rank: int, least: int) -> Recipe:
    before = pointwise(draw, layer.in_channels, rank) if draw.chance(0.3) else []
    module = Chain(*before, layer, *_finish(draw, layer.out_channels, rank), *store(draw))
    return on_pictures(draw, module, layer.in_channels, rank, least)


def _channels(draw: Draw, groups: int) -> int:
    return groups * draw.size(*draw.one_of((1, 16), *[(16, 1024 // groups)] * 3))


def convolution(draw: Draw) -> Recipe:
    rank, groups = draw.one_of(1, 2, 2, 2, 3), draw.one_of(1, 1, 1, 1, 2, 3, 8, 32)
    settings, least = _window(draw, rank)
    if draw.chance(0.1):
        settings["padding_mode"] = draw.one_of("reflect", "replicate")
    channels = _channels(draw, groups), _channels(draw, groups)
    return _around(draw, _CONVOLUTIONS[rank](*channels, groups=groups, **settings), rank, least)


def depthwise(draw: Draw) -> Recipe:
    rank, channels = draw.one_of(1, 2, 2, 2, 3), draw.size(8, 1536)
    settings, least = _window(draw, rank)
    results = channels * draw.one_of(1, 1, 1, 2)
    layer = _CONVOLUTIONS[rank](channels, results, groups=channels, **settings)
    return _around(draw, layer, rank, least)


def widened_window(draw: Draw) -> Recipe:
    """A pointwise convolution of a small picture, then a window on each of its channels."""
    channels, width = 8 * draw.size(1, 20), 8 * draw.size(2, 160)
    settings, least = _window(draw, 2)
    window = draw.one_of(
        *[nn.Conv2d(width, width, groups=width, **settings)] * 3,
        nn.AdaptiveAvgPool2d(1),
        draw.one_of(nn.MaxPool2d, nn.AvgPool2d)(3, draw.one_of(1, 2), 1),
    )
    first = [nn.Conv2d(channels, width, 1), *_finish(draw, width, 2)]
    module = Chain(*first, window, activation(draw), nn.Conv2d(width, draw.size(32, 160), 1))
    sides = [max(draw.one_of(4, 7, 7, 10, 14, 14, 16), least) for _ in range(2)]
    batches = draw.sizes(draw.one_of(1, 1, 1, 2, 3), 12)
    return Recipe(module, [(torch.randn(n, channels, *sides),) for n in batches])


def transposed(draw: Draw) -> Recipe:
    rank, groups = draw.one_of(1, 2, 2, 2, 3), draw.one_of(1, 1, 1, 2, 4)
    settings, least = _window(draw, rank)
    settings["output_padding"] = tuple(draw.between(0, s - 1) for s in settings["stride"])
    channels = _channels(draw, groups), _channels(draw, groups)
    return _around(draw, _TRANSPOSED[rank](*channels, groups=groups, **settings), rank, least)


def stem(draw: Draw) -> Recipe:
    """The first layer of a vision model: few channels, and a whole picture."""
    colours, width = draw.one_of(3, 3, 3, 1, 4), draw.size(16, 128)
    if draw.chance(0.35):
        patch, width = draw.one_of(4, 14, 16), draw.size(96, 1024)
        tokens = Op("tokens", lambda x: x.flatten(2).transpose(1, 2))
        layers = [nn.Conv2d(colours, width, patch, patch), tokens, nn.LayerNorm(width)]
    else:
        kernel = draw.one_of(3, 7)
        layers = [nn.Conv2d(colours, width, kernel, 2, kernel // 2), *_finish(draw, width, 2)]
        layers += [nn.MaxPool2d(3, 2, 1)] if draw.chance(0.5) else []
    sides = (32, 33, 45) if draw.is_small else (224, 224, 224, 227, 256, 299, 384)
    side, batch = draw.one_of(*sides), draw.one_of(1, 1, 2, 4)
    calls = [(torch.randn(n, colours, side, side),) for n in draw.sizes(batch, 6)]
    return Recipe(Chain(*layers), list(calls))


def _normed(channels: int, results: int, kernel: int, stride: int = 1, groups: int = 1) -> Chain:
    layer = nn.Conv2d(channels, results, kernel, stride, kernel // 2, groups=groups, bias=False)
    return Chain(layer, nn.BatchNorm2d(results))


def bottleneck(draw: Draw) -> Recipe:
    """ResNet's, or MobileNet's inverted one."""
    inner, stride = draw.size(16, 512), draw.one_of(1, 1, 2)
    outer, groups = inner * draw.one_of(2, 4), 1
    if draw.chance(0.4):
        inner, outer, groups = outer, inner, outer
    layers = [
        *(_normed(outer, inner, 1), activation(draw)),
        *(_normed(inner, inner, draw.one_of(3, 3, 5), stride, groups), activation(draw)),
        _normed(inner, outer, 1),
    ]
    skip = _normed(outer, outer, 1, stride) if stride > 1 else nn.Identity()
    module = Chain(Fork(Chain(*layers), skip), add(), *pointwise(draw, outer, 2))
    return on_pictures(draw, module, outer, 2, 7)


def like_convolutions(draw: Draw) -> Recipe:
    """Convolutions of one shape that store differently."""
    channels, kernel = draw.width(32, 512), draw.one_of(1, 3, 3)
    layers: list[nn.Module] = []
    for _ in range(draw.one_of(1, 2, 2)):
        layers += [_normed(channels, channels, kernel), activation(draw)]
    layers.append(_normed(channels, channels, kernel))
    module = Chain(draw.one_of(Chain, Residual)(*layers), *store(draw))
    return on_pictures(draw, module, channels, 2, 7)
