"""Matrix products and attention on each tier, and the rewrites that feed them."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    BASE_TIER,
    DEVICE,
    FP16,
    FRAGMENTS,
    GPU,
    STAGED,
    assert_matches,
    check,
    command,
    randomize,
    save,
    tolerance_for,
)
from torch import nn

import pumice


def kernels_of(path, words=1):
    plan = pumice.plan(path, target="nvidia-hopper", precision="fp16").to_dict()
    assert plan["summary"]["dispatches"] == len(plan["kernels"])
    return [" ".join(kernel["variant"].split()[:words]) for kernel in plan["kernels"]]


def assert_took(path, tier, template):
    """A loaded model's plan shows the kernels that compiled, and a file's those that were meant."""
    variants = [
        kernel["variant"] for kernel in pumice.load(path, **tier).plan().to_dict()["kernels"]
    ]
    own = [name for name in variants if name.startswith(template)]
    has_units = DEVICE["features"]["cooperative_matrix"]
    assert {"cooperative" in name for name in own} == {has_units}
    assert {"in registers" in name for name in own} == {has_units and tier is FRAGMENTS}


class Products(nn.Module):
    """Ragged and whole tiles, each width of store, gathered rows and a batch."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(64, 96), nn.Linear(96, 20), nn.Linear(20, 7)])
        self.convolution = nn.Conv2d(8, 16, 3, 2, 1)

    def forward(self, x, image, a):
        for layer in self.layers:
            x = F.gelu(layer(x))
        return x, self.convolution(image), a @ a.mT


@pytest.mark.parametrize("tier", [FRAGMENTS, STAGED], ids=["fragments", "staged"])
def test_products(tier):
    inputs = torch.randn(37, 64), torch.randn(2, 8, 9, 7), torch.randn(3, 18, 200)
    assert_took(check(randomize(Products()), *inputs, units=[tier]), tier, "matmul")


@pytest.mark.parametrize(
    ("rows", "keys", "depth", "width", "masking"),
    [(37, 70, 16, 72, "bias"), (40, 40, 40, 6, "causal"), (2, 64, 64, 64, "none")],
)
def test_attention_in_registers(rows, keys, depth, width, masking):
    def attend(q, k, v, bias):
        mask = bias if masking == "bias" else None
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=masking == "causal")

    bias = torch.randn(rows, keys)
    bias[0], bias[:, 3] = -torch.inf, -torch.inf
    q, k, v = (torch.randn(2, *s) for s in [(rows, depth), (keys, depth), (keys, width)])
    assert_took(check(attend, q, k, v, bias, units=[FRAGMENTS]), FRAGMENTS, "attention")


WRITTEN_OUT = {
    "scaled queries": lambda q, k, v, m: ((q * 0.3) @ k.mT).softmax(-1) @ v,
    "bias": lambda q, k, v, m: (q @ k.mT / 3 + m.log()).softmax(-1) @ v,
    "fill": lambda q, k, v, m: ((q @ k.mT).masked_fill(m == 0, -1e9) * 0.5).softmax(-1) @ v,
    "decomposed": lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, m > 0),
}


@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_written_out_attention_is_one_kernel(name):
    q, k, v = (torch.randn(2, 3, length, 8) for length in (5, 9, 9))
    mask = (torch.rand(2, 1, 5, 9) > 0.3).float()
    mask[0, 0, 2] = 0  # Each form has its own answer for a row that is wholly masked.
    path = check(WRITTEN_OUT[name], q, k, v, mask, units=[GPU], decompose=name == "decomposed")
    kernels = kernels_of(path)
    assert kernels.count("attention") == 1 and "matmul" not in kernels


def test_attention_weights_that_are_also_an_output():
    def attend(q):
        weights = (q @ q.mT).softmax(-1)
        return weights @ q, weights

    assert "attention" not in kernels_of(check(attend, torch.randn(2, 6, 4), units=[GPU]))


class PreNorm(nn.Module):
    def __init__(self, depth, width):
        super().__init__()
        self.down, self.norm = nn.Linear(depth, width), nn.LayerNorm(width)
        self.out = nn.Linear(width, width)

    def forward(self, hidden, x):
        x = x + self.down(hidden)
        return x + self.out(self.norm(x))


def test_a_deep_product_is_summed_by_the_norm_after_it():
    inputs = torch.randn(1, 24, 6144), torch.randn(1, 24, 128)
    path = check(randomize(PreNorm(6144, 128)), *inputs, units=[GPU, FRAGMENTS, BASE_TIER])
    assert kernels_of(path) == ["matmul", "rows", "matmul"]
    command("check", path, **GPU)


class GatedBlock(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.gate, self.up = norm, nn.Linear(40, 72), nn.Linear(40, 72, bias=False)
        self.down = nn.Linear(72, 40)

    def forward(self, x):
        hidden = self.norm(x)
        return x + self.down(F.silu(self.gate(hidden)) * self.up(hidden))


@pytest.mark.parametrize("norm", [nn.RMSNorm, nn.LayerNorm])
def test_few_rows_take_their_norm_gate_and_residual_along(norm):
    block = randomize(GatedBlock(norm(40)))
    length = ({1: torch.export.Dim("length", max=64)},)
    path = save(block, (torch.randn(1, 2, 40),), dynamic_shapes=length)
    assert kernels_of(path, words=2) == ["matmul vector", "matmul vector"]
    assert kernels_of(save(block, (torch.randn(1, 9, 40),))) == ["rows", "matmul", "matmul"]
    for options in (GPU, BASE_TIER, FRAGMENTS)[: 3 if norm is nn.RMSNorm else 1]:
        model = pumice.load(path, **options)
        for x in torch.randn(1, 19, 40).split([1, 4, 5, 9], 1):
            assert_matches(model(x), block(x), tolerance_for(options))
    command("check", path, **GPU)


class CachedAttention(nn.Module):
    def __init__(self, length=200):
        super().__init__()
        self.register_buffer("cache", torch.zeros(1, 2, length, 8))

    def forward(self, x, positions):
        self.cache.index_copy_(2, positions, x)
        visible = torch.arange(self.cache.shape[2]) <= positions[:, None]
        return F.scaled_dot_product_attention(x, self.cache, self.cache, visible)


@pytest.mark.parametrize("options", [GPU, FRAGMENTS], ids=["staged", "fragments"])
def test_attention_over_a_cache_stops_at_its_mask(options):
    module, example = CachedAttention(), (torch.randn(1, 2, 3, 8), torch.arange(3))
    # A value that was visited would spoil the result, even with no weight.
    poisoned = CachedAttention(1200)
    poisoned.cache[:, :, 600:] = torch.nan
    result = pumice.load(save(poisoned, example), **options)(*example)
    assert_matches(result, CachedAttention()(*example), tolerance_for(options))

    model = pumice.load(save(module, example), **options)
    for positions in ([0, 1, 2], [70, 3, 130], [197, 198, 199], [4, 5, 6]):
        inputs = torch.randn(1, 2, 3, 8), torch.tensor(positions)
        assert_matches(model(*inputs), module(*inputs), tolerance_for(options))


def test_rotary_angles_keep_their_accuracy_at_long_positions():
    frequencies = 500_000 ** -torch.linspace(0, 1, 32)[:, None]

    def rotation(positions):
        angles = frequencies @ positions[None].float()
        return angles.cos(), angles.sin()

    positions = torch.tensor([0, 2049, 65_537, 131_071])
    check(rotation, positions, units=[FP16, BASE_TIER], tolerance=1e-5)
