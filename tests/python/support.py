"""Exporting, loading and comparing with eager PyTorch."""

import copy
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

import pumice
from pumice.sweep.comparison import HALF_TOLERANCE, compare, tolerance_of

EXAMPLES = Path(__file__).parents[2] / "examples"
_FILES = tempfile.TemporaryDirectory(prefix="pumice-models-")

# A real GPU if there is one, and otherwise the software driver.
DEVICE = min(pumice.devices(), key=lambda d: (d["type"] == "software", not d["matrix_shapes"]))
GPU = {"device": DEVICE["index"], "compute_units": "gpu_only"}
BASE_TIER = {**GPU, "target": "android-baseline"}
MIXED = {"device": DEVICE["index"]}
CPU = {"compute_units": "cpu_only"}
FP16 = {**GPU, "precision": "fp16"}
BASE_TIER_FP16 = {**BASE_TIER, "precision": "fp16"}

# The kernels that NVIDIA's cards run. Elsewhere they are emulated.
FRAGMENTS = dict(FP16)
if DEVICE["features"]["cooperative_matrix"] and not DEVICE["features"]["matrix_registers"]:
    FRAGMENTS["target"] = str(Path(_FILES.name) / "emulated.json")
    tuning = {**DEVICE["tuning"], "emulate_matrix_registers": True}
    Path(FRAGMENTS["target"]).write_text(json.dumps({**DEVICE, "tuning": tuning}))
# The kernels that other cards with matrix units run.
STAGED = {**FP16, "target": str(Path(_FILES.name) / "staged.json")}
features = {**DEVICE["features"], "matrix_registers": False}
Path(STAGED["target"]).write_text(json.dumps({**DEVICE, "features": features}))


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def as_module(function):
    return function.eval() if isinstance(function, torch.nn.Module) else Function(function).eval()


def new_path(suffix=".pt2"):
    return Path(tempfile.mkdtemp(dir=_FILES.name)) / f"model{suffix}"


def save(function, args, kwargs=None, dynamic_shapes=None, decompose=False):
    """Exports a module or a function, and gives the file."""
    if dynamic_shapes is not None and not isinstance(function, torch.nn.Module):
        dynamic_shapes = (tuple(dynamic_shapes),)
    args, kwargs = copy.deepcopy((tuple(args), kwargs))
    module = as_module(function)
    program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    path = new_path()
    torch.export.save(program.run_decompositions() if decompose else program, path)
    return path


@torch.no_grad()
def randomize(model):
    """A fresh model has zeroed layers and trivial statistics, which hide faults."""
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if not tensor.is_floating_point() or name.endswith("inv_freq"):
            continue
        if name.endswith("running_var") or (tensor.dim() == 1 and name.endswith("weight")):
            tensor.uniform_(0.6, 1.2)
        elif tensor.dim() <= 1:
            tensor.normal_(0, 0.1)
        elif tensor.numel() > 0:
            tensor.normal_(0, tensor[0].numel() ** -0.5)
    return model.eval()


def assert_matches(result, expected, tolerance=None):
    """What "matches PyTorch" means: docs/accuracy.md."""
    results, references = tree_leaves(_plain(result)), tree_leaves(_plain(expected))
    assert len(results) == len(references)
    for ours, theirs in zip(results, references, strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs
            continue
        ours = torch.as_tensor(ours)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        fault = compare(ours, theirs, tolerance or tolerance_of(theirs.dtype)).fault
        assert not fault, fault


def _plain(value):
    return dict(value) if isinstance(value, dict) else value


def tolerance_for(options):
    return HALF_TOLERANCE if options.get("precision") == "fp16" else None


def check(function, *args, units=(GPU, BASE_TIER, CPU), tolerance=None, **export_options):
    """Exports once, then compares with eager on each of `units`. Gives the file."""
    path = save(function, args, **export_options)
    with torch.no_grad():
        expected = as_module(function)(*copy.deepcopy(args))
    for options in units:
        result = pumice.load(path, **options)(*copy.deepcopy(args))
        try:
            assert_matches(result, expected, tolerance or tolerance_for(options))
        except AssertionError as error:
            error.add_note(f"with {options}")
            raise
    return path


_GROWTH = """
import re, numpy, pumice
def resident():
    return 1024 * int(re.search(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[1])
for step in {}:
    before = resident()
    exec(step)
    print(resident() - before)
"""


def memory_growth(*steps):
    """The bytes that each statement adds to a new process, which has no freed memory to reuse.

    They include the device's memory only where that is the host's, as on a software driver.
    """
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}  # so that freeing gives back
    words = [sys.executable, "-c", _GROWTH.format(steps)]
    done = subprocess.run(words, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "Validation Error" not in done.stdout + done.stderr, done
    return [int(line) for line in done.stdout.split()]


def command(*arguments, status=0, **options):
    """Runs `pumice`, with options given as they are to `pumice.load`."""
    for name, value in options.items():
        text = ",".join(value) if isinstance(value, list) else value
        arguments += (f"--{name.replace('_', '-')}", text)
    done = subprocess.run(["pumice", *map(str, arguments)], capture_output=True, text=True)
    assert "Validation Error" not in done.stdout + done.stderr, done.stdout[:4000]
    assert "a fault in Pumice" not in done.stderr, done.stderr
    assert done.returncode == status, done.stdout + done.stderr
    return done


def kernels_of(path, **options):
    return pumice.plan(path, **options).to_dict()["kernels"]


def command_json(*arguments, **options):
    return json.loads(command(*arguments, "--json", **options).stdout)
