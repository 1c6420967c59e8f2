"""The verdicts of platforms/drivers. It runs in CI by itself, and there it should only pass."""

import copy
import json
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "platforms"))
from gpus import debian, targets  # noqa: E402

STORED = json.loads((ROOT / "src/device/targets/amd-rdna3.json").read_text())


def driver_with(version, limits=(), features=(), **fields):
    profile = copy.deepcopy(STORED) | {"driver_version": version, **fields}
    profile["limits"].update(limits)
    profile["features"].update(features)
    return profile


def test_a_target_must_equal_the_driver_that_it_was_captured_from():
    assert targets.differences(STORED, STORED) == []
    more = driver_with(STORED["driver_version"], features={"half_rounding": True})
    assert targets.differences(STORED, more) == ["features"]


def test_a_later_driver_may_offer_more_than_the_target():
    limits = {"shared_memory_bytes": 1 << 20, "binding_alignment": 1}
    later = driver_with("99.0.0", limits, {"half_rounding": True}, name="renamed")
    assert targets.differences(STORED, later) == []


def test_a_later_driver_may_not_offer_less():
    limits = {"shared_memory_bytes": 16384, "binding_alignment": 256}
    later = driver_with("99.0.0", limits, {"subgroups": False}, matrix_shapes=[], subgroup_size=8)
    expected = {*limits, "subgroups", "matrix_shapes", "subgroup_size"}
    assert set(targets.differences(STORED, later)) == expected


def test_packages_that_cannot_be_had_are_neither_a_pass_nor_a_fault(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(debian, "FOLDER", tmp_path / "packages")
    monkeypatch.setenv("DEBIAN_MIRROR", (tmp_path / "no archive").as_uri())
    for _ in range(2):  # The first attempt leaves nothing that looks finished.
        with pytest.raises(SystemExit) as ended:
            debian.unpack("mesa", "unstable", ["mesa-vulkan-drivers"])
        assert ended.value.code == 77
        assert "NOT CHECKED: cannot get mesa-vulkan-drivers" in capfd.readouterr().err
