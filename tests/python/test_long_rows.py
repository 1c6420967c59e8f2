"""Reductions, scans, sorts and searches of rows that are too long for one workgroup."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import BASE_TIER, CPU, GPU, assert_matches, check, command_json, randomize, save
from torch import nn

import pumice


def variants(path, **options):
    kernels = command_json("plan", path, **options)["kernels"]
    return [kernel["variant"].split()[0] for kernel in kernels]


def with_ties(*shape, dtype=torch.float32):
    x = torch.randint(-300, 300, shape).to(dtype)
    if dtype.is_floating_point:
        odd = torch.tensor([math.nan, math.inf, -math.inf, -0.0], dtype=dtype).repeat(5)
        x.view(-1)[torch.randperm(x.numel())[: len(odd)]] = odd
    return x


@pytest.mark.parametrize(
    ("function", "shape", "kernels"),
    [
        (lambda x: x.sum(1), (3, 40_001), 2),
        (lambda x: x.sum(0), (5_003, 6), 2),
        (lambda x: (1 + (x - 1) / 1000).prod(), (33, 35, 37), 2),
        (lambda x: (-x.abs()).amax(1), (2, 33_333), 2),
        (lambda x: (x > -9).all(), (40_000,), 2),
        (lambda x: (x * 1e9).long().sum(), (40_000,), 2),
        (lambda x: x.argmin(1), (2, 50_000), 4),
        (lambda x: x.std(), (3, 100, 130), 4),
        # Nothing of full size is stored but the result.
        (lambda x: x.softmax(1), (2, 33_001), 5),
        (lambda x: F.layer_norm(x, x.shape[1:]), (2, 36_000), 4),
    ],
)
def test_a_long_reduction_is_split(function, shape, kernels):
    path = check(function, torch.randn(shape) + 1, units=[GPU, BASE_TIER])
    assert len(variants(path, **GPU)) == kernels


def test_norms_of_short_rows_stay_in_one_kernel():
    def norms(x, gain, weight):
        y = F.layer_norm(x, (96,), gain, gain)
        return y + F.layer_norm(y, (96,), gain, gain) @ weight

    path = check(norms, torch.randn(50, 96), torch.randn(96), torch.randn(96, 96), units=[GPU])
    assert variants(path, **GPU) == ["rows", "matmul"]


@pytest.mark.parametrize("mean", [0, 300])
@pytest.mark.parametrize(
    ("shape", "axes"), [((2, 36_001), [1]), ((5_003, 6), [0]), ((3, 7, 5_001), [1, 2])]
)
def test_a_mean_and_a_variance_read_their_tensor_once(shape, axes, mean):
    x = torch.randn(shape) + mean + torch.linspace(0, 2, math.prod(shape)).view(shape)
    path = check(lambda x: torch.var_mean(x, axes), x, units=[GPU, BASE_TIER])
    kernels = command_json("plan", path, **GPU)["kernels"]
    assert sum(kernel["bytes"] for kernel in kernels) < 1.2 * x.nbytes


def test_squares_about_another_centre_than_the_mean_stay_infinite():
    x = torch.randn(2, 40_001)
    x[1, 777] = math.inf
    check(lambda x: (x.sum(1), (x - x[:, :1]).square().sum(1)), x, units=[GPU])


@pytest.mark.parametrize(
    ("length", "kinds"), [(1024, ["sort"]), (1025, ["sort", "merge"]), (8193, ["radix"] * 8)]
)
def test_a_dynamic_sort_runs_only_the_kernels_of_its_length(length, kinds):
    shapes = [{0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}]
    path = save(lambda x: x.argsort(), [torch.randn(4, length)], dynamic_shapes=shapes)
    assert [kind for kind in variants(path, **GPU) if kind in ("sort", "merge", "radix")] == kinds


def test_group_norm_is_split_between_convolutions():
    layers = nn.Conv2d(3, 8, 1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 4, 1)
    path = check(randomize(nn.Sequential(*layers)), torch.randn(1, 3, 95, 97), units=[GPU])
    kinds = variants(path, **GPU)
    assert kinds.count("rows") == 3 and len(kinds) == 6


@pytest.mark.parametrize(
    ("function", "shape", "scans"),
    [
        (lambda x: x.cumsum(1), (3, 20_001), 2),
        (lambda x: x.cumsum(0).relu(), (1_500, 5), 2),
        (lambda x: x.cumsum(1), (2, 1_100, 3), 2),
        (lambda x: (1 + x / 1000).cumprod(0), (16_384,), 2),
        (lambda x: (x > 0).cumsum(0), (17_000,), 2),
        (lambda x: tuple(x.cummax(0)), (18_000,), 4),
        (lambda x: x.cumsum(1), (300, 7), 1),
        (lambda x: x.cumsum(0), (100, 70), 1),
        (lambda x: x.cumsum(1) * x, (3, 5_000), 1),
    ],
)
def test_scans(function, shape, scans):
    path = check(function, torch.randn(shape), units=[GPU, BASE_TIER])
    assert variants(path, **GPU).count("scan") == scans


@pytest.mark.parametrize(
    ("shape", "axis", "descending", "dtype", "merges"),
    [
        ((301, 5), 1, False, torch.float32, 0),
        ((3, 1024), 1, True, torch.float16, 0),
        ((2, 1025), 1, False, torch.float32, 1),
        ((3000, 2), 0, True, torch.int64, 1),
        ((2100,), 0, False, torch.bool, 1),
        ((2, 8192), 1, True, torch.float32, 1),
    ],
)
def test_sorts_are_stable(shape, axis, descending, dtype, merges):
    def order(x):
        return x.argsort(dim=axis, stable=True, descending=descending)

    path = check(order, with_ties(*shape, dtype=dtype))
    assert variants(path, **GPU).count("merge") == merges


@pytest.mark.parametrize(
    ("dtype", "descending", "passes"),
    [
        (torch.float32, False, 4),
        (torch.float32, True, 4),
        (torch.float16, True, 3),
        (torch.bfloat16, False, 2),
        (torch.int64, True, 8),
        (torch.int32, False, 4),
        (torch.int16, True, 2),
        (torch.int8, False, 1),
        (torch.uint8, True, 1),
        (torch.bool, False, 1),
    ],
)
def test_a_long_sort_takes_a_pass_for_each_byte(dtype, descending, passes):
    x = with_ties(11_111, 2, dtype=dtype)
    if dtype != torch.bool:  # Any bits, so NaN of either sign and subnormals too.
        x[::2] = torch.randint(256, (len(x[::2]), 2 * dtype.itemsize)).byte().view(dtype)
    units = [GPU, BASE_TIER] if dtype == torch.float32 else [GPU]
    path = check(lambda x: x.argsort(dim=0, stable=True, descending=descending), x, units=units)
    assert variants(path, **GPU).count("radix") == 2 * passes


@pytest.mark.parametrize(
    ("count", "largest", "rounds"),
    [
        (1, False, ["sort", "sort"]),
        (200, True, ["sort", "sort", "sort"]),
        (700, False, ["sort", "merge", "merge"]),
        (5000, True, ["sort", "merge", "merge"]),
        (9000, True, ["radix"] * 8),
    ],
)
def test_top_k_keeps_only_the_candidates(count, largest, rounds):
    x = with_ties(2, 12_345)
    path = save(lambda x: x.topk(count, 1, largest).indices, (x,))
    # PyTorch's topk leaves the order of ties open.
    expected = x.argsort(dim=1, stable=True, descending=largest)[:, :count]
    for options in (GPU, CPU):
        assert_matches(pumice.load(path, **options)(x), expected)
    assert [kind for kind in variants(path, **GPU) if kind in ("sort", "merge", "radix")] == rounds


@pytest.mark.parametrize(
    ("function", "example", "lengths"),
    [
        (lambda x: (x.var(1), x.cumsum(1)), 40_000, [2, 255, 70_001]),
        (lambda x: x.argsort(dim=1, stable=True), 9, [2, 1024, 1025, 8192, 8193, 70_000]),
        (lambda x: (x.topk(2).values, x.topk(x.shape[1] // 2).values), 5_000, [6, 1_025, 9_001]),
    ],
)
def test_dynamic_lengths(function, example, lengths):
    shapes = [{1: torch.export.Dim.AUTO}]
    model = pumice.load(save(function, [torch.randn(2, example)], dynamic_shapes=shapes), **GPU)
    for length in lengths:
        x = torch.randn(2, length)
        assert_matches(model(x), function(x))


@pytest.mark.parametrize("right", [False, True])
def test_searches(right):
    def search(sequences, values, sorter):
        ordered = sequences.gather(1, sorter)
        return (
            torch.searchsorted(ordered, -values, right=right),
            torch.searchsorted(sequences, values, right=right, sorter=sorter, out_int32=True),
            torch.bucketize(values, ordered[1], right=right),
        )

    sequences = with_ties(3, 1001)
    path = check(search, sequences, with_ties(3, 77), sequences.argsort(1))
    assert variants(path, **GPU).count("search") == 3


def test_a_sequence_may_be_empty():
    shapes = [{0: torch.export.Dim("entries", min=0)}, None]
    values = torch.randn(5)
    path = save(torch.searchsorted, [torch.arange(3.0), values], dynamic_shapes=shapes)
    assert not pumice.load(path, device=GPU["device"])(torch.zeros(0), values).any()


DECODER = nn.Sequential(nn.Conv2d(4, 128, 1), nn.GroupNorm(32, 128), nn.Conv2d(128, 128, 1))


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: (x.mean(), x.std(), x.argmax()), (3, 2160, 3840)),
        (lambda x: (x.softmax(0), x.cumsum(0)), (1_000_000, 4)),
        (lambda x: (x.softmax(1), x.cumsum(1), *x.sort(1), *x.topk(40)), (2, 2_000_003)),
        (lambda x: torch.searchsorted(x[0], x[1]), (2, 1_000_000)),
        (DECODER, (1, 4, 256, 256)),
    ],
)
def test_a_kernel_that_moves_megabytes_fills_a_large_gpu(function, shape):
    cores = 132
    plan = command_json("plan", save(function, [torch.zeros(shape)]), target="nvidia-hopper")
    large = [kernel for kernel in plan["kernels"] if kernel["bytes"] > 2e6]
    assert large and [kernel for kernel in large if kernel["workgroups"] < cores / 2] == []
