"""Blocks of norms, pools, reductions and scans."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pumice.sweep._convolutions import on_pictures
from pumice.sweep._draw import Call, Draw, Recipe
from pumice.sweep._layers import (
    WIDE,
    Chain,
    Fork,
    Op,
    add,
    pointwise,
    row_norm,
    smooth,
    store,
    transpose,
)

_REDUCTIONS: dict[str, Callable[[Tensor, tuple[int, ...]], Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "amax": torch.amax,
    "amin": torch.amin,
    "var": torch.var,
    "std": torch.std,
    "logsumexp": torch.logsumexp,
    "norm": lambda x, axes: torch.linalg.vector_norm(x, dim=axes),
}
_ALONG_AN_AXIS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "softmax": torch.softmax,
    "sharp softmax": lambda x, axis: torch.softmax(x * 4, axis),
    "log_softmax": torch.log_softmax,
    "normalize": lambda x, axis: F.normalize(x, dim=axis),
    "centre": lambda x, axis: x - x.mean(axis, keepdim=True),
    "cumsum": torch.cumsum,
    "reversed cumsum": lambda x, axis: x.flip(axis).cumsum(axis).flip(axis),
    "sort": lambda x, axis: x.sort(axis).values,
}
# Their results stay within half precision's range at any length.
_ALONG_A_LONG_AXIS: dict[str, Callable[[Tensor, int], Tensor]] = {
    **{name: _ALONG_AN_AXIS[name] for name in ("log_softmax", "centre", "cumsum", "sort")},
    "standardize": lambda x, axis: x / x.std(axis, keepdim=True),
    "cummax": lambda x, axis: x.cummax(axis).values,
    "descending order": lambda x, axis: x.argsort(dim=axis, descending=True, stable=True),
    "top 32": lambda x, axis: x.topk(32, axis).values,
    "least half": lambda x, axis: x.topk(x.shape[axis] // 2, axis, largest=False).values,
    "ranks": lambda x, axis: torch.searchsorted(x.flatten().sort().values, x.flatten()),
}


def norm(draw: Draw) -> Recipe:
    width = draw.size(*draw.one_of((WIDE, 256), (256, 16384), (256, 4096)))
    layers = [*smooth(draw, width), row_norm(draw, width), *pointwise(draw, width)]
    # A mean that is far from 0 shows a variance that is computed badly.
    mean, sizes = draw.one_of(0, 0, 1), draw.sizes(draw.rows(8192), 4096)
    if draw.chance(0.4):
        module = Chain(add(), Fork(nn.Identity(), Chain(*layers, *store(draw))))
        return Recipe(
            module, [(torch.randn(n, width) + mean, torch.randn(n, width)) for n in sizes]
        )
    if draw.chance(0.25):
        module = Chain(transpose(), *layers, *store(draw))
        return Recipe(module, [(torch.randn(width, n) + mean,) for n in sizes])
    return Recipe(Chain(*layers, *store(draw)), [(torch.randn(n, width) + mean,) for n in sizes])


def picture_norm(draw: Draw) -> Recipe:
    groups = draw.one_of(1, 3, 8, 32)
    channels = groups * draw.size(1, 512 // groups)
    layer = draw.one_of(
        nn.GroupNorm(groups, channels),
        nn.GroupNorm(groups, channels),
        nn.InstanceNorm2d(channels, affine=True),
        nn.BatchNorm2d(channels),
    )
    module = Chain(*smooth(draw, channels, 2), layer, *pointwise(draw, channels, 2), *store(draw))
    return on_pictures(draw, module, channels, 2, 5)


def pool(draw: Draw) -> Recipe:
    channels, kernel, stride = draw.size(3, 2048), draw.one_of(2, 3, 3, 5), draw.between(1, 3)
    window = kernel, stride, draw.between(0, kernel // 2)
    layer = draw.one_of(
        nn.MaxPool2d(*window),
        nn.AvgPool2d(*window, count_include_pad=draw.chance(0.5)),
        nn.AdaptiveAvgPool2d(1),
    )
    module = Chain(*pointwise(draw, channels, 2), layer, *store(draw))
    # PyTorch 2.11 exports a pool only for sizes that leave the example's remainder.
    return on_pictures(draw, module, channels, 2, kernel + stride, step=stride)


def _on_any_axis(draw: Draw, build: Callable[[int, int], list[nn.Module]]) -> Recipe:
    """`build` is given a rank, and an axis with at least 16 elements."""
    rank = draw.between(2, 4)
    shape = [draw.size(1, {2: 8192, 3: 512, 4: 64}[rank]) for _ in range(rank)]
    axis = draw.one_of(rank - 1, draw.between(0, rank - 1))
    shape[axis] = draw.size(WIDE, draw.one_of(256, 4096, 65536))
    varying = draw.between(0, rank - 1)
    before = smooth(draw, shape[-1]) if varying < rank - 1 else []
    sizes = draw.sizes(shape[varying], 4096, WIDE if varying == axis else 1)
    calls = [(torch.randn(*shape[:varying], n, *shape[varying + 1 :]),) for n in sizes]
    return Recipe(Chain(*before, *build(rank, axis)), list(calls))


def reduction(draw: Draw) -> Recipe:
    def reduce(axes: tuple[int, ...]) -> nn.Module:
        name = draw.one_of(*_REDUCTIONS)
        return Op(f"{name} over {list(axes)}", lambda x: _REDUCTIONS[name](x, axes))

    def build(rank: int, axis: int) -> list[nn.Module]:
        axes = tuple(sorted({axis, draw.between(0, rank - 1)})) if draw.chance(0.4) else (axis,)
        return [Fork(reduce(axes), reduce(axes)) if draw.chance(0.3) else reduce(axes)]

    return _on_any_axis(draw, build)


def softmax_or_scan(draw: Draw) -> Recipe:
    def build(_: int, axis: int) -> list[nn.Module]:
        name = draw.one_of(*_ALONG_AN_AXIS)
        return [Op(f"{name} along {axis}", lambda x: _ALONG_AN_AXIS[name](x, axis)), *store(draw)]

    return _on_any_axis(draw, build)


def binning(draw: Draw) -> Recipe:
    """Many updates meet in a few elements, and most of them in the first."""
    reduction, width = draw.one_of("sum", "mean", "amax"), draw.one_of(1, draw.size(2, 128))
    bins = draw.size(2, 20_000)

    def combine(x: Tensor, index: Tensor) -> Tensor:
        wide = x.float().abs() / 64  # so that a sum in halves neither stalls nor overflows
        places = index[:, None].expand_as(x)
        return wide.new_zeros(bins, width).scatter_reduce(0, places, wide, reduction).to(x.dtype)

    def call(count: int) -> Call:
        return torch.randn(count, width), (torch.rand(count) ** 4 * (bins - 1)).long()

    counts = draw.sizes(draw.size(1024, 2_000_000 // width), 100_000, 64)
    return Recipe(Op(f"{reduction} into {bins} bins", combine), [call(n) for n in counts])


def long_rows(draw: Draw) -> Recipe:
    name, rows, axis = draw.one_of(*_ALONG_A_LONG_AXIS), draw.size(1, 40), draw.one_of(1, 1, 0)
    module = Chain(Op(f"{name} along {axis}", lambda x: _ALONG_A_LONG_AXIS[name](x, axis)))
    lengths = draw.sizes(max(draw.size(1024, 4_000_000 // rows), 64), 100_000, 64)
    return Recipe(module, [(torch.randn((rows, n) if axis else (n, rows)),) for n in lengths])
