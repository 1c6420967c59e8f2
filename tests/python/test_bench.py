"""`pumice bench`. Nothing here depends on how fast anything is."""

import importlib
import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import CPU, EXAMPLES, GPU, command, command_json, save

ROOT = Path(__file__).parents[2]
DIGITS = EXAMPLES / "digits.pt2"
ONCE = ("--seconds", 0, "--processes", 1)
THRICE = ("--seconds", 0, "--processes", 3)
PLANNED = ("--counters-only", "--architecture", "nvidia-hopper")


@pytest.fixture
def suite(tmp_path):
    """Writes a suite beside the digits model and its input."""
    for name in ("digits.pt2", "digit.npy"):
        shutil.copy(EXAMPLES / name, tmp_path)

    def write(text):
        (tmp_path / "suite.toml").write_bytes(text.encode())
        return tmp_path / "suite.toml"

    return write


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def test_one_model(tmp_path):
    files = ("-o", tmp_path / "out.json", "--history", tmp_path / "history.jsonl")
    results = command_json("bench", DIGITS, *THRICE, *files, "--commit", "abc", **GPU)
    assert results == json.loads((tmp_path / "out.json").read_text())
    samples = results["samples_ms"]
    assert (results["name"], results["samples_per_process"]) == ("digits", [3, 3, 3])
    assert results["median_ms"] == statistics.median(samples)
    assert results["p95_ms"] == pytest.approx(np.percentile(samples, 95), 1e-5)
    assert all(0 < a <= b for a, b in zip(results["device_samples_ms"], samples, strict=True))
    assert results["samples_per_second"] == pytest.approx(2e3 / results["median_ms"], 1e-4)
    assert results["load_ms"] > 0
    assert results["output_error"] < 1e-4

    plan = command_json("plan", DIGITS, **GPU)
    summary = {**plan["summary"], "cpu_ops": plan["summary"]["cpu"]}
    assert results["counters"] == {name: summary[name] for name in results["counters"]}
    timed = [kernel["variant"] for kernel in results["kernels"] if kernel["op"]]
    assert timed == [kernel["variant"] for kernel in plan["kernels"]]
    assert (results["device"]["name"], results["commit"]) == (plan["device"], "abc")
    assert f"pumice {results['build']['version']}" in command("--version").stdout

    assert command_json("compare", tmp_path / "out.json", tmp_path / "out.json")["passed"]
    (series,) = command_json("history", tmp_path / "history.jsonl")["series"]
    assert [run["median_ms"] for run in series["runs"]] == [results["median_ms"]]


def test_a_wrong_output_fails(tmp_path):
    x = torch.randn(4, 4)
    path = save(torch.sin, (x,))
    for name, tensor in {"x": x, "right": x.sin(), "wrong": x.sin() * 1.01}.items():
        np.save(tmp_path / name, tensor.numpy())
    bench = ("bench", path, *ONCE, "-i", tmp_path / "x.npy", "--expected")
    command(*bench, tmp_path / "right.npy", **GPU)
    done = command(*bench, tmp_path / "wrong.npy", "--json", status=1, **GPU)
    assert "the error is 0.0099, and 0.0001 is allowed" in done.stderr
    assert "median_ms" not in json.loads(done.stdout)
    command(*bench, tmp_path / "wrong.npy", "--tolerance", 0.02, **GPU)


def test_every_call_starts_from_the_saved_state_and_inputs():
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(3))

        def forward(self, x):
            return self.count.add_(1) * x.mul_(2)

    command("bench", save(Counter(), (torch.randn(3),)), *ONCE, **GPU)


def test_a_lone_model_fails_as_in_other_commands(tmp_path):
    assert "cannot open" in command("bench", tmp_path / "none.pt2", status=2).stderr
    assert "no device matches" in command("bench", DIGITS, device="absent", status=3).stderr
    assert "cannot write" in command("bench", DIGITS, "-o", tmp_path / "a/b", status=2).stderr


def test_a_failure_or_a_time_out_stops_no_other_model(suite):
    path = suite("""
        options.compute_units = "cpu_only"
        models.missing.file = "none.pt2"
        models.late = { file = "digits.pt2", timeout = 1e-6 }
        models.fine = { file = "digits.pt2", inputs = { input = "digit.npy" }, batch = 5 }
    """)
    missing, late, fine = json.loads(command("bench", path, *ONCE, "--json", status=1).stdout)[
        "models"
    ]
    assert "none.pt2" in missing["error"]
    assert "timed out" in late["error"]
    assert fine["samples_per_second"] == pytest.approx(5e3 / fine["median_ms"], 1e-4)


def test_names_are_selected_in_three_ways(suite):
    path = suite("""
        architectures = ["mali", "nvidia-ada"]
        models.b.file = "digits.pt2"
        models.a.file = "digits.pt2"
    """)

    def listed(flag, text):
        return json.loads(command("bench", path, "--list", flag, text).stdout)

    for text, names in [("all", "ba"), ('["all"]', "ba"), ("a, b", "ba"), ('["a"]', "a")]:
        assert listed("--requested-models", text)["models"] == list(names)
    assert listed("--architecture", "all")["architectures"] == ["mali", "nvidia-ada"]
    assert listed("--architecture", '["apple", "cpu"]')["architectures"] == ["apple", "cpu"]
    for flag, text, message in [
        ("--requested-models", "a,c", 'no model "c". The known ones are b, a'),
        ("--requested-models", "[a]", "JSON array"),
        ("--architecture", "hopper", "nvidia-ada, nvidia-hopper"),
    ]:
        assert message in command("bench", path, flag, text, status=2).stderr

    planned = command_json("bench", path, "--architecture", "mali", "--counters-only")["models"]
    assert [model["device"]["type"] for model in planned] == ["planned"] * 2
    done = command("bench", path, "--architecture", "mali", "--require-device", status=3)
    assert "there is no mali device here" in done.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("margn = 0.1", 'no key "margn"'),
        ('options.precison = "fp16"', 'no key "precison"'),
        ('options.precision = "fp8"', "precision must be one of"),
        ("expected.nvidia-hoper.dispatches = 4", 'no architecture "nvidia-hoper"'),
        ("expected.mali.dispaches = 4", 'no key "dispaches"'),
        ("expected.mali.dispatches = 4.5", "whole number"),
        ("margin = 5", 'as "5%"'),
        ("timeout = nan", "above 0"),
        ("inputs = [[]]", "text in quotes"),
        ("batch = ", "expected value"),
    ],
)
def test_a_mistake_in_a_suite_is_given_its_line(suite, line, message):
    path = suite(f'\ufeff# é\r\n[models.a]\r\nfile = "digits.pt2"\r\n{line}\r\n')
    error = command("bench", path, status=2).stderr
    assert "suite.toml, line 4: " in error
    assert message in error


