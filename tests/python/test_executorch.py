"""ExecuTorch's files. tests/pte/make_files.py wrote them, with what eager PyTorch gives."""

import math
import os
import pickle
import random
import resource
import shutil

import numpy as np
import pytest
import torch
from pte_files import FILES, recorded_calls
from support import CPU, GPU, MIXED, assert_matches, command, command_json
from torch.utils._pytree import tree_leaves

import pumice

TARGET = {"target": "nvidia-hopper"}


def replay(model, name, tolerance=None):
    for inputs, outputs in recorded_calls(name):
        assert_matches(tree_leaves(model(*inputs)), outputs, tolerance)


def delegation_of(path, status=0):
    plan = command_json("plan", FILES / path, status=status, **TARGET)
    return plan["models"][0]["delegation"]


@pytest.mark.parametrize("units", [GPU, CPU], ids=["gpu", "cpu"])
@pytest.mark.parametrize("file", sorted(path.stem for path in FILES.glob("*.pte")))
def test_it_matches_pytorch(file, units):
    name, variant = file.split("-")
    # Under GPU, an op on the CPU is an error. Only sizes that depend on data need it.
    model = pumice.load(
        FILES / f"{file}.pte", **(MIXED if name == "nonzero" and units is GPU else units)
    )
    replay(model, name, 1e-2 if variant == "fp16" else None)


def test_the_split_in_the_file_makes_no_difference():
    summaries = [
        pumice.plan(FILES / f"convnet-{variant}.pte", **TARGET).to_dict()["summary"]
        for variant in ("plain", "vulkan", "split")
    ]
    assert [(s["cpu"], s["partitions"]) for s in summaries] == [(0, 1)] * 3
    assert len({s["dispatches"] for s in summaries}) == 1


@pytest.mark.parametrize("variant", ["plain", "vulkan"])
def test_decomposed_attention_is_one_kernel(variant):
    kernels = pumice.plan(FILES / f"encoder-{variant}.pte", **TARGET).to_dict()["kernels"]
    assert sum(kernel["variant"].startswith("attention") for kernel in kernels) == 1


def test_force_fp16_sets_the_precision():
    plans = [
        pumice.plan(FILES / f"convnet-{v}.pte", **TARGET).to_dict() for v in ("vulkan", "fp16")
    ]
    assert [plan["precision"] for plan in plans] == ["model", "fp16"]


@pytest.mark.parametrize("variant", ["plain", "vulkan"])
def test_it_finds_the_axes_that_vary(variant):
    encoder = pumice.load(FILES / f"encoder-{variant}.pte", **CPU)
    assert [info.shape for info in encoder.inputs] == [(-1, -1), (-1, -1)]
    ones = torch.ones(5, 13, dtype=torch.int64)
    with pytest.raises(pumice.Error, match="dimension 1 must be between 1 and 12"):
        encoder(ones[:2], ones[:2])
    with pytest.raises(pumice.Error, match="input_1"):
        encoder(ones[:2, :5], ones[:2, :6])
    images = pumice.load(FILES / f"batches-{variant}.pte", **CPU).inputs[0]
    assert images.shape[:2] == (-1, 3)


@pytest.mark.parametrize("file", ["accumulator-plain", "primed-plain", "llama-vulkan"])
def test_reset_restores_buffers(file):
    model = pumice.load(FILES / f"{file}.pte", **GPU)
    for _ in range(2):
        replay(model, file.split("-")[0])
        model.reset()


def test_a_position_outside_the_cache_is_an_error():
    model = pumice.load(FILES / "llama-vulkan.pte", **GPU)
    with pytest.raises(pumice.Error, match="out of range"):
        model(torch.ones(1, 3, dtype=torch.int64), torch.tensor([14]))


def test_arguments_and_results_nest_as_exported():
    model = pumice.load(FILES / "signatures/nested.pte", **GPU)
    assert [info.name for info in model.inputs] == ["input_0", "input_1", "shift"]
    a, b, shift = torch.randn(3, 2, 4)
    doubled = b * 2
    result = model((a, b), 3, shift=shift)
    assert_matches(result, {"sum": a * 3 + shift, "parts": [doubled - 1, None]})
    assert_matches(b, doubled)
    with pytest.raises(pumice.Error, match="fixed at 3"):
        model((a, b), 4, shift=shift)


