"""`pumice profile`. Nothing here depends on how fast anything is."""

import csv
import json
from collections import OrderedDict
from itertools import pairwise

import numpy as np
import pytest
import torch
from support import CPU, EXAMPLES, GPU, MIXED, command, command_json, save
from test_plan import in_browser
from torch import nn

QUICK = ("--seconds", 0)


def total(entries):
    return sum(entry["time_us"] for entry in entries)


def test_every_output_accounts_for_the_same_call(tmp_path):
    block = nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Softmax(-1), nn.Linear(96, 8))
    model = nn.Sequential(OrderedDict([("=block", block), ("last", nn.Tanh())]))
    path = save(model, (torch.randn(32, 64),))
    options = {**MIXED, "operator_blocklist": ["aten.softmax"]}
    files = [part for kind in ("csv", "trace", "html") for part in (f"--{kind}", tmp_path / kind)]
    profile = command_json("profile", path, *QUICK, *files, **options)
    plan = command_json("plan", path, **options)

    kernels, summary, ceilings = profile["kernels"], profile["summary"], profile["ceilings"]
    for key in ("id", "variant", "flops", "bytes"):
        assert [kernel[key] for kernel in kernels] == [kernel[key] for kernel in plan["kernels"]]
    assert (kernels[0]["ops"], kernels[0]["flops"]) == (["linear", "relu"], 2 * 32 * 64 * 96)
    for kernel in kernels:
        seconds = kernel["time_us"] / 1e6
        assert kernel["gb_per_s"] == pytest.approx(kernel["bytes"] / seconds / 1e9, 1e-4)
        assert kernel["gflop_per_s"] == pytest.approx(kernel["flops"] / seconds / 1e9, 1e-4)
        floors = {
            "launch": ceilings["launch_us"],
            "memory": kernel["bytes"] / ceilings["gb_per_s"] / 1e3,
            "arithmetic": kernel["flops"] / ceilings["gflop_per_s"] / 1e3,
        }
        assert kernel["bound"] == max(floors, key=floors.get)
    assert [op["op"] for op in profile["cpu_ops"]] == ["aten.softmax.int"]
    sizes = [transfer["bytes"] // (32 * 4) for transfer in profile["transfers"]]
    assert sizes == [64, 96, 96, 8]

    assert total(kernels) == pytest.approx(summary["kernel_us"], 1e-4)
    work = pytest.approx(total(kernels) + total(profile["cpu_ops"]), 1e-4)
    modules = {module["module_path"]: module["time_us"] for module in profile["modules"]}
    assert total(profile["ops"]) == work
    assert total(profile["operators"]) == work
    assert modules[""] == work
    assert modules["=block"] + modules["last"] == work

    rows = list(csv.DictReader((tmp_path / "csv").open(newline="")))
    assert [row["kind"] for row in rows] == [*["kernel"] * 2, "cpu", *["transfer"] * 4]
    assert rows[0]["module_path"] == "'=block.0"
    assert float(rows[0]["time_us"]) == kernels[0]["time_us"]

    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    spans = sorted((e for e in events if e["ph"] == "X" and e["tid"] == 2), key=lambda e: e["ts"])
    assert [span["cat"] for span in spans] == ["transfer", "kernel", "transfer"] * 2
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in pairwise(spans))

    script = 'return [...document.querySelectorAll("#rows td:last-child")].map(n => n.textContent)'
    shown = in_browser((tmp_path / "html").read_text(), script, tmp_path)
    times = [op["time_us"] for op in profile["ops"]]
    assert list(map(float, shown)) == pytest.approx(times, abs=0.051)

    # The ceilings are kept, and the table is cut.
    again = command("profile", path, *QUICK, "--top", 1, **options)
    assert "ceilings of" not in again.stderr
    assert "Kernels: the slowest 1 of 2" in again.stdout


def test_work_is_counted_at_the_sizes_of_the_inputs(tmp_path):
    flops = []
    for batch in (1, 7):
        np.save(tmp_path / "x.npy", np.ones((batch, 1, 8, 8), np.float32))
        inputs = ("-i", tmp_path / "x.npy")
        profile = command_json("profile", EXAMPLES / "digits.pt2", *inputs, *QUICK, **GPU)
        flops.append(profile["kernels"][0]["flops"])
    assert flops[1] == 7 * flops[0]


def test_a_loop_is_timed_in_every_pass_of_its_body():
    def repeat(x):
        start = (torch.tensor(0), x)
        return torch.while_loop(lambda i, x: i < 40, lambda i, x: (i + 1, x.sin()), start)[1]

    profile = command_json("profile", save(repeat, (torch.randn(8),)), *QUICK, **MIXED)
    sine = next(kernel for kernel in profile["kernels"] if "sin" in kernel["ops"])
    assert sine["calls"] == 40
    assert profile["summary"]["dispatches"] == sum(kernel["calls"] for kernel in profile["kernels"])


def test_the_cpu_back_end_has_ops_and_no_kernels():
    profile = command_json("profile", EXAMPLES / "digits.pt2", *QUICK, **CPU)
    assert (profile["kernels"], profile["transfers"], profile["ceilings"]) == ([], [], None)
    assert sum(op["op"] == "aten.conv2d.default" for op in profile["cpu_ops"]) == 2
    assert 0 < total(profile["cpu_ops"]) == pytest.approx(total(profile["ops"]), 1e-4)
