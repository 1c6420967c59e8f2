"""Python's numbers: their own arithmetic, in float64, and how they meet a 16-bit tensor."""

import pytest
import torch
import torch.nn.functional as F
from support import CPU, GPU, MIXED, assert_matches, command, save
from torch import sym_int
from torch.export import Dim

import pumice

BESIDE_A_TENSOR = {
    "eq": lambda x, s: x == s,
    "gt": lambda x, s: x > s,
    "le": lambda x, s: x <= s,
    "add": lambda x, s: x + s,
    "rsub": lambda x, s: s - x,
    "mul": lambda x, s: x * s,
    "div": lambda x, s: x / s,
    "remainder": lambda x, s: x % s,
    "fmod": torch.fmod,
    "floor_divide": lambda x, s: x // s,
    "trunc": lambda x, s: torch.div(x, s, rounding_mode="trunc"),
    "clamp": lambda x, s: x.clamp(max=s) == s,
    "where": lambda x, s: torch.where(x > 0, x, s) - s,
    "isin": torch.isin,
}
AS_AN_ARGUMENT = {
    "threshold": lambda x, s: F.threshold(x, s, -1),
    "hardshrink": F.hardshrink,
    "hardtanh": lambda x, s: F.hardtanh(x, -s, s) == s,
    "full": lambda x, s: torch.full_like(x, s) == x,
    "pad": lambda x, s: F.pad(x, (1, 0), value=s) == s,
    "isclose": lambda x, s: torch.isclose(x, x * 0, rtol=0, atol=s),
    "bucketize": lambda x, s: torch.bucketize(s, x[:4], right=True),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_which_ops_round_a_number_to_16_bits(dtype):
    def function(x, wide):
        results = {f"{name} of rank 0": BESIDE_A_TENSOR[name](x, wide) for name in ("mul", "gt")}
        for name, op in {**BESIDE_A_TENSOR, **AS_AN_ARGUMENT}.items():
            results[name] = torch.stack([op(x, 0.1), op(x, 0.3)])
        return {**results, "large": (x * 1e5)[:4], "integer": x * 0 + 2048 == 2049}

    inputs = torch.tensor([0.1, 0.2, 0.3, 0.4, -0.3, 0.6, 0.9, 3, 30]).to(dtype), torch.tensor(0.3)
    path, expected = save(function, inputs), function(*inputs)
    for options in (GPU, CPU):
        for name, result in pumice.load(path, **options)(*inputs).items():
            assert result.dtype == expected[name].dtype
            assert torch.equal(result, expected[name]), name


def check_sizes(function, sizes, gpu=GPU):
    path = save(function, (torch.arange(sizes[0]),), dynamic_shapes=({0: Dim.AUTO},))
    for options in (gpu, CPU):
        model = pumice.load(path, **options)
        for n in sizes:
            assert_matches(model(torch.arange(n)), function(torch.arange(n)))
    return path


def test_floats_made_from_sizes_are_float64():
    def function(x):
        n = x.shape[0]
        whole = [
            sym_int(n * 0.7),
            sym_int(n / 49 * 49),
            sym_int(n / 10 + n / 5),
            sym_int(n * 0.1 / 0.3),
        ]
        tests = [torch.full((1,), holds) for holds in (n * 0.7 >= 63, n * 0.1 == n / 10)]
        scaled = x / torch.sym_sqrt(n) * n**-0.5 * (n * 0.1 - 9.000001)
        return [x < k for k in whole], tests, scaled, n * 0.7, n / 3

    path = check_sizes(function, [33, 90, 170, 2, 3, 27, 54])
    assert pumice.plan(path, target="nvidia-hopper").to_dict()["summary"]["cpu"] == 0
    command("check", path, **GPU)
    command("profile", path, **GPU)


def test_exact_fractions_give_sizes_on_the_gpu():
    def function(x):
        n = x.shape[0]
        return [x[: sym_int(k)] + 1 for k in (n * 0.5, n * 0.75, (n - 1) / 3 + 1, n / 3 * 2)]

    check_sizes(function, [33, 12, 13])


def test_other_floats_give_sizes_on_the_cpu():
    def function(x):
        n = x.shape[0]
        return x[: sym_int(n * 0.7)] + 1, x[: sym_int(n / 49 * 49) - 1] * 2

    check_sizes(function, [33, 10, 90, 27], MIXED)


def test_a_guard_is_not_decided_by_exact_arithmetic():
    def function(x):
        return x + 1 if x.shape[0] * 0.7 >= 63 else x - 1

    model = pumice.load(save(function, (torch.ones(99),), dynamic_shapes=({0: Dim.AUTO},)), **CPU)
    assert_matches(model(torch.ones(91)), function(torch.ones(91)))
    with pytest.raises(pumice.Error, match="does not hold"):
        model(torch.ones(90))


def test_an_item_is_a_float64():
    def function(x, y):
        a, b = x.item(), y.item()
        return a, b, a - 1, b * 0.1, torch.full((1,), b > 0.1), x * a, y * ((a - 1) * 1e10)

    inputs = torch.tensor([1 + 1e-10], dtype=torch.float64), torch.tensor([0.1])
    path = save(function, inputs)
    for options in (MIXED, CPU):
        assert_matches(pumice.load(path, **options)(*inputs), function(*inputs), 1e-7)
