"""Blocks that move or blend a picture's pixels."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pumice.sweep._convolutions import on_pictures
from pumice.sweep._draw import Draw, Recipe
from pumice.sweep._layers import Chain, Op, store


def _warp(x: Tensor) -> Tensor:
    """Its positions are exact in any dtype."""
    steps = torch.arange(-32, 32, device=x.device, dtype=x.dtype) / 32
    grid = torch.stack(torch.meshgrid(steps, steps, indexing="ij"), -1)
    return F.grid_sample(x, grid.expand(x.shape[0], -1, -1, -1), align_corners=False)


_RESAMPLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "nearest by 2": lambda x: F.interpolate(x, scale_factor=2),
    "bilinear by 2": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "bilinear to corners": lambda x: F.interpolate(
        x, (75, 96), mode="bilinear", align_corners=True
    ),
    "bicubic": lambda x: F.interpolate(x, (64, 50), mode="bicubic"),
    "reflect": lambda x: F.pad(x, (3, 3, 2, 1), "reflect"),
    "replicate": lambda x: F.pad(x, (1, 2, 3, 4), "replicate"),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "warp": _warp,
}


def resampling(draw: Draw) -> Recipe:
    """Of an input, or of a convolution's result, whose channels are last."""
    name, channels = draw.one_of(*_RESAMPLINGS), 4 * draw.size(1, 64)
    before = [nn.Conv2d(channels, channels, 1)] if draw.chance(0.6) else []
    after = [nn.Conv2d(channels, 32, 1)] if name != "pixel_shuffle" and draw.chance(0.5) else []
    module = Chain(*before, Op(name, _RESAMPLINGS[name]), *after, *store(draw))
    return on_pictures(draw, module, channels, 2, 5)
