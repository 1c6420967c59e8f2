"""What a load does without: a temporary file for bytes, and Vulkan for the device "cpu"."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from support import CPU, EXAMPLES, GPU, assert_matches, command

import pumice

DIGITS, DIGIT = EXAMPLES / "digits.pt2", EXAMPLES / "digit.npy"


@pytest.fixture(scope="module")
def scores():
    with torch.no_grad():
        return torch.export.load(DIGITS).module()(torch.from_numpy(np.load(DIGIT)))


def python(program):
    imports = "import numpy, pickle, pumice; from pathlib import Path"
    words = [sys.executable, "-W", "error", "-c", imports + program]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0 and "Validation Error" not in done.stdout, done.stdout + done.stderr
    return done


@pytest.mark.parametrize("options", [GPU, CPU], ids=["gpu", "cpu"])
def test_bytes_and_pickles_are_loaded_without_writing_them_anywhere(options, scores):
    done = python(f"""
def written():
    return int(Path("/proc/self/io").read_text().split()[3])
data, x = Path({str(DIGITS)!r}).read_bytes(), numpy.load({str(DIGIT)!r})
pumice.load({str(DIGITS)!r}, **{options})(x)  # This fills the cache of shaders.
before = written()
y = pickle.loads(pickle.dumps(pumice.load(data, **{options}))).instance()(x)
assert written() - before < len(data) / 2
print(*y.flat)
""")
    assert_matches(torch.tensor([*map(float, done.stdout.split())]), scores.flatten())


def libraries_in(done):
    """Those that the dynamic linker looked for, by what LD_DEBUG=libs printed."""
    lines = [line for line in done.stderr.splitlines() if "find library=" in line]
    return {line.split("=")[1].split(".")[0] for line in lines}


def test_the_command_on_the_cpu_gives_no_note_and_never_opens_vulkan(scores, tmp_path, monkeypatch):
    arguments = ("run", DIGITS, "-i", DIGIT, "-o", tmp_path)
    assert command(*arguments, device="cpu").stderr == ""
    assert_matches(np.load(tmp_path / "output_0.npy"), scores)
    monkeypatch.setenv("LD_DEBUG", "libs")
    assert "libvulkan" in libraries_in(command("plan", DIGITS, **GPU))
    assert "libvulkan" not in libraries_in(command(*arguments, device="cpu"))
    assert "libvulkan" not in libraries_in(command("plan", DIGITS, device="cpu"))


def test_python_on_the_cpu_gives_no_note_and_never_opens_vulkan():
    done = python(f"""
model = pumice.load({str(DIGITS)!r}, device="cpu")
for each in (model, model.instance(), pickle.loads(pickle.dumps(model))):
    each(numpy.load({str(DIGIT)!r}))
    print(each.device, each.plan().to_dict()["summary"]["dispatches"])
print("libvulkan" in Path("/proc/self/maps").read_text())
pumice.devices()
print("libvulkan" in Path("/proc/self/maps").read_text())
""")
    assert done.stdout.split() == ["cpu", "0"] * 3 + ["False", "True"]
    assert done.stderr == ""


def test_the_cpu_is_no_device_for_gpu_only():
    with pytest.raises(pumice.Error, match="the device is cpu, but compute_units is gpu_only"):
        pumice.load(DIGITS, device="cpu", compute_units="gpu_only")
