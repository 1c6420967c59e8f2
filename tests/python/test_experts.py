"""Mixtures of experts multiply each token with the chosen experts alone."""

import pytest
import torch
import transformers
from support import (
    BASE_TIER,
    CPU,
    FRAGMENTS,
    GPU,
    STAGED,
    assert_matches,
    kernels_of,
    randomize,
    save,
    tolerance_for,
)
from torch import nn

import pumice

DYNAMIC = torch.export.Dim.DYNAMIC
EXPERTS, DEPTH, COLUMNS = 12, 40, 72


class Grouped(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, COLUMNS, DEPTH))

    def forward(self, x, ends):
        return torch._grouped_mm(x, self.weight.mT, ends).relu()


class Indexed(Grouped):
    def forward(self, x, ids):
        return torch.bmm(self.weight[ids], x.unsqueeze(-1)).squeeze(-1).relu()


def routings():
    """Few rows; spread out; all for one expert; with the first and the last idle."""
    yield torch.tensor([2, 2, 11])
    yield torch.randint(EXPERTS, (300,))
    yield torch.full((70,), 5)
    yield torch.randint(3, 9, (131,))


@pytest.mark.parametrize(
    "options",
    [GPU, BASE_TIER, FRAGMENTS, STAGED, CPU],
    ids=["gpu", "base", "fragments", "staged", "cpu"],
)
@torch.no_grad()
def test_matrices_chosen_by_index(options):
    module, ids = Indexed(), torch.randint(EXPERTS, (50,))
    path = save(module, (torch.randn(50, DEPTH), ids), dynamic_shapes=({0: DYNAMIC},) * 2)
    model = pumice.load(path, **options)
    for ids in routings():
        x = torch.randn(len(ids), DEPTH)
        assert_matches(model(x, ids - EXPERTS), module(x, ids), tolerance_for(options))
    with pytest.raises(pumice.Error, match="out of range"):
        model(x, ids + 4)
    if options is not CPU:
        assert any("grouped" in kernel["variant"] for kernel in kernels_of(path, **options))


@torch.no_grad()
def test_ends_that_make_no_sense_write_nothing_outside_the_result():
    module, x = Grouped().bfloat16(), torch.randn(64, DEPTH).bfloat16()
    ends = torch.linspace(0, 64, EXPERTS).int()
    path = save(module, (x, ends))
    for options in (GPU, CPU):
        model = pumice.load(path, **options)
        for _ in range(4):
            model(x, torch.randint(-(2**30), 2**30, (EXPERTS,), dtype=torch.int32))
        assert_matches(model(x, ends), module(x, ends))


def expert_layer(active, implementation):
    settings = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 64}
    config = transformers.Qwen3MoeConfig(**settings, num_experts_per_tok=active)
    config._experts_implementation = implementation
    return randomize(
        transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeSparseMoeBlock(config)
    )


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
@torch.no_grad()
def test_a_layer_does_the_work_of_its_active_experts(implementation):
    module = expert_layer(4, implementation)
    path = save(module, (torch.randn(1, 40, 64),), dynamic_shapes=({1: DYNAMIC},))
    products = [k for k in kernels_of(path, **GPU) if "grouped" in k["variant"]]
    assert sum(kernel["flops"] for kernel in products) == 2 * 40 * 4 * 3 * 64 * 32
    model = pumice.load(path, **GPU)
    for tokens in (1, 40, 203):
        x = torch.randn(1, tokens, 64)
        assert_matches(model(x), module(x))
