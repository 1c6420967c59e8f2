"""A call at unusual sizes may need another plan, which other calls never see."""

import json
import warnings

import pytest
import torch
from support import BASE_TIER, CPU, DEVICE, GPU, MIXED, assert_matches, randomize, save
from torch import nn

import pumice


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, 256), nn.ReLU(), nn.Linear(256, 2))
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        return self.layers(x) + self.total.add_(x.mean())


@pytest.fixture
def small_bindings(tmp_path):
    path = tmp_path / "small.json"
    limits = DEVICE["limits"] | {"binding_bytes": 1 << 20}
    features = DEVICE["features"] | {"device_addresses": False}
    path.write_text(json.dumps(DEVICE | {"limits": limits, "features": features}))
    return path


@pytest.mark.parametrize("units", [MIXED, GPU], ids=["falls back", "fails"])
def test_only_a_call_beyond_the_binding_range_leaves_the_gpu(units, small_bindings):
    module = randomize(Wide())
    path = save(module, (torch.randn(8, 1),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    model = pumice.load(path, **units, target=small_bindings)
    before = model.plan().to_dict()
    assert before["summary"]["cpu"] == 0
    for rows in (8, 2000, 8, 900, 2100, 2000, 8):
        x = torch.randn(rows, 1)
        if rows > 1024 and units is GPU:
            with pytest.raises(pumice.Error, match=r"gpu_only.*\n.*would bind"):
                model(x)
        else:
            with warnings.catch_warnings(action="error"), torch.no_grad():
                assert_matches(model(x), module(x))
        assert model.plan().to_dict() == before


def test_the_plan_gives_the_reason_at_sizes_that_do_not_fit(small_bindings):
    path = save(Wide(), (torch.randn(2000, 1),))
    with warnings.catch_warnings(action="error"):
        plan = pumice.load(path, **MIXED, target=small_bindings).plan()
    assert "the device's limit is 1048576" in plan.text(show_fallbacks=True)
    assert plan.to_dict()["summary"]["gpu"] > 0


def test_a_call_with_an_empty_input_keeps_low_bit_weights():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(64, 64)

        def forward(self, x, rest):
            return self.layer(x), rest * 2

    x, shapes = torch.randn(2, 64), (None, {0: torch.export.Dim("n", min=0)})
    path = save(randomize(Two()), (x, torch.randn(3)), dynamic_shapes=shapes)
    model = pumice.load(path, **GPU, weights="int4")
    assert_matches(model(x, torch.zeros(0))[0], model(x, torch.zeros(3))[0])


def test_arithmetic_on_sizes_does_not_wrap():
    def correlation(a, b):
        n = a.shape[0]
        return 1 - 6 * (a - b).square().sum() / (n * (n * n - 1)), torch.arange(n) * (n * n) // 7

    size = {0: torch.export.Dim("n")}
    path = save(correlation, (torch.randn(9), torch.randn(9)), dynamic_shapes=(size, size))
    for options in (GPU, BASE_TIER, CPU):
        model = pumice.load(path, **options)
        for n in (1000, 1500, 70_000, 12):
            ranks = torch.arange(float(n))
            assert_matches(model(ranks, ranks.flip(0)), correlation(ranks, ranks.flip(0)))


def test_arithmetic_on_python_integers_does_not_wrap():
    def stamp(y, t):
        shifted = torch.arange(t * 1000, t * 1000 + 4)
        return y + t * 1000, shifted, y.roll(t * 1001 % 4), y * (t * t % 7), y + t // 3

    y = torch.arange(4)
    path = save(stamp, (y, 5), dynamic_shapes=(None, torch.export.Dim.DYNAMIC))
    model = pumice.load(path, **GPU)
    for t in (7, 1_700_000_001, 2**31 - 1, 6):
        assert_matches(model(y, t), stamp(y, t))


def test_arithmetic_beyond_64_bits_is_refused():
    shapes = ({0: torch.export.Dim("n")},)
    path = save(lambda x: x / x.shape[0] ** 4, (torch.ones(9),), dynamic_shapes=shapes)
    model = pumice.load(path, **MIXED)
    assert_matches(model(torch.ones(50_000)) * 50_000.0**4, torch.ones(50_000))
    with pytest.raises(pumice.Error, match="overflows"):
        model(torch.ones(60_000))


def test_a_static_range_beyond_32_bits():
    def steps(x):
        return x + torch.arange(-(2**40), 2**40, 2**39)

    x = torch.arange(4)
    assert_matches(pumice.load(save(steps, (x,)), **GPU)(x), steps(x))
