"""The costs of a device profile, and benchmarks/fit_costs.py, which fits them."""

import importlib
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import DEVICE, GPU, check, randomize, save
from torch import nn

import pumice

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
HOPPER = json.loads((Path(__file__).parents[1] / "stored/devices_1.json").read_text())["devices"][0]


@pytest.fixture(scope="module")
def products():
    """Products of different shapes: as many as there are costs to fit, and four to hold out."""
    widths = [64, 256, 96, 512, 128, 384, 192, 320, 160, 448, 80, 640, 224, 768, 48, 288, 1024]
    return save(nn.Sequential(*map(nn.Linear, widths, widths[1:])), (torch.zeros(300, 64),))


def written(profile, path):
    path.write_text(json.dumps(profile))
    return path


def variants(path, **options):
    return [kernel["variant"] for kernel in pumice.plan(path, **options).to_dict()["kernels"]]


def test_the_costs_of_a_profile_choose_its_tiles(products, tmp_path):
    def with_costs(costs):
        target = written({**HOPPER, "costs": costs}, tmp_path / "target.json")
        return variants(products, target=target)

    usual = with_costs(DEVICE["costs"])
    assert with_costs({}) == usual
    assert with_costs({"of.a.later.release": 1}) == usual
    assert with_costs({"matmul.scalar.load": 10}) != usual


@pytest.mark.parametrize("cost", [0, -1, 1e300, "dear", None])
def test_an_impossible_cost_is_refused(cost, products, tmp_path):
    target = written({**HOPPER, "costs": {"matmul.scalar.load": cost}}, tmp_path / "target.json")
    why = "cost matmul.scalar.load is" if isinstance(cost, int | float) else "must be number"
    with pytest.raises(pumice.Error, match=f"not a device profile: .*{why}"):
        pumice.plan(products, target=target)


def test_a_device_takes_costs_only_from_a_profile_of_its_name(products, tmp_path):
    # Where compiling is slow the length of the code comes first, so few costs change a choice.
    costs = {
        "split_depth.dispatch": 1e-6,
        "split_depth.bytes_read": 1,
        "split_depth.share_bytes": 1e9,
    }

    def under(name):
        target = written({**DEVICE, "name": name, "costs": costs}, tmp_path / "target.json")
        return pumice.plan(path, **GPU, target=target).to_dict()["kernels"]

    module, x = randomize(nn.Linear(1024, 16)), torch.randn(16, 1024)
    path = save(module, (x,))
    usual = pumice.plan(path, **GPU).to_dict()["kernels"]
    assert under("another card") == usual
    assert under(DEVICE["name"])[0]["workgroups"] > usual[0]["workgroups"]
    check(module, x, units=[{**GPU, "target": tmp_path / "target.json"}])


def regrets_in(text):
    found = re.findall(r"Regret of \d+ (\S+) problems: (\S+) before, (\S+) after", text)
    return {label: (float(before), float(after)) for label, before, after in found}


def test_the_fit_recovers_the_choices_of_known_costs(products, monkeypatch, capfd):
    monkeypatch.syspath_prepend(BENCHMARKS)
    fit_costs = importlib.import_module("fit_costs")
    with fit_costs.tiles_of(products, ["--target", "adreno"]) as tiles:
        usual, everything = tiles.profile["costs"], range(len(tiles.names))
        true = {**usual, "matmul.scalar.barrier": 30, "matmul.scalar.code": 5}
        rankings = tiles.rank(true, max(tiles.counts), everything)
        # The fit sees only times, and these grow with a tile's rank under the true costs.
        times = [
            {tile: 10 + math.log1p(rank) for rank, tile in enumerate(rankings[problem])}
            for problem in everything
        ]
        tiles.time = lambda chosen: {p: times[p][tile] for p, tile in chosen.items()}
        fitted = fit_costs.fit_profile(tiles, seconds=1e6)["costs"]
    regrets = regrets_in(capfd.readouterr().out)
    assert regrets.keys() == {"fitted", "held-out"}
    assert all(before > 1.2 and after < 1.08 for before, after in regrets.values()), regrets
    assert {name.rpartition(".")[0] for name in usual if fitted[name] != usual[name]} == {
        "matmul.scalar"
    }


def fit(*arguments):
    words = [sys.executable, BENCHMARKS / "fit_costs.py", "--seconds", 0, *arguments]
    done = subprocess.run([*map(str, words)], capture_output=True, text=True)
    assert "Validation Error" not in done.stdout + done.stderr
    return done


def test_a_fit_on_the_device_gives_a_target(tmp_path):
    module, x = randomize(nn.Linear(32, 64)), torch.randn(64, 32)
    target = tmp_path / "fitted.json"
    done = fit("--model", save(module, (x,)), "-o", target, "--device", DEVICE["index"])
    assert done.returncode == 0, done.stderr
    assert min(regrets_in(done.stdout)["fitted"]) >= 1
    (profile,) = json.loads(target.read_text())["devices"]
    assert (profile["name"], profile["costs"].keys()) == (DEVICE["name"], DEVICE["costs"].keys())
    check(module, x, units=[{**GPU, "target": target}])


def test_a_fit_needs_a_device_and_something_to_rank(tmp_path):
    output, x = tmp_path / "fitted.json", torch.randn(64, 32)
    done = fit("--model", save(nn.Linear(32, 64), (x,)), "-o", output, "--target", "adreno")
    assert done.returncode == 2 and "Name a device too" in done.stderr
    done = fit("--model", save(torch.sin, (x,)), "-o", output, "--target", "adreno")
    assert done.returncode == 1 and "no cost ranks" in done.stderr
    assert not output.exists()
