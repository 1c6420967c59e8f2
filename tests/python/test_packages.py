"""The wheel, in a new virtual environment outside the checkout."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from support import EXAMPLES, command_json

ROOT = EXAMPLES.parent


@pytest.mark.slow
def test_the_wheel_works_by_itself(tmp_path):
    def run(*words):
        clean = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        clean["PATH"] = f"{tmp_path}/venv é/bin:/usr/bin:/bin"
        return subprocess.check_output(words, cwd=tmp_path, env=clean, text=True)

    wheel = subprocess.check_output([ROOT / "dev", "wheel", tmp_path], text=True).strip()
    venv.create(tmp_path / "venv é", symlinks=True)
    pip = (sys.executable, "-m", "pip", "--python", "venv é/bin/python")
    run(*pip, "install", "--no-compile", wheel)
    assert {p["name"] for p in json.loads(run(*pip, "list", "--format=json"))} == {
        "numpy",
        "pumice",
    }

    model, digit = EXAMPLES / "digits.pt2", EXAMPLES / "digit.npy"
    top = run("pumice", "run", model, "-i", digit, "--labels", EXAMPLES / "digit_labels.txt")
    program = (
        "import sys, numpy, pumice\n"
        "print(pumice.load(sys.argv[1], device=0)(numpy.load(sys.argv[2])).argmax())"
    )
    labels = (EXAMPLES / "digit_labels.txt").read_text().split()
    assert labels[int(run("python", "-c", program, model, digit))] == top.split()[1]
    assert json.loads(run("pumice", "devices", "--json")) == command_json("devices")

    [package] = tmp_path.glob("venv é/lib/*/site-packages/pumice")
    assert {"py.typed", "_core.pyi", "backend"} < {path.name for path in package.iterdir()}
    for binary in (package / "bin/pumice", *package.glob("*.so")):
        libraries = run("ldd", binary)
        assert "not found" not in libraries
        assert sys.prefix not in libraries


def test_a_missing_package_is_named(tmp_path):
    words = ["cmake", "-S", ROOT, "-B", tmp_path, "-DCMAKE_DISABLE_FIND_PACKAGE_CLI11=ON"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode != 0
    assert "libcli11-dev" in done.stderr
    assert "libcli11-dev" in Path(ROOT, "apt-packages.txt").read_text().split()
