"""Files that earlier releases wrote, or that their manuals showed. None of them is ever edited.

Tuning files are opened in test_tiles.py, and pickles in test_python_api.py.
"""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from support import EXAMPLES, command, command_json, save

STORED = Path(__file__).parents[1] / "stored"


def stored(name):
    return json.loads((STORED / name).read_text())


def is_within(old, new):
    """Whether `new` has all that `old` has. It may have more keys."""
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


class Masked(torch.nn.Module):
    def forward(self, input_ids, attention_mask):
        return F.gelu(input_ids.float()) * attention_mask


def test_a_suite(tmp_path):
    suite = shutil.copy(STORED / "suite_1.toml", tmp_path)
    shutil.copy(EXAMPLES / "digits.pt2", tmp_path / "resnet50.pt2")
    shutil.copy(EXAMPLES / "digit.npy", tmp_path / "cat.npy")
    ids, mask = torch.arange(8), torch.ones(8)
    shutil.copy(save(Masked(), (ids, mask)), tmp_path / "bert.pt2")
    np.save(tmp_path / "ids.npy", ids.numpy())
    np.save(tmp_path / "mask.npy", mask.numpy())

    flags = ("--counters-only", "--architecture", "nvidia-hopper,android-baseline")
    results = command_json("bench", suite, *flags)
    resnet, bert = results["models"][:2]
    options = {"precision": ["fp16"]}
    assert is_within({"name": "resnet", "margin": 0.05, "options": options}, resnet)
    options["operator_blocklist"] = ["aten.gelu"]
    assert is_within({"name": "bert", "margin": 0.03, "options": options}, bert)
    assert [each["dtype"] for each in bert["inputs"]] == ["int64", "float32"]
    assert {
        (model["architecture"], metric["metric"]): metric["baseline"]
        for model in results["expected"]["models"]
        for metric in model["metrics"]
    } == {
        ("nvidia-hopper", "dispatches"): 86,
        ("android-baseline", "cpu_ops"): 12,
        ("android-baseline", "peak_bytes"): 221_000_000,
    }


def test_results_lose_nothing_when_they_are_accepted_or_added(tmp_path):
    results, baseline, history = STORED / "results_1.json", tmp_path / "base", tmp_path / "history"
    command("compare", baseline, results, "--accept")
    assert is_within(stored("results_1.json")["models"], json.loads(baseline.read_text())["models"])
    command("history", history, "--add", results)
    assert is_within(stored("history_1.jsonl"), json.loads(history.read_text()))


def test_a_history_goes_on_in_the_same_series(tmp_path):
    history = shutil.copy(STORED / "history_1.jsonl", tmp_path)
    (series,) = command_json("history", history, "--add", STORED / "results_1.json")["series"]
    old, new = series["runs"]
    assert old == new
    assert old["commit"] == stored("history_1.jsonl")["commit"]


def test_a_device_profile_is_read_to_its_last_field():
    arguments = ("tiles", EXAMPLES / "digits.pt2", "--target", STORED / "devices_1.json")
    done = subprocess.run(["pumice", *arguments], input="", capture_output=True, text=True)
    assert is_within(stored("devices_1.json")["devices"][0], json.loads(done.stdout)["profile"])
