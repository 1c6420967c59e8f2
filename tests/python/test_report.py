"""`python -m pumice.report`."""

import getpass
import json
import os
import platform
import re
import shlex
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest
import torch
from support import DEVICE, save

import pumice
from pumice.report.__main__ import main
from pumice.report._parts import PartFailed
from pumice.report._privacy import anonymous
from pumice.sweep._forms import RUNS_PER_BLOCK
from pumice.sweep._outcome import Outcome

SMALL = ["--small", "--device", str(DEVICE["index"]), "--jobs", "1", "--seed", "3"]

# Workers import the main script, so its faults are theirs too.
PLANTED = """
import os, sys, warnings
import pumice
from pumice.report.__main__ import main

load, call = pumice.load, pumice.Model.__call__

def load_with_a_fault(path, **options):
    if path.name == "model.pt2" and options["precision"] == "model":
        os._exit(7)
    if "target" in options:
        raise RuntimeError(f"planted by {os.environ['LOGNAME']} in {path}, on UUID")
    return load(path, **options)

pumice.load = load_with_a_fault
pumice.Model.__call__ = lambda model, *inputs: [y * 1.1 for y in [call(model, *inputs)]]
if __name__ == "__main__":
    sys.exit(main())
""".replace("UUID", DEVICE["uuid"])


def report(folder, *arguments, status=0, program=("-m", "pumice.report"), **environment):
    words = [sys.executable, *program, *arguments]
    done = subprocess.run(
        words, cwd=folder, capture_output=True, text=True, env=os.environ | environment
    )
    assert "Validation Error" not in done.stdout + done.stderr, done.stdout[:4000]
    assert done.returncode == status, done.stdout + done.stderr
    [path] = folder.glob("pumice-report-*.json")
    assert path.name in done.stderr
    for private in (DEVICE["uuid"], str(folder), sys.prefix, str(Path.home()), platform.node()):
        assert not re.search(rf"(?<!\w){re.escape(private)}\b", path.read_text())
    return json.loads(path.read_text()), done.stdout


@pytest.mark.slow
def test_a_small_report(tmp_path):
    found, printed = report(tmp_path, *SMALL)
    assert (found["format_version"], found["passed"], found["unfinished"]) == (1, True, None)
    assert (found["device"], found["versions"]["pumice"]) == (DEVICE["name"], pumice.__version__)
    assert [model["name"] for model in found["models"]] == ["small_mobilenet", "small_bert"]
    for model in found["models"]:
        half, single, peer, *_ = model["timings"]
        assert 1e-5 < half["error"] < 1e-2 and single["error"] < 1e-4
        assert peer["engine"] == "pytorch eager" and half["plan"]["dispatches"] > 5
        assert all(f"{x['median_ms']:.3f} ms" in printed for x in (half, single, peer))
    assert (found["sweep"]["runs"], found["sweep"]["failures"]) == (RUNS_PER_BLOCK, [])

    (tmp_path / "target.json").write_text(json.dumps(found["devices"][DEVICE["index"]]))
    plan = pumice.plan(save(torch.neg, (torch.ones(2),)), target=tmp_path / "target.json")
    assert plan.to_dict()["device"] == DEVICE["name"]


@pytest.mark.slow
def test_failures_are_reported_with_nothing_private_and_stop_no_other_part(tmp_path):
    (tmp_path / "planted.py").write_text(PLANTED)
    home = tmp_path / "Grace Hopper"
    home.mkdir()
    arguments = *SMALL, "--models", "small_mobilenet"
    owner = {"HOME": str(home), "TMPDIR": str(home), "LOGNAME": "ghopper"}
    found, _ = report(tmp_path, *arguments, status=1, program=["planted.py"], **owner)
    assert "opper" not in json.dumps(found).replace("nvidia-hopper", "")
    assert (found["passed"], found["unfinished"]) == (False, None)
    wrong, crashed = found["models"][0]["timings"]
    assert "wrong result" in wrong["failure"] and "median_ms" not in wrong
    assert crashed["failure"] == "it did not finish"
    assert found["errors"] == [
        {"part": "small_mobilenet", "failure": "the worker died with status 7"}
    ]
    assert len(found["sweep"]["failures"]) == RUNS_PER_BLOCK
    failure = found["sweep"]["failures"][0]
    assert "planted by <name> in <folder>" in failure["failure"]
    assert shlex.split(failure["repeat"])[2:] == ["pumice.sweep", *SMALL[:3], "--seed", "3"]


def test_no_gpu_is_not_a_pass(tmp_path):
    found, _ = report(tmp_path, status=3, VK_DRIVER_FILES="none", VK_ICD_FILENAMES="none")
    assert not found["passed"] and found["errors"][0]["part"] == "devices"
    assert (found["devices"], found["models"], found["sweep"]) == ([], [], None)


