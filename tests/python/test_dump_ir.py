"""`pumice plan --dump-ir DIR` writes a text file for each stage, named in order."""

import re
from pathlib import Path

import pytest
import torch
from support import command, command_json, save
from torch import nn

ROOT = Path(__file__).parents[2]
HOPPER = {"target": "nvidia-hopper"}


@pytest.fixture(scope="module")
def path():
    layers = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Linear(6, 8))
    return save(layers, (torch.randn(1, 8, 8, 8),))


def stages_in(folder):
    """Pairs of a name and a text."""
    files = sorted(folder.iterdir())
    assert [file.name[:4] for file in files] == [f"{index:03}-" for index in range(len(files))]
    return [(file.name[4:].removesuffix(".txt"), file.read_text()) for file in files]


def test_every_pass_has_a_file_that_shows_what_it_did(path, tmp_path):
    options = {**HOPPER, "precision": "fp16", "weights": "int8"}
    plan = command_json("plan", path, "--dump-ir", tmp_path / "ir", **options)
    assert plan == command_json("plan", path, **options)

    pipeline = (ROOT / "src/compiler/passes/pipeline.cpp").read_text()
    passes = re.findall(r'(?m)^ +\{"(\w+)",', pipeline.split("optimize_for_cpu")[0])
    names, texts = zip(*stages_in(tmp_path / "ir"), strict=True)
    assert names == ("source", "lowered", *passes, "kernels")
    assert "aten.conv2d.default" in texts[0]
    for word, last in (
        ("= convolution", "expand_convolutions"),
        ("multiplies halves", "choose_half_storage"),
    ):
        before, after = texts[names.index(last) - 1 : names.index(last) + 1]
        assert (word in before) != (word in after)
    assert len(re.findall(r"(?m)^kernel \S+ for %", texts[-1])) == len(plan["kernels"]) > 1


def test_a_shorter_dump_replaces_a_longer_one_and_nothing_else(path, tmp_path):
    command("plan", path, "--dump-ir", tmp_path, **HOPPER)
    (tmp_path / "notes.txt").write_text("mine")
    command("plan", path, "--dump-ir", tmp_path, device="cpu")
    assert (tmp_path / "notes.txt").read_text() == "mine"
    (tmp_path / "notes.txt").unlink()
    names = [name for name, _ in stages_in(tmp_path)]
    assert names[:3] == ["source", "lowered", "group_products"] and "sink_views" not in names


def test_each_method_has_its_stages(tmp_path):
    command("plan", ROOT / "tests/pte/signatures/tally.pte", "--dump-ir", tmp_path, **HOPPER)
    lowered = [text for name, text in stages_in(tmp_path) if name == "lowered"]
    assert ["= add " in text for text in lowered] == [True, False]
