"""`python -m pumice.sweep`, and the comparison that it shares with these tests."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import DEVICE, GPU, assert_matches, command, command_json, save

import pumice
from pumice.sweep.__main__ import main
from pumice.sweep._blocks import FAMILIES, make_block
from pumice.sweep._forms import RUNS_PER_BLOCK, TARGETS

SMALL = ["--small", "--device", DEVICE["index"], "--jobs", 1]

# Workers import the main script, so its faults are theirs too.
PLANTED = """
import os, sys, warnings
import pumice
from pumice.sweep.__main__ import main
from pumice.sweep._forms import forms_for

load, call = pumice.load, pumice.Model.__call__
forms = [form.options for form in forms_for(3, False)]

def load_with_a_fault(path, device, **options):
    form = forms.index(options) if options in forms else None
    if form == 3:
        os._exit(7)
    if form == 4:
        warnings.warn("a planted note")
    if form == 5:
        options["operator_blocklist"] = ["aten.layer_norm", "aten.rms_norm"]
    if form == 6:
        options["precision"] = "fp3"
    model = load(path, device=device, **options)
    model.is_wrong = form == 1
    return model

def call_with_a_fault(model, *inputs):
    results = call(model, *inputs)
    if model.is_wrong:
        (results[0] if isinstance(results, tuple) else results)[-1, -1] += 1
    return results

pumice.load, pumice.Model.__call__ = load_with_a_fault, call_with_a_fault
if __name__ == "__main__":
    sys.exit(main())
"""


def sweep(*arguments, status=0, program=("-m", "pumice.sweep"), **environment):
    words = [sys.executable, *program, *map(str, arguments)]
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | environment)
    assert "Validation Error" not in done.stdout + done.stderr, done.stdout[:4000]
    assert done.returncode == status, done.stdout + done.stderr
    return done


@pytest.mark.slow
def test_small_blocks_pass():
    done = sweep(*SMALL, "--first-seed", 23, "--blocks", 2)
    assert f"{2 * RUNS_PER_BLOCK} runs of 2 blocks" in done.stdout
    assert "0 wrong, 0 failed otherwise. 0 fell back" in done.stdout
    for word in ("fp32", "fp16", "float16", "int8", "int4", "matmul", "rows"):
        assert word in done.stdout
    assert DEVICE["name"] in done.stderr


@pytest.mark.slow
def test_each_kind_of_failure_is_reported_with_its_seed(tmp_path):
    (tmp_path / "planted.py").write_text(PLANTED)
    printed = sweep(*SMALL, "--seed", 3, status=1, program=[tmp_path / "planted.py"]).stdout
    failures = [part for part in printed.split("\n\n") if "To repeat" in part]
    causes = ["1 of .* are far off", "died with status 7", "planted note", "on the CPU", "fp3"]
    repeat = f"python -m pumice.sweep --small --device {DEVICE['index']} --seed 3"
    for failure, cause in zip(failures, causes, strict=True):
        assert re.search(cause, failure) and failure.endswith(repeat)
        assert make_block(3, is_small=True).description in failure
    assert failures[0].startswith("WRONG: seed 3, fp16")
    assert f"{RUNS_PER_BLOCK} runs of 1 block" in printed
    assert "1 wrong, 4 failed otherwise" in printed


def test_no_gpu_is_not_a_pass():
    done = sweep("--blocks", 1, status=3, VK_DRIVER_FILES="none", VK_ICD_FILENAMES="none")
    assert "no GPU" in done.stderr and not done.stdout


def test_no_run_is_not_a_pass(monkeypatch, capfd):
    monkeypatch.setattr("pumice.sweep._sweep.run_blocks", lambda *arguments: iter(()))
    assert main(["--seconds", "1"]) == 1
    assert "nothing was judged" in capfd.readouterr().err


def test_a_bad_count_is_refused():
    assert "above 0" in sweep("--blocks", 0, status=2).stderr


def test_a_seed_always_gives_the_same_block():
    def contents(block):
        return [*block.module.state_dict().values(), *(x for call in block.calls for x in call)]

    seeds = range(len(FAMILIES) + 1)
    blocks = [make_block(seed, is_small=True) for seed in seeds]
    assert len({block.description for block in blocks}) == len(blocks)
    for seed in reversed(seeds):
        again = make_block(seed, is_small=True)
        assert again.description == blocks[seed].description
        assert all(map(torch.equal, contents(again), contents(blocks[seed])))


def test_every_built_in_target_is_swept():
    with pytest.raises(pumice.Error) as refusal:
        pumice.plan(save(torch.neg, (torch.ones(2),)), target="unknown")
    assert set(str(refusal.value).rpartition(" one of ")[2].split(", ")) == set(TARGETS)


@pytest.mark.parametrize("tolerance", [1e-4, 1e-2])
def test_one_wrong_element_fails_though_the_norm_passes(tolerance):
    expected = torch.randn(500, 400)
    expected[-1, -1] = 0
    ours = expected + 0.98 * tolerance * torch.randn_like(expected)
    assert_matches(ours, expected, tolerance)
    ours[-1, -1] = 9 * tolerance
    assert (ours - expected).norm() < tolerance * expected.norm()
    with pytest.raises(AssertionError, match=r"1 of 200000 values are far off.*\[499, 399\]"):
        assert_matches(ours, expected, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 1e-2)])
def test_the_check_command_bounds_each_element_too(dtype, tolerance, tmp_path):
    x = torch.randn(500, 400, dtype=dtype)
    x[-1, -2] = 0
    np.save(tmp_path / "x.npy", x)
    files = save(torch.neg, (x,)), "-i", tmp_path / "x.npy", "--expected", tmp_path / "y.npy"
    for tolerances, status in [(30, 0), (50, 1)]:
        x[-1, -2] = -tolerances * tolerance
        np.save(tmp_path / "y.npy", -x)
        assert command_json("check", *files, status=status, **GPU)["tolerance"] == tolerance
    x[-1, -2] = 0.5
    np.save(tmp_path / "y.npy", -x)
    printed = command("check", *files, status=1, **GPU).stdout
    assert "1 of 200000 values are far off: the first, at [499, 398]" in printed


def test_a_large_element_may_be_off_in_proportion():
    expected = torch.randn(200_000)
    expected[0] = 50
    assert_matches(expected * (1 + 9e-5), expected)
    with pytest.raises(AssertionError, match=r"the error is 0\.0002"):
        assert_matches(expected * (1 + 2e-4), expected)


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        ([1.0, torch.nan], [1.0, 2.0]),
        ([1.0, 2.0], [1.0, torch.nan]),
        ([1.0, torch.inf], [1.0, -torch.inf]),
        ([1.1, torch.inf], [1.0, torch.inf]),
        ([1e-7, 0.0], [0.0, 0.0]),
        ([2**60, 1], [2**60 + 1, 1]),
        ([[1.0]], [1.0]),
        ([1], [1.0]),
    ],
)
def test_what_does_not_match(ours, expected):
    assert_matches(torch.tensor(expected), torch.tensor(expected))
    with pytest.raises(AssertionError):
        assert_matches(torch.tensor(ours), torch.tensor(expected))
