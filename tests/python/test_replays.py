"""The same input gives the same bits.

Only a real GPU shows races, so only it gets big models. Elsewhere, it is the validation layers that
report a missing barrier.
"""

import pytest
import torch
import torchvision
from support import BASE_TIER, DEVICE, FP16, GPU, assert_matches, randomize, save, tolerance_for
from torch import nn

import pumice

IS_REAL = DEVICE["type"] != "software"


def encoder(width, layers):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)


class Branches(nn.Module):
    """Kernels that wait for others, kernels that need not, and memory that is used again."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x.softmax(0)) + x.cumsum(1)
        return x


MODELS = {"branches": lambda: (Branches(), (9, 16))}
if IS_REAL:
    MODELS |= {
        "resnet": lambda: (torchvision.models.resnet18(), (1, 3, 224, 224)),
        "mobilenet": lambda: (torchvision.models.mobilenet_v2(), (2, 3, 160, 160)),
        "transformer": lambda: (encoder(512, 4), (1, 197, 512)),
    }


@pytest.mark.parametrize("name", MODELS)
def test_a_thousand_replays_give_identical_bits(name):
    module, shape = MODELS[name]()
    x, other = torch.randn(2, *shape)
    path = save(randomize(module), (x,))
    for options in (GPU, FP16, BASE_TIER) if IS_REAL else (GPU,):
        model = pumice.load(path, **options)
        assert len(model.plan().to_dict()["kernels"]) >= 4
        first = model(x)
        assert_matches(first, module(x), tolerance_for(options))
        for replay in range(1000):
            if replay % 100 == 0:
                model(other)  # so that a read of stale memory shows
            assert model(x).numpy().tobytes() == first.numpy().tobytes(), (replay, options)