def test_expected_counters_are_gated_and_rewritten_in_place(suite):
    counters = command_json("bench", DIGITS, *PLANNED)["counters"]
    text = (
        '\ufeffmodels."é".expected.nvidia-hopper = {{ dispatches = {dispatches}, '
        'peak_bytes = {peak_bytes} }} # kept\r\nmodels."é".file = "digits.pt2"\r\n'
    )
    path = suite(text.format(dispatches=1, peak_bytes="1_000_000_000"))
    rows = command("bench", path, *PLANNED, status=1).stdout.splitlines()
    assert [row.split()[-1] for row in rows[-4:-2]] == ["worse", "better"]
    command("bench", path, *PLANNED, "--accept")
    assert path.read_bytes().decode() == text.format(**counters)
    command("bench", path, *PLANNED)


@pytest.mark.parametrize(
    ("edit", "status"),
    [("1i # a new first line", 0), ("s/cpu_only/all/", 2), ("s/models.a/models.b/", 2)],
)
def test_accepting_reads_again_a_suite_that_is_edited_during_the_run(suite, tmp_path, edit, status):
    path = suite(
        'options.compute_units = "cpu_only"\n'
        'models.a = { file = "digits.pt2", expected.cpu.dispatches = 99 }\n'
    )
    edited = subprocess.check_output(["sed", edit, path], text=True)
    (tmp_path / "edited").write_text(edited)
    editor = script(
        tmp_path / "editor", f'[ "$1" != measure ] || cp {tmp_path}/edited {path}\nexec pumice "$@"'
    )
    command("bench", path, "--counters-only", "--against", editor, "--accept", status=status)
    assert path.read_text() == (edited if status else edited.replace("99", "0"))


def test_expected_times_fail_only_when_slower(suite):
    text = 'models.a = {{ file = "digits.pt2", expected.cpu.median_ms = {} }}'
    bench = ("bench", "--seconds", 0.01, "--processes", 7)
    command(*bench, suite(text.format(1e-12)), status=1, **CPU)
    assert "faster" in command(*bench, suite(text.format(1e12)), **CPU).stdout


def test_two_builds_take_turns(tmp_path):
    log = tmp_path / "log"
    # A build that claims to be a thousand million times faster, and notes each of its processes.
    other = script(
        tmp_path / "other",
        f'[ "$1" = measure ] || exec pumice "$@"\necho $$ >> {log}\n'
        f"""pumice "$@" | {sys.executable} -S -c 'import json, sys
answer = json.load(sys.stdin)
for key in ("samples_ms", "device_samples_ms"): answer[key] = [t / 1e9 for t in answer[key]]
answer["build"]["commit"] = "other"
json.dump(answer, sys.stdout)'""",
    )
    flags = ("--against", other, "--baseline-output", tmp_path / "old.json", "--json")
    done = command("bench", DIGITS, "--seconds", 0.01, "--processes", 5, *flags, status=1, **CPU)
    comparison = json.loads(done.stdout)
    assert (comparison["models"][0]["verdict"], comparison["baseline"]["commit"]) == (
        "regressed",
        "other",
    )
    assert len(set(log.read_text().split())) == 5
    assert json.loads((tmp_path / "old.json").read_text())["commit"] == "other"
    assert "is not" in command("bench", DIGITS, "--against", tmp_path / "none", status=2).stderr


@pytest.mark.parametrize(
    ("action", "message"), [("kill -SEGV $$", "Segmentation"), ("sleep 100", "timed out")]
)
def test_a_process_that_dies_or_hangs_is_a_failure(tmp_path, action, message):
    other = script(tmp_path / "other", f'[ "$1" = measure ] || exec pumice "$@"\n{action}')
    done = command("bench", DIGITS, *PLANNED, "--against", other, "--timeout", 2, status=1)
    assert message in done.stderr


def test_the_counters_of_our_own_suite(tmp_path, monkeypatch):
    """If a counter is meant to be worse, the top of benchmarks/suite.toml says what to run."""
    os.symlink(EXAMPLES, tmp_path / "examples")
    (tmp_path / "benchmarks").mkdir()
    path = shutil.copy(ROOT / "benchmarks/suite.toml", tmp_path / "benchmarks")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    importlib.import_module("export_suite").export(Path(path))
    command("bench", path, "--architecture", "all", "--counters-only", "-o", tmp_path / "out.json")
    shutil.rmtree(tmp_path / "build")
    results = json.loads((tmp_path / "out.json").read_text())
    assert {model["architecture"] for model in results["models"]} == {
        "nvidia-hopper",
        "android-baseline",
    }
    gated = [len(model["metrics"]) for model in results["expected"]["models"]]
    assert gated == [4] * len(results["models"])