def test_methods(tmp_path):
    path, x = FILES / "signatures/methods.pte", torch.randn(2, 4)
    assert_matches(pumice.load(path, **GPU)(x), x.relu() + 1)
    assert pumice.load(path, method="get_max_length", **GPU)() == 16
    assert pumice.load(path, method="get_scale", **GPU)() == 0.1
    np.save(tmp_path / "x.npy", x)
    command("run", path, "-i", tmp_path / "x.npy", "-o", tmp_path, method="halve", **GPU)
    assert_matches(np.load(tmp_path / "output_0.npy"), x.cumsum(1) / 2)
    names = {model["name"] for model in command_json("plan", path, **TARGET)["models"]}
    assert names == {"forward", "halve", "get_max_length", "get_scale"}
    assert "halve" in command("run", path, method="third", status=2, **CPU).stderr


def test_constants_that_are_not_finite():
    path, x = FILES / "signatures/infinite.pte", torch.randn(2)
    model = pumice.load(path, **CPU)
    assert_matches(model(x, -math.inf), x * 2)
    with pytest.raises(pumice.Error, match="fixed at -inf"):
        model(x, "-inf")
    assert pumice.load(path, method="get_floor", **CPU)() == -math.inf
    assert pumice.load(path, method="get_name", **CPU)() == "-inf"


def test_a_pte_is_known_by_its_content(tmp_path):
    path = shutil.copy(FILES / "convnet-split.pte", tmp_path / "model.pt2")
    assert command_json("check", path, **GPU)["passed"]


@pytest.mark.parametrize("file", ["kernels", "vulkan"])
def test_weights_are_found_beside_it(file, tmp_path):
    replay(pumice.load(FILES / f"external/{file}.pte", **GPU), "convnet")
    alone = shutil.copy(FILES / f"external/{file}.pte", tmp_path)
    done = command("plan", alone, status=2, **TARGET)
    assert "from a .ptd file, and none beside it" in done.stderr
    assert "In the file, forward has" in done.stdout


@pytest.fixture
def external(tmp_path):
    return shutil.copytree(FILES / "external", tmp_path / "external")


@pytest.mark.parametrize(("file", "count"), [("kernels", 1), ("vulkan", 3)])
def test_a_pickle_has_the_weights_files_that_are_used(file, count, external):
    model = pumice.load(external / f"{file}.pte", **CPU)
    shutil.rmtree(external)
    assert len(model.__getstate__()["weights_files"]) == count
    for _ in range(2):
        model = pickle.loads(pickle.dumps(model))
        replay(model, "convnet")


def test_files_are_copied_when_few_more_may_be_opened(external):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    held = [os.open(os.devnull, os.O_RDONLY) for _ in range(16)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (held[-1] + 16, limits[1]))
    try:
        models = [pumice.load(external / "vulkan.pte", **CPU) for _ in range(8)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for descriptor in held:
            os.close(descriptor)
    for path in external.iterdir():
        path.write_bytes(b"")
    replay(models[-1], "convnet")


def test_another_models_weights_are_not_taken_by_mistake(tmp_path):
    path = shutil.copy(FILES / "external/kernels.pte", tmp_path / "model.pte")
    weights = (FILES / "external/_default_external_constant.ptd").read_bytes()
    (tmp_path / "first.ptd").write_bytes(weights[:-600] + bytes(600))
    (tmp_path / "second.ptd").write_bytes(weights)
    with pytest.raises(pumice.Error, match=r"first.ptd has, but that may be another .* model.ptd"):
        pumice.load(path, **CPU)
    (tmp_path / "second.ptd").rename(tmp_path / "model.ptd")
    replay(pumice.load(path, **CPU), "convnet")
    (tmp_path / "model.ptd").write_bytes(weights[:-600])
    with pytest.raises(pumice.Error, match=r"model\.ptd: it is cut short"):
        pumice.load(path, **CPU)


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("coreml/split.pte", "CoreMLBackend.*only the Core ML runtime.*VulkanPartitioner"),
        ("refused/ambiguous_buffer.pte", "alias_buffer_mutations"),
        ("refused/buffer_scaled.pte", r"shape \[4, 4\].*which of its 2 constants"),
        ("refused/buffer_as_weight.pte", "alias_buffer_mutations"),
        ("refused/buffer_coupled.pte", "alias_buffer_mutations"),
        ("refused/merged.pte", "merged results that are equal"),
        ("refused/view.pte", "views of larger tensors"),
        ("refused/loop.pte", "`map` or `scan`"),
        ("external/_default_external_constant.ptd", "weights file. Give the .pte"),
    ],
)
def test_what_cannot_run_is_refused_by_name(file, words):
    with pytest.raises(pumice.Error, match=words):
        pumice.load(FILES / file, **CPU)


