"""Scale factors count in some of PyTorch's kernels even where they leave a length as it was."""

import pytest
import torch
import torch.nn.functional as F
from support import CPU, GPU, MIXED, assert_matches, check, save
from torch.export import Dim

import pumice


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_with_a_factor_that_the_length_does_not_show(mode):
    def function(line, small, tall, volume):
        pictures = small, tall, tall.contiguous(memory_format=torch.channels_last)
        return [
            F.interpolate(x, scale_factor=[1.0] * (x.dim() - 3) + [factor], mode=mode)
            for x in (line, *pictures, volume)
            for factor in (1.05, 2.06)
        ]

    shapes = (1, 1, 15), (1, 1, 2, 15), (1, 4, 120, 15), (1, 1, 2, 2, 15)
    check(function, *map(torch.randn, shapes), units=(GPU, CPU))


def test_nearest_rounds_the_positions_of_a_float64_tensor_as_pytorch_does():
    def function(x):
        return [
            F.interpolate(y, size=(*y.shape[2:-1], length))
            for y in (x, x[None])
            for length in (66, 74, 82)
        ]

    check(function, torch.randn(1, 1, 36, dtype=torch.float64), units=(CPU,))


@pytest.mark.parametrize(("factor", "gpu"), [(1.03125, GPU), (1.05, MIXED), (0.7, MIXED)])
def test_a_dynamic_size_is_scaled_in_every_mode(factor, gpu):
    modes = [(mode, False) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")]

    def function(x):
        return [
            F.interpolate(x, scale_factor=(1.0, factor), mode=mode, antialias=smooth)
            for mode, smooth in [*modes, ("bilinear", True)]
        ]

    path = save(function, (torch.randn(1, 1, 2, 40),), dynamic_shapes=({3: Dim.AUTO},))
    for options in (gpu, CPU):
        model = pumice.load(path, **options)
        for width in (40, 15, 90):
            x = torch.randn(1, 1, 2, width)
            assert_matches(model(x), function(x))
