"""A depthwise convolution or a pool that runs in the workgroups of the product before it."""

import pytest
import torch
from support import (
    FRAGMENTS,
    GPU,
    STAGED,
    assert_matches,
    command,
    kernels_of,
    randomize,
    save,
    tolerance_for,
)
from torch import nn

import pumice


class After(nn.Module):
    """A pointwise convolution, then `step`, between layers that leave their layout to Pumice."""

    def __init__(self, channels, step, is_read_again=False):
        super().__init__()
        self.first = nn.Conv2d(8, channels, 1)
        self.step, self.is_read_again = step, is_read_again
        self.last = nn.Conv2d(channels, 8, 1)

    def forward(self, x):
        x = self.first(x).relu()
        y = self.last(self.step(x).tanh())
        return y + self.last(x) if self.is_read_again else y


def depthwise(channels, size=3, **settings):
    return nn.Conv2d(channels, channels, size, groups=channels, **settings)


def sequels(path, **options):
    return sum(kernel["variant"].endswith("then rows") for kernel in kernels_of(path, **options))


JOINED = {
    "padded": (48, depthwise(48, padding=1), (1, 8, 14, 14)),
    "strided, with a ragged tile": (40, depthwise(40, stride=2, padding=1), (1, 8, 9, 13)),
    "wide and dilated": (24, depthwise(24, 5, padding=4, dilation=2), (1, 8, 7, 6)),
    "several pictures": (16, depthwise(16, (1, 3)), (3, 8, 4, 5)),
    "mean": (72, nn.AdaptiveAvgPool2d(1), (2, 8, 7, 7)),
    "maximum": (32, nn.MaxPool2d(3, 2, 1), (1, 8, 8, 8)),
}


@pytest.mark.parametrize("options", [FRAGMENTS, STAGED], ids=["fragments", "staged"])
@pytest.mark.parametrize(("channels", "step", "shape"), JOINED.values(), ids=JOINED)
def test_it_needs_no_kernel_of_its_own(channels, step, shape, options):
    module, x = randomize(After(channels, step)), torch.randn(shape)
    path = save(module, (x,))
    assert sequels(path, **options) == 1
    assert_matches(pumice.load(path, **options)(x), module(x), tolerance_for(options))


APART = {
    "too many rows": (After(16, depthwise(16)), 17),
    "channels are mixed": (After(16, nn.Sequential(nn.ChannelShuffle(2), depthwise(16))), 6),
    "more channels come out": (
        After(16, nn.Sequential(nn.Conv2d(16, 32, 3, groups=16), nn.Conv2d(32, 16, 1))),
        6,
    ),
    "the product is read again": (After(16, depthwise(16, padding=1), is_read_again=True), 6),
}


@pytest.mark.parametrize(("module", "side"), APART.values(), ids=APART)
def test_it_keeps_its_kernel(module, side):
    module, x = randomize(module), torch.randn(1, 8, side, side)
    path = save(module, (x,))
    assert sequels(path, **STAGED) == 0
    assert_matches(pumice.load(path, **STAGED)(x), module(x), tolerance_for(STAGED))


def test_an_overflow_in_between_is_made_good():
    module, x = randomize(After(16, depthwise(16))), torch.randn(1, 8, 6, 6)
    module.first.bias.data[3] = 1e5
    module.step.weight.data[3] = 1e-3 * torch.tensor([1.0, 0, -1]).expand(3, 3)
    module.first.weight.data[3] *= 1000
    model = pumice.load(path := save(module, (x,)), **STAGED)
    assert sequels(path, **STAGED) == 1
    with pytest.warns(UserWarning, match="beyond the range of float16"):
        assert_matches(model(x), module(x), tolerance_for(STAGED))


def test_the_tools_look_inside():
    path = save(randomize(After(16, depthwise(16))), (torch.randn(1, 8, 6, 6),))
    assert sequels(path, **GPU) == 0
    for verb in (["check"], ["profile", "--seconds", "0.1"]):
        command(*verb, path, **STAGED)