@pytest.mark.parametrize("option", ["nn_module_allowlist", "module_path_blocklist"])
def test_module_filters_say_that_there_are_no_names(option):
    with pytest.warns(UserWarning, match=f"{option} is ignored: the file has no module names"):
        plan = pumice.plan(FILES / "convnet-vulkan.pte", **{option: "stem"}, **TARGET)
    assert plan.to_dict()["summary"]["cpu"] == 0


@pytest.mark.parametrize("variant", ["plain", "vulkan"])
def test_operator_filters_use_pytorchs_names(variant):
    path = FILES / f"convnet-{variant}.pte"
    model = pumice.load(path, operator_blocklist="aten.add.Tensor", **MIXED)
    ops = model.plan().to_dict()["ops"]
    assert [op["op"] for op in ops if op["unit"] == "cpu"] == ["aten.add.Tensor"]
    replay(model, "convnet")


def test_the_plan_says_how_the_file_is_split():
    split = delegation_of("convnet-split.pte")
    assert [partition["backend"] for partition in split["partitions"]] == ["VulkanBackend"] * 3
    assert split["ops_outside"] == {"aten::max_pool2d_with_indices.out": 1, "aten::mean.out": 1}
    first = split["partitions"][0]
    assert first["ops"]["et_vk.conv_with_clamp.default"] == 1
    assert first["weight_bytes"] == 4 * (8 * 3 * 3 * 3 + 8)
    payload = (FILES / "convnet-split.pte").read_bytes()[first["offset"] :][: first["bytes"]]
    assert payload[4:8] == b"VH00"
    assert delegation_of("convnet-plain.pte")["partitions"] == []

    text = command("plan", FILES / "convnet-split.pte", **TARGET).stdout
    assert "forward has 3 VulkanBackend partitions, and 2 ops outside" in text


def test_the_split_is_reported_for_a_file_that_cannot_run():
    split = delegation_of("coreml/split.pte", status=2)
    assert [(p["backend"], p["ops"]) for p in split["partitions"]] == [("CoreMLBackend", None)] * 2
    assert split["ops_outside"] == {"aten::add.out": 1}


@pytest.mark.parametrize(
    "file",
    [
        "convnet-split",
        "branches-plain",
        "llama-vulkan",
        "xnnpack/pictures-per_channel",
        "xnnpack/llama-8da4w",
        "quantized/static-vulkan",
    ],
)
def test_damage_is_an_error(file, tmp_path):
    whole, path, chance = (FILES / f"{file}.pte").read_bytes(), tmp_path / "x.pte", random.Random(0)
    for length in range(8, len(whole), len(whole) // 20):
        path.write_bytes(whole[:length])
        with pytest.raises(pumice.Error, match="cut short or damaged"):
            pumice.plan(path, **CPU)
    refusals = 0
    for _ in range(100):
        damaged = bytearray(whole)
        for _ in range(4):
            damaged[chance.randrange(8, len(whole))] = chance.choice([0, 1, 7, 127, 255])
        path.write_bytes(damaged)
        try:
            pumice.plan(path, **CPU)
        except pumice.Error as error:
            assert "x.pte" in str(error)
            refusals += 1
    assert refusals > 20
