"""The tiles that real GPUs run. A software driver would otherwise only get the shortest."""

import copy
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    DEVICE,
    FP16,
    FRAGMENTS,
    GPU,
    STAGED,
    as_module,
    assert_matches,
    check,
    command,
    kernels_of,
    new_path,
    randomize,
    save,
    tolerance_for,
)
from torch import nn

from pumice.sweep._packed import round_weights

STORED = Path(__file__).parents[1] / "stored"
SAMPLE = 24 if os.environ.get("PUMICE_TEST_FULL") else 3
each_choice = pytest.mark.parametrize(
    "choice", [pytest.param("targets", marks=pytest.mark.slow), SAMPLE]
)
# With few registers, as on Intel, Adreno and Apple GPUs, the kernels' loops differ too.
LEAN = new_path(".json")
PROFILE = json.loads(Path(STAGED["target"]).read_text())
LEAN.write_text(json.dumps(PROFILE | {"core": {"thread_registers": 96}}))
TIERS = {"shared": GPU, "staged": STAGED, "fragments": FRAGMENTS, "lean": FP16 | {"target": LEAN}}


def run_with(choice, module, inputs, options, folder, reference=None):
    """Checks every round, and gives the widths of store and the variants that ran."""
    for i, x in enumerate(inputs):
        np.save(folder / f"input_{i}.npy", x.numpy())
    words = [word for pair in options.items() for word in pair]
    words = ["pumice_run_tiles", save(module, inputs), folder, choice, *words]
    done = subprocess.run([*map(str, words)], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "") and "Validation" not in done.stdout, done
    with torch.no_grad():
        expected = as_module(reference or module)(*inputs)
    rounds = done.stdout.splitlines()
    for index, tiles in enumerate(rounds):
        for i, wanted in enumerate(expected):
            try:
                result = np.load(folder / f"output_{index}_{i}.npy")
                assert_matches(result, wanted, tolerance_for(options))
            except AssertionError as error:
                error.add_note(f"output {i}, with {tiles}")
                raise
    return {tuple(kernel.split(" ", 1)) for tiles in rounds for kernel in tiles.split(",")}


class Layers(nn.Sequential):
    def forward(self, x):
        return (super().forward(x),)


