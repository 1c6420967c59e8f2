"""Models that are saved in bfloat16, and `precision="bf16"`."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, FRAGMENTS, GPU, command, command_json, new_path, randomize, save
from torch import nn

import pumice

pytestmark = pytest.mark.filterwarnings("ignore:.*no matrix units for bfloat16")


def within(profile, has_units):
    path = new_path(".json")
    path.write_text(
        json.dumps(profile | {"features": profile["features"] | {"bfloat16_matrices": has_units}})
    )
    return GPU | {"target": path}


# Where the device has none, they are emulated.
ON_UNITS = within(
    json.loads(Path(FRAGMENTS["target"]).read_text()) if "target" in FRAGMENTS else DEVICE, True
)
OFF_UNITS = within(DEVICE, False)
TIERS = {"units": ON_UNITS, "none": OFF_UNITS, "base": GPU | {"target": "android-baseline"}}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.join, self.norm = nn.Linear(32, 96), nn.Linear(32, 32), nn.LayerNorm(32)

    def forward(self, x):
        q, k, v = self.project(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return self.join(F.gelu(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)))


def error_of(result, expected):
    return float((result.float() - expected).norm() / expected.norm())


def products_of(model):
    variants = [kernel["variant"] for kernel in model.plan().to_dict()["kernels"]]
    return [variant for variant in variants if variant.startswith(("matmul", "attention"))]


@pytest.mark.parametrize("tier", TIERS)
@torch.no_grad()
def test_the_option_is_as_close_as_autocast(tier):
    block, x = randomize(Block()), torch.randn(1, 21, 32)
    model = pumice.load(save(block, (x,)), precision="bf16", **TIERS[tier])
    expected = block(x)
    with torch.autocast("cpu", torch.bfloat16):
        limit = 2 * error_of(block(x), expected)
    assert model(x).dtype == torch.float32
    assert limit / 10 < error_of(model(x), expected) < limit
    assert ["cooperative" in variant for variant in products_of(model)] == [tier == "units"] * 3


@pytest.mark.parametrize("tier", TIERS)
@torch.no_grad()
def test_a_model_that_is_saved_so(tier):
    block, x = randomize(Block()).bfloat16(), torch.randn(1, 21, 32).bfloat16()
    model = pumice.load(save(block, (x,)), **TIERS[tier])
    eager, expected = block(x), block.float()(x.float())
    assert error_of(model(x), expected) < 2 * error_of(eager, expected)
    assert ["cooperative" in variant for variant in products_of(model)] == [tier == "units"] * 3


@pytest.mark.filterwarnings("error:.*float32")
@torch.no_grad()
def test_it_has_the_range_of_float32():
    layers = randomize(nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 16)))
    x = torch.randn(9, 32) * 1e15
    model = pumice.load(save(layers, (x,)), precision="bf16", **ON_UNITS)
    assert error_of(model(x), layers(x)) < 1e-2
    assert all("cooperative" in variant for variant in products_of(model))


@torch.no_grad()
def test_fp32_paths_keep_float32():
    layers, x = randomize(nn.Sequential(nn.Linear(32, 32))), torch.randn(9, 32)
    model = pumice.load(save(layers, (x,)), precision="bf16", fp32_paths=["0"], **ON_UNITS)
    assert error_of(model(x), layers(x)) < 1e-6


def test_a_device_without_the_units_says_what_it_uses():
    path = save(randomize(Block()), (torch.randn(1, 21, 32),))
    with pytest.warns(UserWarning, match="no matrix units for bfloat16.*multiply in float32"):
        pumice.load(path, precision="bf16", **OFF_UNITS)
    report = command_json("check", path, precision="bf16", **OFF_UNITS)
    assert report["tolerance"] == 0.08
    saved = save(nn.Linear(32, 32).bfloat16(), (torch.randn(21, 32).bfloat16(),))
    assert (
        "in float32 for lack of bfloat16"
        in command("plan", saved, "--show-ops", **OFF_UNITS).stdout
    )


def test_a_target_with_the_units_compiles_its_shaders(tmp_path):
    path = save(randomize(Block()), (torch.randn(1, 21, 32),))
    profile = json.loads(
        (Path(__file__).parents[2] / "src/device/targets/nvidia-hopper.json").read_text()
    )
    for has_registers in (True, False):
        profile["features"]["matrix_registers"] = has_registers
        (tmp_path / "target.json").write_text(json.dumps(profile))
        plan = command_json(
            "plan", path, "--shaders", tmp_path, target=tmp_path / "target.json", precision="bf16"
        )
        assert plan["precision"] == "bf16"
        assert sum("GL_EXT_bfloat16" in file.read_text() for file in tmp_path.glob("*.comp")) == 3
