"""The wheel and the archive, outside the checkout, and the settings that release them."""

import json
import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support import DEVICE, EXAMPLES, assert_matches, command_json

ROOT = EXAMPLES.parent
CHECK = ROOT / "release/check.py"
BOTH = "--devices", "cpu", str(DEVICE["index"])
CONDA_RECORDS = Path(sys.prefix, "conda-meta")
# A build from the system's packages may lack the matrix tier, and gets no licences.
FLAGS = BOTH if CONDA_RECORDS.exists() else (*BOTH, "--only-run")


def assert_is_manylinux(wheel):
    shown = subprocess.check_output(["auditwheel", "show", wheel], text=True)
    [tag] = re.findall(r'platform tag: "(manylinux_2_\d+_\w+)"', " ".join(shown.split()))
    assert wheel.name.endswith(f"{tag}.whl")
    assert int(tag.split("_")[2]) <= 34, "docs/packages.md promises this"


def assert_each_bundled_library_has_its_licence(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    owners = {}
    for path in CONDA_RECORDS.glob("*.json"):
        record = json.loads(path.read_text())
        owners |= dict.fromkeys(record["files"], record["name"])
    bundled = [name for name in names if re.search(r"\.so\b", name) and "_core" not in name]
    assert len(bundled) > 5
    for name in bundled:
        folder = f"pumice/licences/{owners[name.replace('pumice/lib/pumice-', 'lib/')]}/"
        assert any(each.startswith(folder) and not each.endswith("/") for each in names), name


@pytest.mark.slow
def test_the_wheel_works_by_itself(tmp_path):
    def run(*words):
        clean = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        clean["PATH"] = f"{tmp_path}/venv é/bin:/usr/bin:/bin"
        return subprocess.check_output(words, cwd=tmp_path, env=clean, text=True)

    wheel = Path(subprocess.check_output([ROOT / "dev", "wheel", tmp_path], text=True).strip())
    venv.create(tmp_path / "venv é", symlinks=True)
    pip = (sys.executable, "-m", "pip", "--python", "venv é/bin/python")
    run(*pip, "install", "--no-compile", wheel)
    assert {p["name"] for p in json.loads(run(*pip, "list", "--format=json"))} == {
        "numpy",
        "pumice",
    }
    assert json.loads(run("pumice", "devices", "--json")) == command_json("devices")

    [package] = tmp_path.glob("venv é/lib/*/site-packages/pumice")
    assert {"py.typed", "_core.pyi", "backend", "report"} < {x.name for x in package.iterdir()}
    for binary in (package / "bin/pumice", *package.glob("*.so")):
        libraries = run("ldd", binary)
        assert "not found" not in libraries
        assert sys.prefix not in libraries

    printed = run("python", CHECK, *FLAGS)
    for who in ("Python on cpu", f"Python on {DEVICE['name']}", "the command on cpu"):
        assert f"ok: {who} matches PyTorch" in printed
    if CONDA_RECORDS.exists():
        assert_is_manylinux(wheel)
        assert_each_bundled_library_has_its_licence(wheel)


@pytest.mark.slow
def test_the_archive_holds_the_command_and_a_package_to_build_with(tmp_path):
    built = Path(shutil.which("pumice")).parents[1]
    words = [sys.executable, ROOT / "release/archive.py", tmp_path, "--built", built]
    subprocess.run(words, check=True)
    [archive] = tmp_path.glob("pumice-*-linux-*.tar.gz")
    words = [sys.executable, CHECK, "--archive", archive, *FLAGS]
    printed = subprocess.check_output(
        words, env=os.environ | {"CC": "gcc", "CXX": "g++"}, text=True
    )
    assert printed.count("matches PyTorch") == 2 and printed.count("reads its digit") == 4


def test_a_release_is_checked_against_pytorch():
    module = torch.export.load(EXAMPLES / "digits.pt2").module()
    [expected] = module(torch.from_numpy(np.load(EXAMPLES / "digit.npy")))
    stored = np.loadtxt(ROOT / "release/digit_scores.txt", np.float32)
    assert_matches(torch.from_numpy(stored), expected, 1e-5)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("check_scores([1.001 * x for x in SCORES], 'it')", "it matches PyTorch (error 1.0e-03)"),
        ("check_scores([math.nan] * 10, 'it')", "it matches PyTorch (error nan)"),
        ("check_licences(ROOT / 'release', ['fmt'])", "missing: LICENSE, fmt"),
        # This is not a Mac.
        pytest.param("check_coreml()", "Core ML places both partitions", marks=pytest.mark.slow),
    ],
)
def test_a_release_that_falls_short_fails(words, complaint):
    program = [sys.executable, "-B", "-c", f"from check import *; {words}"]
    done = subprocess.run(program, cwd=CHECK.parent, capture_output=True, text=True)
    assert done.returncode == 1 and complaint in done.stderr.partition("FAILED")[2]


def test_a_missing_package_is_named(tmp_path):
    words = ["cmake", "-S", ROOT, "-B", tmp_path, "-DCMAKE_DISABLE_FIND_PACKAGE_CLI11=ON"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode != 0
    assert "libcli11-dev" in done.stderr
    assert "libcli11-dev" in Path(ROOT, "apt-packages.txt").read_text().split()