def test_a_part_that_hangs_is_ended(tmp_path):
    (tmp_path / "planted.py").write_text(
        "import sys, time, pumice\n"
        "from pumice.report.__main__ import main\n"
        "pumice.devices = lambda: time.sleep(600)\n"
        "if __name__ == '__main__': sys.exit(main())"
    )
    found, _ = report(tmp_path, "--timeout", "1", status=3, program=["planted.py"])
    assert found["errors"] == [{"part": "devices", "failure": "the worker did not answer for 1 s"}]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_report_keeps_what_it_has(tmp_path, stop):
    path, scratch = tmp_path / "report.json", tmp_path / "scratch"
    scratch.mkdir()
    with subprocess.Popen(
        [sys.executable, "-m", "pumice.report", *SMALL, "-o", path],
        env=os.environ | {"TMPDIR": str(scratch)},
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        # The file is whole at every moment, as a frozen machine would leave it.
        while not (path.exists() and json.loads(path.read_text())["devices"]):
            assert process.poll() is None
            time.sleep(0.1)
        time.sleep(0.3)
        process.send_signal(stop)
        assert b"Stopped during" in process.stdout.read()
    assert process.returncode == 130
    found = json.loads(path.read_text())
    assert found["unfinished"] and found["devices"] and not found["passed"]
    assert not list(scratch.glob("pumice-*"))


@pytest.mark.parametrize(
    ("engine", "failure", "outcomes", "status"),
    [
        ("pumice", None, [Outcome(3)], 0),
        ("pumice", None, [], 1),
        ("pumice", None, [Outcome(3, failure="wrong")], 1),
        ("pumice", "wrong", [Outcome(3)], 1),
        ("pumice", PartFailed("crashed"), [Outcome(3)], 1),
        ("pumice", pumice.DeviceError("lost"), [Outcome(3, failure="wrong")], 3),
        ("pytorch eager", "wrong", [Outcome(3)], 0),
        ("pytorch eager", PartFailed("crashed"), [Outcome(3)], 0),
    ],
)
def test_the_status_judges_pumice_alone(tmp_path, monkeypatch, engine, failure, outcomes, status):
    def run_part(part, *arguments):
        if part.endswith("profiles"):
            yield {"devices": [{"name": "a GPU"}]}
        if part.endswith("benchmark"):
            timing = {"engine": engine, "precision": "fp16", "device": "a GPU"}
            yield timing
            if isinstance(failure, Exception):
                raise failure
            yield timing | ({"failure": failure} if failure else {"median_ms": 1, "error": 0})

    monkeypatch.setattr("pumice.report._report.run_part", run_part)
    monkeypatch.setattr("pumice.sweep._sweep.run_blocks", lambda *arguments: iter(outcomes))
    assert main(["-o", str(tmp_path / "report.json")]) == status
    found = json.loads((tmp_path / "report.json").read_text())
    assert (found["passed"], found["sweep"]["runs"]) == (status == 0, len(outcomes))
    assert all(("failure" in x["timings"][0]) == bool(failure) for x in found["models"])


def test_bad_input_is_refused_before_any_work(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("pumice.report._report.run_part", None)
    assert main(["-o", str(tmp_path / "absent/report.json")]) == 2
    assert "cannot write" in capfd.readouterr().err
    monkeypatch.setitem(sys.modules, "torchvision", None)
    assert main(["-o", str(tmp_path / "report.json")]) == 2
    assert "needs torchvision: pip install 'pumice[report]'" in capfd.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"cannot open C:\Users\Ada King\x.pt2", "cannot open <folder>/x.pt2"),
        (r"'c:\\users\\ada king\\x.pt2'", "'<folder>/x.pt2'"),
        (r"in C:\Users\Ada King", "in <folder>/"),
        (r"C:\Users\Ada King\OneDrive - Acme\env\x.py", "<folder>/x.py"),
        (r"no D:\Acme Corp\New Work\x.dll here", "no <folder>/x.dll here"),
        ("/mnt/My Drive/Acme/y.py", "<folder>/y.py"),
        ("lib:/opt/acme/lib.so", "lib:<folder>/lib.so"),
        ("file:///home/acme/x.py", "file:<folder>/x.py"),
        (f"{sysconfig.get_path('purelib')}/torch/nn/init.py", "<folder>/torch/nn/init.py"),
        ('File "/mnt/secret/venv/run.py", line 3', 'File "<folder>/run.py", line 3'),
        (r"D:\secret\run.py or \\server\share\run.py", "<folder>/run.py or <folder>/run.py"),
        (
            "torchinductor_ada at Engine.example.org, ENGINE",
            "torchinductor_<name> at <name>, <name>",
        ),
        (f"GPU-{'a' * 8}-1111-2222-3333-{'b' * 12} or {'0f' * 16}", "GPU-<uuid> or <uuid>"),
        ("the adapter reads 3/4 of a/b/c, at [1, 2]", None),
    ],
)
def test_what_is_private_is_taken_out(monkeypatch, text, expected):
    monkeypatch.setenv("HOME", r"C:\Users\Ada King")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "engine.example.org")
    assert anonymous(text) == (expected or text)
