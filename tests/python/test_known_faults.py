"""Faults that users of other engines met. Each test stands for one kind."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    BASE_TIER_FP16,
    CPU,
    DEVICE,
    FP16,
    GPU,
    assert_matches,
    check,
    save,
)
from torch import nn, randn
from torch.export import Dim

import pumice


def check_repeatable(module, x):
    """Some drivers gave results that differed from one run to the next."""
    model = pumice.load(save(module, (x,)), **GPU)
    first = model(x)
    assert_matches(first, module(x))
    for _ in range(1 if DEVICE["type"] == "software" else 30):
        assert torch.equal(model(x), first)


def summary_of(path):
    return pumice.plan(path, target="nvidia-hopper").to_dict()["summary"]


def test_embedding_taller_than_a_texture():
    check(nn.Embedding(16385, 4), torch.tensor([[0, 1, 16384], [7, 16000, 12345]]))


def test_activations_far_from_zero():
    x = torch.tensor([-13.24, -20, -100, 13.24, 100])
    check(lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"), x.tanh(), F.mish(x)), x)


def test_floor_division_by_an_integer_tensor():
    check(torch.floor_divide, torch.rand(10, 10) * 200 - 100, torch.full((10, 10), 2))


def test_index_select_with_an_input_index():
    check(lambda x, index: x.index_select(0, index), randn(5, 5), torch.tensor([0, 1]))


def test_softmax_of_very_negative_rows():
    check(lambda x: x.softmax(-1), randn(2, 5, 12) - 200)


def test_depthwise_convolutions():
    check(nn.Conv2d(192, 192, 1, groups=192), randn(1, 192, 8, 8))
    check(nn.Conv2d(8, 8, 3, stride=2, dilation=1, groups=8), randn(1, 8, 17, 17))
    check(nn.Conv2d(8, 8, 3, stride=1, dilation=2, groups=8), randn(1, 8, 17, 17))


def test_integer_operands_and_comparisons():
    check(lambda x: torch.arange(7) * x, randn(3, 7))
    check(lambda x, y: torch.where(x > y, x, y), randn(3, 5), randn(3, 5))


def test_mask_constant_beyond_half_precision():
    scores, mask = randn(1, 4, 16, 16), torch.randint(0, 2, (1, 4, 16, 16)).float()
    units = (FP16, BASE_TIER_FP16)
    check(lambda s, m: (s + (1 - m) * -100000.0).softmax(-1), scores, mask, units=units)


def test_average_whose_sum_overflows_half_precision():
    check(nn.AdaptiveAvgPool2d(1), torch.rand(1, 4, 256, 256) + 1, units=(FP16, BASE_TIER_FP16))


def test_dynamic_sizes_shrink_and_grow():
    table = randn(50, 8)

    def function(ids):
        rows = F.embedding(ids, table)
        return torch.cat([rows, table.index_select(0, ids) * 2]).mean(0), rows

    path = save(function, (torch.randint(50, (16,)),), dynamic_shapes=[{0: Dim("n", max=256)}])
    for options in (GPU, CPU):
        model = pumice.load(path, **options)
        for length in (256, 7, 100, 7):
            ids = torch.randint(50, (length,))
            assert_matches(model(ids), function(ids))


def test_a_buffer_keeps_its_updates():
    class Accumulator(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("s", torch.zeros(1, 8))

        def forward(self, x):
            self.s.add_(x)
            return self.s * 2

    path = save(Accumulator(), (randn(1, 8),))
    for options in (GPU, CPU):
        model, module = pumice.load(path, **options), Accumulator()
        for x in randn(3, 1, 8):
            assert_matches(model(x), module(x))


def test_a_stored_constant_survives_later_calls():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(randn(64))

        def forward(self, x):
            return self.scale * F.scaled_dot_product_attention(x, x, x)

    check_repeatable(Scaled(), randn(1, 17, 64))


def test_exact_powers():
    def function(square, large, negative, zero):
        exact = (square**0.5).to(torch.int64), (large**2).to(torch.int64)
        return exact, negative**3, zero**-1

    check(function, *(torch.tensor([x]) for x in (576.0, -2000.0, -2.0, 0.0)))


def test_a_tall_product_is_repeatable():
    check_repeatable(nn.Linear(384, 384), randn(1, 1500, 384))


@pytest.mark.parametrize("channels", [168, 176, 184, 192])
def test_a_band_of_channel_counts_is_repeatable(channels):
    check_repeatable(nn.Conv2d(48, channels, 3, padding=1, bias=False), randn(1, 48, 64, 64))


def test_a_strided_convolution_is_repeatable():
    check_repeatable(nn.Conv2d(16, 16, 3, stride=2, padding=1), randn(1, 16, 192, 192))


def test_several_constants_in_one_kernel():
    check(lambda x: x * torch.clamp(x + 3, 0, 6) / 6, randn(1, 16, 8, 8))


def test_a_reduction_with_idle_invocations():
    check(lambda x: x.sum(1, keepdim=True), randn(1, 384))


def test_integer_and_boolean_variants():
    def function(a, b):
        joined = torch.cat([a == b, a.to(torch.bool), b > 0])
        return torch.full((2, 16), 7) + a, a.abs(), joined

    check(function, *torch.randint(-2, 3, (2, 2, 16), dtype=torch.int32))


def test_layer_norm_without_weight_or_bias():
    def function(x, w):
        return [F.layer_norm(x, (32,), *affine) for affine in [(), (w,), (None, w)]]

    check(function, randn(2, 5, 32), randn(32))


def test_two_axis_reduction_and_rank_above_four():
    check(lambda x: x.permute(0, 3, 1, 2).mean((-1, -2), True), randn(1, 7, 7, 12))
    check(lambda x: x.view(1, 2, 4, 2, 4, 8).permute(0, 1, 3, 2, 4, 5) + 1, randn(1, 8, 8, 8))


def test_default_and_negative_arguments():
    check(nn.AvgPool1d(3), randn(1, 3, 10))
    check(torch.amax, randn(10, 10))
    check(lambda x: x.squeeze(-1), randn(8, 1))
    check(nn.ReflectionPad3d(2), randn(2, 3, 4, 4, 4))


def test_more_parts_than_bindings():
    check(lambda *parts: torch.cat(parts), *(randn(1, 3, 5) for _ in range(32)))


def test_boolean_any_stays_on_the_gpu():
    x = randn(1, 6, 677, 677)
    path = check(lambda x: x * (x > 3).any(-1, keepdim=True), x, units=(GPU, CPU))
    assert (summary_of(path)["cpu"], summary_of(path)["partitions"]) == (0, 1)


def test_integer_clamp_stays_on_the_gpu():
    table, ids = randn(77, 8), torch.randint(-9, 99, (1, 77), dtype=torch.int32)
    assert summary_of(check(lambda ids: F.embedding(ids.clamp(0, 76), table), ids))["cpu"] == 0


def test_one_dimensional_convolution_is_planned_as_two_dimensional():
    flat = nn.Sequential(nn.Conv1d(80, 384, 3), nn.Conv1d(384, 384, 3, stride=2))
    tall = nn.Sequential(nn.Conv2d(80, 384, (1, 3)), nn.Conv2d(384, 384, (1, 3), stride=(1, 2)))
    paths = check(flat, randn(1, 80, 3000), units=(GPU, CPU)), save(tall, (randn(1, 80, 1, 3000),))
    plans = [pumice.plan(path, target="nvidia-hopper").to_dict() for path in paths]
    ours, theirs = ([kernel["variant"] for kernel in plan["kernels"]] for plan in plans)
    assert ours == theirs


def test_a_negative_padding_index_of_a_bag_counts_from_the_end():
    def function(weight, ids):
        return torch.nn.functional.embedding_bag(ids, weight, padding_idx=-1)

    check(function, torch.randn(5, 3), torch.tensor([[4, 1, 4], [0, 2, 4]]))


def test_an_lstm_as_pytorch_2_12_traces_it(tmp_path):
    module, x = torch.nn.LSTM(3, 4, 2).eval(), torch.randn(5, 2, 3)
    program = torch.export.export(module, (x,))
    for state in list(program.graph.output_node().args[0])[1:]:
        state.meta["val"] = state.meta["val"].unsqueeze(1)
    torch.export.save(program, tmp_path / "lstm.pt2")
    assert_matches(pumice.load(tmp_path / "lstm.pt2", **CPU)(x), module(x))
