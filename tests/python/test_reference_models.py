"""The five reference models, shrunken, on every tier."""

import pytest
import torch
import torchvision
import transformers
from support import (
    BASE_TIER,
    BASE_TIER_FP16,
    CPU,
    FP16,
    GPU,
    assert_matches,
    check,
    randomize,
    save,
    tolerance_for,
)
from torch.export import Dim
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

import pumice

EVERY_TIER = (GPU, FP16, BASE_TIER, BASE_TIER_FP16, CPU)


def resnet18():
    return ResNet(BasicBlock, [1, 1, 1, 1], num_classes=10)


def resnet50():
    return ResNet(Bottleneck, [2, 1, 1, 1], num_classes=10, width_per_group=8)


def mobilenet_v2():
    blocks = [[1, 16, 1, 1], [6, 24, 2, 2], [6, 32, 2, 2]]
    return torchvision.models.MobileNetV2(10, 0.5, inverted_residual_setting=blocks)


def vit():
    return torchvision.models.VisionTransformer(48, 16, 2, 2, 48, 96, num_classes=10)


def bert():
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=500, num_hidden_layers=2, **sizes)
    return transformers.BertModel(config)


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, length // 2 + 1 :] = 0
    return torch.randint(0, 500, (batch, length)), mask


@pytest.mark.parametrize("make", [resnet18, resnet50, mobilenet_v2, vit])
def test_image_models(make):
    check(randomize(make()), torch.randn(1, 3, 48, 48), units=EVERY_TIER)


def test_bert():
    check(randomize(bert()), *tokens(2, 19), units=EVERY_TIER)


@pytest.mark.parametrize("make", [mobilenet_v2, vit])
def test_dynamic_batch(make):
    module = randomize(make())
    path = save(module, (torch.randn(2, 3, 48, 48),), dynamic_shapes=({0: Dim("batch", max=8)},))
    for options in (FP16, CPU):
        model = pumice.load(path, **options)
        for batch in (3, 1, 4, 3):
            x = torch.randn(batch, 3, 48, 48)
            assert_matches(model(x), module(x), tolerance_for(options))


def test_dynamic_batch_and_length():
    module = randomize(bert())
    sizes = {0: Dim("batch", max=8), 1: Dim("length", max=256)}
    path = save(module, tokens(2, 16), dynamic_shapes=(sizes, sizes))
    for options in (GPU, FP16, CPU):
        model = pumice.load(path, **options)
        for batch, length in [(1, 256), (2, 7), (3, 100), (1, 1), (2, 7)]:
            inputs = tokens(batch, length)
            assert_matches(model(*inputs), module(*inputs), tolerance_for(options))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "most_dispatches"),
    [
        (torchvision.models.resnet50, 60),
        (torchvision.models.mobilenet_v2, 60),
        (torchvision.models.vit_b_16, 110),
    ],
)
def test_full_size_plans(make, most_dispatches):
    path = save(make(), (torch.randn(1, 3, 224, 224),))
    for precision in ("model", "fp16"):
        summary = pumice.plan(path, target="nvidia-hopper", precision=precision).to_dict()[
            "summary"
        ]
        assert (summary["cpu"], summary["partitions"]) == (0, 1)
        assert summary["dispatches"] <= most_dispatches
        assert summary["activation_bytes"] <= 1.5 * summary["live_activation_bytes"]
    path.unlink()
