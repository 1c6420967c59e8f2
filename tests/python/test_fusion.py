"""How many kernels each pattern takes, and that the fused kernel is right."""

import pytest
import torch
import torch.nn.functional as F
from support import BASE_TIER, CPU, FP16, GPU, check, randomize
from torch import nn

import pumice


class Residual(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return (self.layers(x) + x).relu()


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(16, 16, bias=i != 1) for i in range(3))

    def forward(self, x):
        heads = [p(x).unflatten(-1, (2, 8)).transpose(1, 2) for p in self.projections]
        return F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)


def shuffled(x):
    x = x.view(2, 3, 2, 2, 5, 2, 1, 2).permute(7, 0, 2, 4, 6, 5, 3, 1).clone()
    return F.pad(x[:, 1:, :, ::2].squeeze(1).expand(3, -1, -1, -1, -1, -1, -1, -1), (1, 2)) + 1


PATTERNS = {
    "conv, norm, residual, relu": (
        lambda: Residual(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)),
        (1, 8, 5, 7),
        ["matmul"],
    ),
    "linear, norm, gelu": (
        lambda: nn.Sequential(nn.Linear(13, 10), nn.BatchNorm1d(10), nn.GELU()),
        (5, 13),
        ["matmul"],
    ),
    "depthwise, norm, relu6": (
        lambda: nn.Sequential(nn.Conv2d(8, 8, 3, 2, 1, groups=8), nn.BatchNorm2d(8), nn.ReLU6()),
        (1, 8, 9, 9),
        ["rows"],
    ),
    "softmax": (lambda: nn.Softmax(1), (3, 1000, 2), ["rows"]),
    "long layer norm": (lambda: Residual(nn.LayerNorm(5000)), (3, 5000), ["rows"]),
    "merged projections, attention": (SelfAttention, (2, 37, 16), ["matmul", "attention"]),
    "views of rank 8": (lambda: shuffled, (16, 30), ["elementwise"]),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_pattern(name):
    make, shape, kernels = PATTERNS[name]
    module = make()
    module = randomize(module) if isinstance(module, nn.Module) else module
    path = check(module, torch.randn(shape), units=(GPU, FP16, BASE_TIER, CPU))
    plan = pumice.plan(path, target="nvidia-hopper", precision="fp16").to_dict()
    assert [kernel["variant"].split()[0] for kernel in plan["kernels"]] == kernels
    if kernels[0] == "matmul":
        assert "cooperative" in plan["kernels"][0]["variant"]


def test_a_folded_batch_norm_leaves_one_weight_and_one_bias():
    layers = randomize(nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)))
    plan = pumice.plan(check(layers, torch.randn(4, 64), units=()), target="nvidia-hopper")
    assert plan.to_dict()["summary"]["weight_bytes"] == 4 * (64 * 64 + 64)
    assert [op["unit"] for op in plan.to_dict()["ops"]] == ["gpu", "gpu"]


def test_attention_with_masked_rows_and_a_head_too_wide_for_its_template():
    mask = torch.rand(2, 1, 9, 21) > 0.3
    mask[0, 0, 4] = False
    for width in (12, 264):
        q, k, v = torch.randn(2, 3, 9, width), *torch.randn(2, 2, 3, 21, width)
        check(F.scaled_dot_product_attention, q, k.clone(), v.clone(), mask, units=(GPU, FP16, CPU))
