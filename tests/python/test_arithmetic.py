"""Floats keep PyTorch's results, although a driver may fold, reorder and round as it likes."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import BASE_TIER, CPU, DEVICE, GPU, check, command, new_path, save

import pumice

INF, NAN = torch.inf, torch.nan
UNITS = (GPU, BASE_TIER, CPU)


def assert_each_element(function, *args, units=UNITS, rtol=0.0, atol=0.0):
    """`function` gives a dict of tensors, so that a failure names the expression."""
    path, expected = save(function, args), function(*args)
    for options in units:
        result = pumice.load(path, **options)(*args)
        for name, value in expected.items():
            torch.testing.assert_close(
                result[name],
                value,
                rtol=rtol,
                atol=atol,
                equal_nan=True,
                msg=lambda text, name=name, options=options: f"{name} with {options}: {text}",
            )


def shaders_of(path, suffix=".comp", **options):
    folder = new_path().parent
    command("plan", path, "--shaders", folder, **options)
    return sorted(folder.glob(f"*{suffix}"))


def instructions_of(spirv):
    """The opcode and the operands of each."""
    words, at = np.fromfile(spirv, np.uint32).tolist(), 5
    while at < len(words):
        yield words[at] & 0xFFFF, words[at + 1 : at + (words[at] >> 16)]
        at += words[at] >> 16


def test_identities_of_real_numbers_are_not_assumed():
    def identities(x, y, keep):
        return {
            "x - x": x - x,
            "x + -x": x + -x,
            "x + -1 x": torch.add(x, x, alpha=-1),
            "(x + y) - x": (x + y) - x,
            "x - (x + y)": x - (x + y),
            "(y - x) + x": (y - x) + x,
            "(x + y) + -x": (x + y) + -x,
            "((x + y) - x) - y": ((x + y) - x) - y,
            "(y + c) - c": (y + 12582912.0) - 12582912.0,
            "(y + -c) + c": (y + -12582912.0) + 12582912.0,
            "x y - y x": x * y - y * x,
            "x 0": x * 0,
            "x zeros": x * torch.zeros_like(x),
            "x mask": x * keep,
            "x where": x * torch.where(keep, 2.0, 0.0),
            "x arange": x.view(-1, 2) * torch.arange(2),
            "x large small": x * 2.0**100 * 2.0**-100,
            "x / x": x / x,
            "0 / x": 0 / x,
            "x y / x": x * 2 / x,
            "1 / (x + 0)": 1 / (x * 0 + 0.0),
            "exp exp": (x.exp() * (-x).exp()).isnan(),
            "log(1 + tiny)": (1 + y * 1e-10).log(),
            "not less": ~(x < y),
            "max": torch.maximum(y, x),
            "min": torch.minimum(y, x),
        }

    x = torch.tensor([1, INF, -INF, NAN, 1e8, -0.0, 0, -3.3e10])
    y = torch.tensor([0.3, 1, 2, 3, 1, 2.5, 7.7, 0.7])
    keep = torch.tensor([True, False, False, False, True, True, False, False])
    assert_each_element(identities, x, y, keep)


def test_softmax_of_large_scaled_scores():
    """The largest product is rounded, so one that is fused with the subtraction exceeds it."""
    check(lambda x: (x * 0.3).softmax(-1), 1e12 * torch.randn(5, 16))


def test_quotients_over_the_whole_range():
    def quotients(a, b, x):
        return {"a / b": a / b, "atan2": torch.atan2(a, b), "shares": x.exp() / x.exp().sum()}

    sizes = torch.tensor([0, 2e-38, 1e-30, 1e-12, 0.9, 3, 1e10, 1e25, 1e38, 3e38, INF, NAN])
    a, b = torch.cartesian_prod(torch.cat([sizes, -sizes]), sizes).T.contiguous()
    x = torch.tensor([87.0, 86.5, 87.2, 80])
    # A GPU may flush subnormal results.
    assert_each_element(quotients, a, b, x, rtol=2e-5, atol=torch.finfo().tiny)


def test_subnormal_exponentials_on_the_cpu():
    def shares(x, edges):
        return {"shares": x.exp() / x.exp().sum(), "exp": edges.exp()}

    edges = torch.tensor([-INF, -200, -104.5, -103, -95, -87.4, -87.2, 0, 88.7, 88.8, INF, NAN])
    x = torch.tensor([-90.0, -89, -91])
    assert_each_element(shares, x, edges, units=[CPU], rtol=1e-5, atol=2e-45)


def test_exact_quotients_and_roots_are_exact():
    def whole(product, factor, square):
        return {
            "quotient": product / factor,
            "large": (product * 2.0**104) / (factor * 2.0**117),
            "small": (product * 2.0**-120) / (factor * 2.0**-120),
            "root": square.sqrt(),
        }

    numbers = torch.arange(1.0, 1001)
    assert_each_element(whole, numbers[:, None] * numbers, numbers, torch.arange(4096.0) ** 2)


def test_the_op_library_needs_neither_fma_nor_precise():
    """Many GPUs round the product inside an fma, and on Metal `precise` is very slow."""
    extended, fma, decorate, no_contraction = 12, 50, 71, 42

    def everything(x, words):
        codes = (words[:, None] >> torch.arange(0, 8, 4, dtype=torch.int32) & 15).float()
        return x.sin() / x.sqrt() % 3 - codes

    path = save(everything, (torch.rand(8, 2), torch.arange(8, dtype=torch.int32)))
    for spirv in shaders_of(path, ".spv", target="apple"):
        for opcode, operands in instructions_of(spirv):
            assert opcode != extended or operands[3] != fma
            assert opcode != decorate or operands[1] != no_contraction


def test_sines_of_large_angles():
    angles = torch.logspace(0, 6, 400)
    assert_each_element(lambda x: {"sin": x.sin(), "cos": x.cos()}, angles, atol=1e-6)


@pytest.mark.parametrize("by_driver", [True, False], ids=["by the driver", "in the shader"])
def test_halves_are_rounded_to_nearest_even(by_driver):
    target = new_path(".json")
    features = {**DEVICE["features"]}
    if not by_driver:
        del features["half_rounding"]  # as in a profile that was saved before there was one
    target.write_text(json.dumps({**DEVICE, "features": features}))
    options = {**GPU, "target": str(target)}

    # A product of halves is exact in float32, and is rounded only as it is stored.
    def products(x, factors):
        return {"products": x * factors}

    x = torch.from_numpy(np.arange(1 << 16, dtype=np.uint16).view(np.float16))
    factors = torch.tensor([[1], [1.5], [1.001], [0.3], [2**-9]], dtype=torch.float16)
    assert_each_element(products, x, factors, units=[options])
    (source,) = shaders_of(save(products, (x, factors)), target=target)
    assert (
        f"#define HALF_ROUNDING {int(features.get('half_rounding', False))}" in source.read_text()
    )


def test_long_sums():
    def statistics(x, y):
        return {
            "mean": x.mean(),
            "norm": x.norm(),
            "variance": y.var(),
            "columns": x.view(-1, 32).sum(0),
            "cumsum": x.cumsum(0)[::4099],
            "infinite": torch.where(y > 0.7, INF, y).sum(),
        }

    x = torch.full((2160 * 3840,), 0.7)
    y = x.clone()
    y[::2] = 0.9
    path, expected = save(statistics, (x, y)), statistics(x.double(), y.double())
    for options in UNITS:
        result = pumice.load(path, **options)(x, y)
        result = {name: value.double() for name, value in result.items()}
        torch.testing.assert_close(result, expected, rtol=1e-5, atol=0)


def test_sums_of_any_dynamic_length():
    def sums(x):
        return x.sum(), F.layer_norm(x, x.shape), x.cumsum(0)

    path = save(sums, (torch.rand(9),), dynamic_shapes=[{0: torch.export.Dim("n")}])
    model = pumice.load(path, **GPU)
    for length in (3, 131_072, 300_001):
        x = torch.rand(length)
        torch.testing.assert_close(tuple(model(x)), sums(x), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_deep_products(is_dynamic):
    def products(x):
        few = x.view(-1, 4).T
        return x @ x, few @ few.T, x.view(2, 1, -1) @ x.view(2, -1, 1)

    x = torch.full((4_000_012,), 0.7)
    sizes = [{0: 4 * torch.export.Dim("n", min=2)}] if is_dynamic else None
    path = save(products, (x[:40] if is_dynamic else x,), dynamic_shapes=sizes)
    for options in UNITS:
        model = pumice.load(path, **options)
        for some in (x, x[:40], x[:400_004]) if is_dynamic else (x,):
            result = [y.double() for y in model(some)]
            torch.testing.assert_close(result, products(some.double()), rtol=1e-4, atol=0)


def test_short_sums_are_not_compensated():
    # A row that is known to be long is cut into short ones, so only a dynamic one stays long.
    for sizes, calls in [(None, 0), ([{1: torch.export.Dim("n")}], 2)]:
        x = torch.zeros(2, 768)
        path = save(lambda x: F.layer_norm(x, x.shape[1:]), (x,), dynamic_shapes=sizes)
        (source,) = shaders_of(path, target="nvidia-hopper")
        assert source.read_text().count("add_compensated(total") == calls
