"""Runs each row of op_cases.py against eager PyTorch, and checks that no operator is missing."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from op_cases import CASES, f
from support import (
    BASE_TIER,
    CPU,
    FP16,
    GPU,
    MIXED,
    as_module,
    assert_matches,
    check,
    new_path,
    randomize,
    save,
    tolerance_for,
)

import pumice
from pumice import _core

ROOT = Path(__file__).parents[2]
FULL = os.environ.get("PUMICE_TEST_FULL") == "1"
UNITS = (CPU, GPU, BASE_TIER) if FULL else (CPU, GPU)


@pytest.mark.parametrize("form", ["plain", "decomposed"] if FULL else ["plain"])
@pytest.mark.parametrize("name", CASES)
def test_op(name, form):
    case = CASES[name]
    options = {"dynamic_shapes": case.dynamic_shapes, "decompose": form == "decomposed"}
    path = check(case.function, *case.inputs, units=UNITS, **options)
    for unit in UNITS if case.resized else ():
        expected = as_module(case.function)(*case.resized)
        assert_matches(pumice.load(path, **unit)(*case.resized), expected)

    # fp16 rounds only what products read, so a row with none is as exact as ever.
    model = pumice.load(path, **FP16)
    plan = model.plan().to_dict()
    multiplies = any(k["variant"].startswith(("matmul", "attention")) for k in plan["kernels"])
    multiplies |= any(op["op"].startswith("aten.conv") for op in plan["ops"])  # even if depthwise
    for inputs in [case.inputs, case.resized] if case.resized else [case.inputs]:
        with torch.no_grad():
            expected = as_module(case.function)(*copy.deepcopy(inputs))
        result = model(*copy.deepcopy(inputs))
        assert_matches(result, expected, tolerance_for(FP16) if multiplies else None)


def test_integers_that_the_gpu_would_get_wrong_go_to_the_cpu():
    def function(end, places):
        spaced = torch.linspace(4.3, end, 50, dtype=torch.long)
        powers = torch.logspace(4.3, end + 3, 4, dtype=torch.long)
        return spaced, powers, spaced.scatter_reduce(0, places, spaced.flip(0) << 40, "amax")

    path = check(function, torch.tensor(-3), torch.randint(9, (50,)), units=(MIXED,))
    with pytest.raises(pumice.Error, match=r"(?s)no float64.*GPU kernel can only add"):
        pumice.load(path, **GPU)


@pytest.mark.parametrize("settings", [{}, {"activation": "gelu", "norm_first": True}])
@torch.no_grad()
def test_the_fused_encoder_layer_of_a_strict_export(settings):
    layer = randomize(torch.nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, **settings))
    padding = torch.arange(5) > torch.tensor([[4], [2]])
    for masks in [(None, padding), (torch.ones(5, 5).triu(1) > 0, padding)]:
        inputs, path = (f(2, 5, 16), *masks), new_path()
        torch.export.save(torch.export.export(layer, inputs, strict=True), path)
        for unit in UNITS:
            assert_matches(pumice.load(path, **unit)(*inputs), layer(*inputs))


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: torch.linalg.svdvals(x * 1j), "complex|real tensors only"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5), r"model\.eval\(\)"),
        (lambda x: F.interpolate(x.byte(), 5, mode="bilinear"), "floating dtype"),
        (torch.linalg.eigvals, "does not have this operator"),
    ],
)
def test_refusals_say_what_is_accepted(function, advice):
    path = save(function, (f(1, 2, 3, 3),))
    with pytest.raises(pumice.Error, match=advice):
        pumice.load(path, **CPU)


# What has no entry in the table of lowerings, and why.
EXCEPTIONS = {
    "random": ["aten.rand.default", "aten.randn.default", "aten.randperm.default"],
    "complex": ["aten._fft_c2r.default", "aten._fft_r2c.default", "aten._fft_c2c.default"],
    "inlined": ["higher_order.wrap_with_set_grad_enabled"],
    "writes to an out= argument": ["aten.atan2.out"],
}


def core_operators():
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
        if name.startswith("aten::") and op is not None and torch.Tag.core in op.tags:
            yield str(op)


def test_core_operators_and_those_of_stock_models_are_lowered():
    stock = Path(__file__).with_name("stock_model_ops.txt").read_text().split()
    wanted = {
        name.replace("_.", ".") if "__." not in name else name
        for name in [*stock, *core_operators()]
    }
    assert wanted.difference(_core.operators(), *EXCEPTIONS.values()) == set()


def test_the_list_in_the_docs_is_current():
    script = ROOT / "docs" / "list_operators.py"
    table = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, check=True
    ).stdout
    assert table in (ROOT / "docs" / "operators.md").read_text(), f"run {script.name} --write"


def test_one_command_runs_one_row():
    arguments = [sys.executable, ROOT / "benchmarks" / "op.py", "einsum", "--seconds", "0.01"]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "matches PyTorch" in done.stdout
