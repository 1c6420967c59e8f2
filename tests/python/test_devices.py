"""Targets, the base tier's limits, and tuning."""

import json
import re
import subprocess

import pytest
import torch
import torch.nn.functional as F
from support import BASE_TIER, DEVICE, EXAMPLES, GPU, check, command, command_json, randomize, save
from torch import nn

import pumice

DIGITS = EXAMPLES / "digits.pt2"
TARGETS = ["android-baseline", "adreno", "mali", "nvidia-hopper", "amd-rdna3", "intel-xe", "apple"]
BUILD_LACKS_MATRICES = any("this build" in note for note in DEVICE["notes"])


class EveryTemplate(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(50, 24), nn.LayerNorm(24)
        self.convolution = nn.Conv1d(24, 24, 3, padding=1)
        self.depthwise = nn.Conv1d(24, 24, 3, groups=24)

    def forward(self, ids):
        x = self.norm(self.table(ids))
        x = F.scaled_dot_product_attention(x, x, x, ids[:, None] > 3)
        x = self.depthwise(self.convolution(x.transpose(1, 2)).relu())
        return x.cumsum(2), x > 0, ids.argsort(dim=1, stable=True)


@pytest.fixture(scope="module")
def every_template():
    module, ids = randomize(EveryTemplate()), torch.randint(0, 50, (2, 21))
    return module, ids, save(module, (ids,))


@pytest.mark.parametrize("target", TARGETS)
def test_every_targets_kernels_compile_and_validate(every_template, target, tmp_path):
    # A glslang that predates cooperative matrices compiles these targets in float32 only.
    too_old = BUILD_LACKS_MATRICES and target in ("nvidia-hopper", "amd-rdna3")
    for precision in ["model"] if too_old else ["model", "fp16"]:
        folder = tmp_path / precision
        plan = command_json(
            "plan", every_template[2], "--shaders", folder, target=target, precision=precision
        )
        assert plan["summary"]["cpu"] == 0
        for kernel in plan["kernels"]:
            version = "1.3" if "cooperative" in kernel["variant"] else "1.1"
            flags = ["--target-env", f"vulkan{version}"]
            subprocess.run(["spirv-val", *flags, folder / f"{kernel['id']}.spv"], check=True)


def test_malis_products_use_no_shared_memory(every_template, tmp_path):
    module, ids, _ = every_template
    check(lambda ids: module(ids)[0], ids, units=[{**GPU, "target": "mali"}])
    plan = command_json("plan", every_template[2], "--shaders", tmp_path, target="mali")
    (kernel,) = (kernel for kernel in plan["kernels"] if "matmul" in kernel["variant"])
    assert "registers" in kernel["variant"]
    assert "\nshared " not in (tmp_path / f"{kernel['id']}.comp").read_text()


def test_a_saved_profile_is_a_target(tmp_path):
    document = command_json("devices")
    document["devices"] = [DEVICE]
    (tmp_path / "device.json").write_text("\ufeff" + json.dumps(document))
    assert command_json("plan", DIGITS, target=tmp_path / "device.json") == command_json(
        "plan", DIGITS, **GPU
    )
    (tmp_path / "device.json").write_text('{"limits": {"storage_buffers": 0}}')
    assert (
        "below what Vulkan"
        in command("plan", DIGITS, status=2, target=tmp_path / "device.json").stderr
    )


def test_weights_above_the_binding_range():
    class Large(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(66_000, 512), nn.Linear(512, 66_000)
            self.head.weight = self.table.weight

        def forward(self, ids):
            return self.head(self.table(ids))

    path = check(Large(), torch.tensor([0, 65_999, 33_000, 32_999]), units=[BASE_TIER])
    with pytest.raises(pumice.Error, match="index 66000 is out of range for a size of 66000"):
        pumice.load(path, **BASE_TIER)(torch.tensor([0, 1, 2, 66_000]))
    path.unlink()


def test_a_grid_above_the_limit():
    path = check(lambda x: x + 1, torch.randn(2901, 2901), units=[BASE_TIER])
    assert pumice.plan(path, **BASE_TIER).to_dict()["kernels"][0]["workgroups"] > 65_535


def test_a_concat_of_32_inputs_with_four_bindings():
    check(
        lambda *parts: torch.cat(parts, 1),
        *(torch.randn(1, 3, 5) for _ in range(32)),
        units=[BASE_TIER],
    )


def tiles_tried(done):
    return int(re.match(r"Tried (\d+) tiles", done.stdout)[1])


def test_tuning_keeps_to_its_budget(tmp_path):
    path = save(nn.Linear(32, 64), (torch.randn(64, 32),))
    options = {**GPU, "tuning": tmp_path / "tuning.json"}
    assert tiles_tried(command("tune", path, "--budget", 0, **options)) == 0
    # This product has many more tiles than fit the budget, since each is warmed up for 30 ms.
    # A slow machine only tries fewer.
    assert tiles_tried(command("tune", path, "--budget", 1, **options)) <= 1 / 0.03 + 1


def test_tuning_leaves_other_devices_alone(tmp_path):
    path = save(lambda x: x.softmax(1), (torch.randn(8, 12),))  # which has few tiles to try
    file = tmp_path / "tuning.json"
    other = {"another card, driver 1.0": {"rows 1x1x1x1x1": {"threads": 64}}}
    file.write_text(json.dumps({"format_version": 1, "devices": other}))
    done = command("tune", path, "--budget", 600, tuning=file, **GPU)
    assert tiles_tried(done) > 0 and "tiles tried" in done.stderr
    assert "wrong result" not in done.stdout
    assert json.loads(file.read_text())["devices"].items() >= other.items()
    command("check", path, tuning=file, **GPU)
    file.write_text("{")
    assert "not a tuning file" in command("tune", DIGITS, status=2, tuning=file, **GPU).stderr
    assert file.read_text() == "{"


def test_a_tuning_file_chooses_tiles_that_fit_and_no_others(tmp_path):
    layer, x = nn.Linear(200, 40), torch.randn(70, 200)
    tile = {
        "threads": 128,
        "rows": 32,
        "columns": 32,
        "depth": 32,
        "row_units": 8,
        "column_units": 4,
        "depth_units": 4,
        "prefetch": 2,
        "copies": 1,
        "passes": 2,
    }
    key = f"{DEVICE['name']}, {DEVICE['driver']} {DEVICE['driver_version']}"
    for entry, is_used in [(tile, True), (tile | {"threads": 96}, False)]:
        tiles = {"matmul 1x70x40x200x1 gathers 0": entry}
        (tmp_path / "t.json").write_text(json.dumps({"format_version": 1, "devices": {key: tiles}}))
        options = {**BASE_TIER, "tuning": tmp_path / "t.json"}
        (kernel,) = pumice.plan(check(layer, x, units=[options]), **options).to_dict()["kernels"]
        assert (kernel["rule"] == "tuned on this device") == is_used
