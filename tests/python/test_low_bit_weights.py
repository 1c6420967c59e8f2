"""`weights="int8"` and `"int4"`, against PyTorch on the dequantised weights."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from support import (
    BASE_TIER,
    CPU,
    DEVICE,
    FRAGMENTS,
    GPU,
    MIXED,
    assert_matches,
    command,
    randomize,
    save,
    tolerance_for,
)
from torch import nn

import pumice


def dequantised(weight, bits, group):
    """The format, as docs/llm.md gives it."""
    parts = []
    for part in weight.float().split(group, 1):
        base = part.amin(1, keepdim=True).bfloat16().float()
        step = ((part.amax(1, keepdim=True) - base).abs() / (2**bits - 1)).bfloat16().float()
        codes = ((part - base) / step.clamp(min=1e-38)).round().clamp(0, 2**bits - 1)
        parts.append(codes * step + base)
    return torch.cat(parts, 1).to(weight.dtype)


class Tied(nn.Module):
    def __init__(self, words=50, width=44):
        super().__init__()
        self.table, self.first = nn.Embedding(words, width), nn.Linear(width, 80)
        self.second = nn.Linear(80, width)

    def forward(self, tokens):
        hidden = self.second(self.first(self.table(tokens)).relu())
        return F.linear(hidden[-1:], self.table.weight), hidden


def reference(module, bits, group=32, exempt=()):
    module = copy.deepcopy(module)
    for name, layer in module.named_children():
        if name not in exempt:
            layer.weight.data = dequantised(layer.weight.data, bits, group)
    return module


@pytest.fixture(scope="module")
def tied():
    torch.manual_seed(0)
    module, tokens = randomize(Tied()), torch.randint(0, 50, (9,))
    module.first.weight.data[0] = 0.25  # A group with no range has a step of 0.
    return module, tokens, save(module, (tokens,))


@pytest.mark.parametrize("bits", [8, 4])
def test_each_tier_decodes_the_same_weights(tied, bits):
    module, tokens, path = tied
    expected = reference(module, bits)(tokens)
    mixed = {**MIXED, "module_path_blocklist": ["first"]}
    for options in (GPU, CPU) if bits == 8 else (GPU, BASE_TIER, FRAGMENTS, CPU, mixed):
        model = pumice.load(path, weights=f"int{bits}", **options)
        assert_matches(model(tokens), expected, tolerance_for(options))


def test_groups_and_exemptions(tied):
    module, tokens, path = tied
    options = {"weights": "int4", "weight_group_size": 16, "weights_exempt_paths": ["second"]}
    expected = reference(module, 4, 16, ["second"])(tokens)
    assert_matches(pumice.load(path, **options, **GPU)(tokens), expected)
    command("check", path, **options, **GPU)
    with pytest.warns(UserWarning, match="third matches no linear"):
        pumice.plan(path, weights="int4", weights_exempt_paths=["third"], **CPU)


@pytest.mark.parametrize("size", [0, 12, "many", 10**12])
def test_a_bad_group_size_is_named(tied, size):
    with pytest.raises(pumice.Error, match="weight_group_size must be"):
        pumice.load(tied[2], weights="int4", weight_group_size=size, **CPU)


def test_only_the_codes_are_stored_and_a_tied_table_once():
    module = Tied(4096, 256)
    path = save(module, (torch.arange(9),))
    halves = 2 * sum(weight.numel() for weight in module.parameters())
    for weights, share in [("model", 1.01), ("int8", 0.57), ("int4", 0.32)]:
        plan = pumice.plan(path, weights=weights, precision="fp16", target="nvidia-hopper")
        assert plan.to_dict()["summary"]["weight_bytes"] <= share * halves


def test_a_tied_table_above_the_binding_range_is_stored_once(tmp_path):
    module, tokens = randomize(Tied(1000, 64)), torch.randint(0, 1000, (9,))
    path, target = save(module, (tokens,)), tmp_path / "small.json"
    target.write_text(json.dumps({"limits": {"binding_bytes": 100_000}}))
    floats = 4 * sum(weight.numel() for weight in module.parameters())
    for weights, share in [("model", 1.05), ("int4", 0.2)]:
        model = pumice.load(path, weights=weights, target=target, **GPU)
        assert model.plan().to_dict()["summary"]["weight_bytes"] <= share * floats
    assert_matches(model(tokens), reference(module, 4)(tokens))


@pytest.mark.parametrize(("bits", "group"), [(4, 32), (8, 16), (4, 8)])
def test_one_row_at_a_time(bits, group):
    module, x = randomize(nn.Sequential(nn.Linear(96, 21))), torch.randn(1, 96)
    path, expected = save(module, (x,)), reference(module, bits, group)(x)
    for options in (GPU, BASE_TIER, {**FRAGMENTS, "precision": "model"}):
        model = pumice.load(path, weights=f"int{bits}", weight_group_size=group, **options)
        assert_matches(model(x), expected)


@pytest.mark.parametrize("bits", [4, 8])
def test_one_row_multiplies_the_codes_themselves(bits, tmp_path):
    path = save(nn.Linear(256, 64), (torch.randn(1, 256),))
    command("plan", path, "--shaders", tmp_path, weights=f"int{bits}", target="nvidia-hopper")
    assert f"#define CODE_BITS {bits}\n" in (tmp_path / "0.comp").read_text()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("kind", ["product", "lookup"])
def test_other_kernels_read_codes_as_bit_fields(kind, bits, tmp_path):
    if kind == "product":
        path = save(nn.Linear(256, 64), (torch.randn(64, 256),))
    else:
        path = save(nn.Embedding(50, 256), (torch.arange(9),))
    command("plan", path, "--shaders", tmp_path, weights=f"int{bits}", target="nvidia-hopper")
    assert "= field_as_float(" in (tmp_path / "0.comp").read_text()


def test_rows_much_shorter_than_a_group_are_encoded_at_load():
    module, tokens = randomize(nn.Sequential(nn.Embedding(40_000, 2))), torch.tensor([0, 39_999])
    path, expected = save(module, (tokens,)), reference(module, 8)(tokens)
    model = pumice.load(path, weights="int8", **GPU)
    assert model.plan().to_dict()["summary"]["dispatches"] == 1
    assert_matches(model(tokens), expected)
    assert_matches(pumice.load(path, weights="int8", **CPU)(tokens), expected)


def test_neighbouring_codes_stay_apart_in_a_long_epilogue():
    """NVIDIA's compiler has taken two lanes of this kernel for one."""
    layers = nn.Embedding(50, 128), nn.Hardswish(), nn.Linear(128, 128)
    module, tokens = randomize(nn.Sequential(*layers)), torch.tensor([1, 2])
    module[0].weight.data.normal_()
    path = save(module, (tokens,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    model = pumice.load(path, **GPU, precision="fp16", weights="int8", target="apple")
    assert_matches(model(tokens), reference(module, 8, exempt=["1"])(tokens), 1e-2)


def test_a_layer_with_one_input_is_quantised_on_both_units():
    module, x = randomize(nn.Sequential(nn.Linear(1, 64))), torch.randn(9, 1)
    path, expected = save(module, (x,)), reference(module, 8)(x)
    for options in (GPU, CPU):
        assert_matches(pumice.load(path, weights="int8", **options)(x), expected)


def test_every_row_is_stored_by_a_kernel_that_is_short_of_registers():
    """NVIDIA's driver 580 miscompiled one way to write this kernel, at these very sizes."""
    rows, width = (3071, 1248) if DEVICE["type"] != "software" else (71, 96)
    layers = randomize(nn.Sequential(*(nn.Linear(width, width) for _ in range(2))))
    expected = reference(layers, 8)
    for module in (layers, expected):
        module.insert(1, nn.Tanh())
    x = torch.randn(rows, width)
    model = pumice.load(save(layers, (x,)), **FRAGMENTS, weights="int8")
    assert_matches(model(x), expected(x), tolerance_for(FRAGMENTS))