class Widths(nn.Module):
    """Products that store 8, 4, 2 and 1 columns at once, over several ragged tiles and steps."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(200, 136)
        self.others = nn.ModuleList(nn.Linear(136, width) for width in (36, 18, 35))

    def forward(self, x):
        hidden = self.first(x).relu()
        # As the first's store is a half, it has 8 lanes on every tier.
        return [layer(hidden) * 2 for layer in self.others]


@each_choice
@pytest.mark.parametrize("tier", TIERS)
def test_products(tier, choice, tmp_path):
    options = {**FP16, "target": "intel-xe"} if tier == "shared" else TIERS[tier]
    ran = run_with(choice, randomize(Widths()), [torch.randn(133, 200)], options, tmp_path)
    assert {lanes for lanes, _ in ran} == {"8", "4", "2", "1"}
    assert len({variant for _, variant in ran}) > 3
    if tier != "shared" and DEVICE["features"]["cooperative_matrix"]:
        assert all("cooperative" in variant for _, variant in ran)
        assert all(("in registers" in variant) == (tier == "fragments") for _, variant in ran)


class Epilogues(Widths):
    """Long ones are loops."""

    def forward(self, x):
        hidden = F.gelu(self.first(x))
        return [
            F.silu(layer(hidden)) * hidden[:, : layer.out_features].tanh() for layer in self.others
        ]


@pytest.mark.parametrize("module", [Widths, Epilogues])
def test_products_that_share_their_rows(module, tmp_path):
    ran = run_with("shared", randomize(module()), [torch.randn(133, 200)], FRAGMENTS, tmp_path)
    assert {lanes for lanes, _ in ran} == {"8", "4", "2", "1"}
    assert len(ran) > 4 and all("via shared" in variant for _, variant in ran)


def test_a_long_epilogue_is_a_loop(tmp_path):
    path = save(nn.Sequential(nn.Linear(768, 3072), nn.GELU()), (torch.empty(4096, 768),))
    command("plan", path, "--shaders", tmp_path, target="nvidia-hopper", precision="fp16")
    assert "#define ROLLS_EPILOGUE 1\n" in (tmp_path / "0.comp").read_text()


@pytest.mark.parametrize("choice", [SAMPLE, "shared"])
@pytest.mark.parametrize("weights", ["int4", "int8"])
def test_codes_become_halves(weights, choice, tmp_path):
    module = randomize(
        Layers(nn.Linear(208, 144), nn.ReLU(), nn.Linear(144, 600), nn.ReLU(), nn.Linear(600, 36))
    )
    inputs, options = [torch.randn(133, 208)], FRAGMENTS | {"weights": weights}
    path, rounded = save(module, inputs), copy.deepcopy(module)
    assert round_weights(rounded, path, weights=weights)
    assert [
        k["problem"].endswith("codes")
        for k in kernels_of(path, **options)
        if "matmul" in k["variant"]
    ] == [True, True, False]
    run_with(choice, module, inputs, options, tmp_path, reference=rounded)


@pytest.mark.parametrize("weights", ["int4", "int8"])
def test_one_row_times_codes(weights, tmp_path):
    module = randomize(
        Layers(nn.RMSNorm(1120), nn.Linear(1120, 144), nn.ReLU(), nn.Linear(144, 37))
    )
    inputs, options = [torch.randn(1, 1120)], FRAGMENTS | {"weights": weights}
    rounded = copy.deepcopy(module)
    assert round_weights(rounded, save(module, inputs), weights=weights)
    ran = run_with(SAMPLE, module, inputs, options, tmp_path, reference=rounded)
    assert len(ran) > 2 and all(re.fullmatch("matmul vector .* in registers", v) for _, v in ran)


@pytest.mark.parametrize("tier", ["staged", "fragments"])
def test_products_with_sequels(tier, tmp_path):
    module = Layers(
        *(nn.Conv2d(72, 40, 1), nn.Conv2d(40, 40, 3, groups=40), nn.Tanh()),
        *(nn.Conv2d(40, 56, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Conv2d(56, 40, 1)),
    )
    ran = run_with(SAMPLE, randomize(module), [torch.randn(1, 72, 9, 7)], TIERS[tier], tmp_path)
    assert sum(variant.endswith("then rows") for _, variant in ran) > 2


def test_products_in_registers():
    options = {**GPU, "target": "mali"}
    path = check(randomize(Widths()), torch.randn(37, 200), units=[options])
    assert {kernel["variant"] for kernel in kernels_of(path, **options)} == {
        "matmul registers 32x64x4"
    }


@each_choice
@pytest.mark.parametrize("tier", TIERS)
def test_attention(tier, choice, tmp_path):
    def attend(q, k, wide, even, odd, bias):
        attention = F.scaled_dot_product_attention
        return (
            attention(q, k, wide),
            attention(q, k, even, bias),
            attention(q, k, odd, is_causal=True),
        )

    inputs = [torch.randn(1, *s) for s in [(70, 32), (150, 32), (150, 32), (150, 6), (150, 5)]]
    ran = run_with(choice, attend, [*inputs, torch.randn(70, 150)], TIERS[tier], tmp_path)
    assert {lanes for lanes, _ in ran} == {"4", "2", "1"}
    assert all(variant.startswith("attention") for _, variant in ran)
    assert len({variant for _, variant in ran}) > 1


def test_attention_that_shares_keys_and_values(tmp_path):
    def attend(q, k, wide, odd, bias):
        attention = F.scaled_dot_product_attention
        return attention(q, k, wide, bias), attention(q, k, odd, is_causal=True)

    inputs = [torch.randn(1, *s) for s in [(140, 40), (150, 40), (150, 44), (150, 5)]]
    ran = run_with("shared", attend, [*inputs, torch.randn(140, 150)], FRAGMENTS, tmp_path)
    assert len(ran) > 2 and all("via shared" in variant for _, variant in ran)


@pytest.mark.parametrize("options", [GPU, FP16], ids=["fp32", "fp16"])
def test_more_threads_than_keys_share_a_wide_head(options, tmp_path):
    def attend(q, k, v, bias):
        attention = F.scaled_dot_product_attention
        return attention(q, k, v, bias), attention(q, v, k, is_causal=True)

    inputs = [torch.randn(1, length, 164) for length in (21, 70, 70)] + [torch.randn(21, 70)]
    target = tmp_path / "target.json"
    target.write_text(json.dumps(PROFILE | {"core": {"thread_registers": 64}}))
    options = options | {"target": target}
    command("plan", check(attend, *inputs, units=[options]), "--shaders", tmp_path, **options)
    for shader in ("0.comp", "1.comp"):
        sizes = dict(re.findall(r"#define (\w+) (\d+)\n", (tmp_path / shader).read_text()))
        assert int(sizes["TILE_COLUMNS"]) * int(sizes["OPERAND_LANES"]) > int(sizes["TILE_DEPTH"])


class Rows(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(600, width) for width in (300, 70, 35))

    def forward(self, row, wide, odd):
        products = [layer(row) * 2 for layer in self.layers]
        return *products, F.layer_norm(wide, (600,)), odd.softmax(-1), wide.amax(0), odd.sum(0)


@each_choice
def test_few_rows_and_reductions(choice, tmp_path):
    inputs = torch.randn(2, 600), torch.randn(150, 600), torch.randn(37, 301)
    ran = run_with(choice, randomize(Rows()), inputs, GPU, tmp_path)
    for kind in ("matmul vector", "rows"):
        assert len({variant for _, variant in ran if variant.startswith(kind)}) > 1


def two_layers():
    return randomize(nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)))


def test_kernels_of_one_shape_share_a_tile_only_if_they_store_alike(tmp_path):
    module = randomize(nn.Sequential(nn.Linear(768, 768), nn.ReLU(), nn.Linear(768, 768)))
    path = save(module, (torch.empty(4096, 768),))
    command("plan", path, "--shaders", tmp_path, target="nvidia-hopper", precision="fp16")
    first, second = ((tmp_path / f"{i}.comp").read_text() for i in (0, 1))
    assert "#define LANES 8\n" in first and "#define LANES 4\n" in second
    assert (
        len({k["problem"] for k in kernels_of(path, target="nvidia-hopper", precision="fp16")}) == 2
    )


def test_low_bit_weights_are_tuned_apart():
    path = save(two_layers(), (torch.randn(1, 32),))
    plain, low_bit = (kernels_of(path, **FP16, weights=w)[0]["problem"] for w in ("model", "int4"))
    assert plain != low_bit


def with_this_device(tiles, path):
    key = f"{DEVICE['name']}, {DEVICE['driver']} {DEVICE['driver_version']}"
    path.write_text(json.dumps({"format_version": 1, "devices": {key: tiles}}))
    return path


def test_a_tuned_tile_is_passed_over_by_a_kernel_that_it_does_not_fit(tmp_path):
    tile = {
        "threads": 32,
        "rows": 16,
        "columns": 16,
        "depth": 32,
        "passes": 0,
        "in_fragments": True,
    }
    tiles = {"matmul cooperative 1x32x32x32x1 gathers 0": tile}
    options = {**FRAGMENTS, "tuning": with_this_device(tiles, tmp_path / "tuning.json")}
    path = check(two_layers(), torch.randn(32, 32), units=[options])
    tuned = [kernel["rule"] == "tuned on this device" for kernel in kernels_of(path, **options)]
    assert tuned == [False, DEVICE["features"]["cooperative_matrix"]]


def test_tuning_files_and_device_profiles_of_version_1_are_used_and_kept(tmp_path):
    stored = {"target": STORED / "devices_1.json", "tuning": STORED / "tuning_1.json"}
    module = nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768))
    kernels = kernels_of(save(module, (torch.empty(197, 768),)), precision="fp16", **stored)
    assert "in registers" in kernels[0]["variant"]
    assert "tuned on this device" in [kernel["rule"] for kernel in kernels]

    tuning = Path(shutil.copy(stored["tuning"], tmp_path))
    path = check(two_layers(), torch.randn(64, 32), units=[{**FP16, **stored}])
    command("tune", path, "--budget", 0.1, **GPU, tuning=tuning)
    before, after = (json.loads(file.read_text())["devices"] for file in (stored["tuning"], tuning))
    assert all(tiles.items() <= after[device].items() for device, tiles in before.items())
