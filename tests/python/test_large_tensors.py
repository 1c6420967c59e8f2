"""Tensors above the binding range, and arenas above the largest allocation."""

import json

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, GPU, MIXED, assert_matches, check, command_json, randomize, save
from torch import nn

import pumice


@pytest.fixture
def target(tmp_path):
    """This device, with other limits and tiers."""

    def write(features=(), **limits):
        changed = {
            "limits": DEVICE["limits"] | limits,
            "features": DEVICE["features"] | dict(features),
        }
        path = tmp_path / "target.json"
        path.write_text(json.dumps(DEVICE | changed))
        return path

    return write


class Assorted(nn.Module):
    """Each template, stores of every width, and atomics."""

    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv1d(32, 32, 3, padding=1), nn.LayerNorm(32)
        self.head = nn.Linear(4 * 41 * 32, 2)

    def forward(self, x, keys):
        x = self.norm(self.convolution(x).transpose(1, 2))
        x = F.scaled_dot_product_attention(x, x, x)
        totals = torch.zeros_like(x).scatter_add(1, keys % 41, x)
        ordered = torch.bucketize(keys.argsort(dim=1, stable=True), keys.flatten().sort().values)
        return x.cumsum(2), totals, ordered, keys.transpose(0, 2) > 9, self.head(x.reshape(1, -1))


@pytest.mark.parametrize(
    ("precision", "features", "limits"),
    [
        ("model", {}, {}),
        ("fp16", {}, {}),
        ("fp16", {"narrow_storage": False, "cooperative_matrix": False}, {"storage_buffers": 4}),
    ],
    ids=["fp32", "fp16", "few bindings"],
)
def test_every_template_reaches_tensors_by_address(precision, features, limits, target, tmp_path):
    inputs = torch.randn(4, 32, 41), torch.randint(0, 1000, (4, 41, 32))
    small = target(features, binding_bytes=4096, **limits)
    options = {**GPU, "precision": precision, "target": small}
    path = check(randomize(Assorted()), *inputs, units=[options])
    kernels = command_json("plan", path, "--shaders", tmp_path, **options)["kernels"]
    by_address = {
        kernel["problem"].split()[0]
        for kernel in kernels
        if "address_of(low" in (tmp_path / f"{kernel['id']}.comp").read_text()
    }
    assert by_address == {
        "rows",
        "matmul",
        "matrix-vector",
        "attention",
        "scan",
        "sort",
        "merge",
        "search",
    }


@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_every_template_does_without_bindings(precision, tmp_path):
    inputs = torch.randn(4, 32, 41), torch.randint(0, 1000, (4, 41, 32))
    target = tmp_path / "target.json"
    target.write_text(json.dumps(DEVICE | {"tuning": {"prefers_addresses": True}}))
    options = {**GPU, "precision": precision, "target": target}
    path = check(randomize(Assorted()), *inputs, units=[options])
    assert command_json("plan", path, "--shaders", tmp_path, **options)["kernels"]
    assert not any("binding =" in shader.read_text() for shader in tmp_path.glob("*.comp"))


def test_calls_on_both_sides_of_the_binding_range(target):
    module = randomize(nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 2)))
    path = save(module, (torch.randn(8, 8),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    model = pumice.load(path, **GPU, target=target(binding_bytes=1 << 20))
    for rows in (8, 2000, 900, 40_000, 2100, 8):
        x = torch.randn(rows, 8)
        assert_matches(model(x), module(x).detach())


class Decoder(nn.Module):
    """The last stage of a diffusion model's decoder."""

    def __init__(self):
        super().__init__()
        self.up, self.skip = nn.Conv2d(256, 256, 3, padding=1), nn.Conv2d(256, 128, 1)
        self.block = nn.Sequential(nn.GroupNorm(32, 256), nn.SiLU(), nn.Conv2d(256, 128, 3, 1, 1))
        self.out = nn.Sequential(nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 3, 3, 1, 1))

    def forward(self, x):
        x = self.up(F.interpolate(x, scale_factor=2))
        return self.out(self.skip(x) + self.block(x))


@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_a_large_image_decoder_is_planned_whole_for_a_phone(precision, tmp_path):
    program = torch.export.export(Decoder(), (torch.empty(1, 256, 512, 512),))
    program.example_inputs = None
    torch.export.save(program, path := tmp_path / "decoder.pt2")
    plan = pumice.plan(path, target="adreno", precision=precision).to_dict()
    assert plan["summary"]["cpu"] == 0
    assert not any("plainer" in op["reason"] for op in plan["ops"])


def sums_of_sums(x):
    a = (x[:, None] * x).cumsum(1)
    b = a.cumsum(1)
    return (a * b * b.cumsum(1)).sum(1), a, b


def test_activations_and_transfers_above_the_largest_allocation(target):
    options = {**GPU, "target": target(allocation_bytes=200_000)}
    path = check(sums_of_sums, torch.rand(200), units=[options])
    assert pumice.plan(path, **options).to_dict()["summary"]["activation_bytes"] > 2 * 200_000
    assert command_json("check", path, **options)["passed"]


def test_allocations_are_added_and_grown_between_calls(target):
    path = save(sums_of_sums, (torch.rand(20),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    model = pumice.load(path, **GPU, target=target(allocation_bytes=200_000))
    for size in (20, 150, 20, 200, 150, 100, 20):
        x = torch.rand(size)
        assert_matches(model(x), sums_of_sums(x))


class Totals(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("first", "second"):
            self.register_buffer(name, torch.zeros(200, 200))

    def forward(self, x):
        return (self.first.add_(x) * self.second.sub_(x)).sum(1)


@pytest.mark.parametrize(("limit", "fits"), [(200_000, True), (100_000, False)])
def test_state_above_the_largest_allocation(limit, fits, target):
    module, x = Totals(), torch.rand(200)
    model = pumice.load(save(module, (x,)), **MIXED, target=target(allocation_bytes=limit))
    for _ in range(3):
        assert_matches(model(x), module(x))
    reason = "the device's largest allocation is 100000"
    assert (reason not in model.plan().text(show_fallbacks=True)) == fits
    assert (model.plan().to_dict()["summary"]["cpu"] == 0) == fits
