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
from pumice.sweep._packed import round_weights


def as_int8(weight, group):
    """The format, as docs/quantisation.md gives it."""
    parts = []
    for part in weight.split(group, 1):
        base = part.amin(1, keepdim=True).bfloat16().float()
        step = ((part.amax(1, keepdim=True) - base).abs() / 255).bfloat16().float()
        parts.append(((part - base) / step.clamp(min=1e-38)).round().clamp(0, 255) * step + base)
    return torch.cat(parts, 1)


def as_plain_int4(weight):
    """Rounded between the least and the greatest of each 32."""
    groups = weight.unflatten(1, (-1, 32))
    base = groups.amin(2, keepdim=True)
    step = (groups.amax(2, keepdim=True) - base) / 15
    return (((groups - base) / step).round() * step + base).flatten(1)


class Tied(nn.Module):
    def __init__(self, words=50, width=44):
        super().__init__()
        self.table, self.first = nn.Embedding(words, width), nn.Linear(width, 80)
        self.second = nn.Linear(80, width)

    def forward(self, tokens):
        hidden = self.second(self.first(self.table(tokens)).relu())
        return F.linear(hidden[-1:], self.table.weight), hidden


def reference(module, path, bits, group=32, exempt=()):
    module, options = copy.deepcopy(module), {"weights_exempt_paths": list(exempt)}
    assert round_weights(module, path, weights=f"int{bits}", weight_group_size=group, **options)
    return module


def formats_in(model):
    ops = (model.plan() if isinstance(model, pumice.Model) else model).to_dict()["ops"]
    return {op["module_path"]: op["weights"] for op in ops if "weights" in op}


@pytest.fixture(scope="module")
def tied():
    torch.manual_seed(0)
    module, tokens = randomize(Tied()), torch.randint(0, 50, (9,))
    module.first.weight.data[0] = 0.25  # A group with no range has a step of 0.
    return module, tokens, save(module, (tokens,))


@pytest.mark.parametrize("bits", [8, 4])
def test_each_tier_decodes_the_same_weights(tied, bits):
    module, tokens, path = tied
    expected = reference(module, path, bits)(tokens)
    mixed = {**MIXED, "module_path_blocklist": ["first"]}
    for options in (GPU, CPU) if bits == 8 else (GPU, BASE_TIER, FRAGMENTS, CPU, mixed):
        model = pumice.load(path, weights=f"int{bits}", **options)
        assert_matches(model(tokens), expected, tolerance_for(options))


def test_groups_and_exemptions(tied):
    module, tokens, path = tied
    options = {"weights": "int4", "weight_group_size": 16, "weights_exempt_paths": ["second"]}
    expected = reference(module, path, 4, 16, ["second"])(tokens)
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
    for weights, share in [("model", 1.01), ("int8", 0.57), ("int4", 0.42)]:
        plan = pumice.plan(path, weights=weights, precision="fp16", target="nvidia-hopper")
        assert plan.to_dict()["summary"]["weight_bytes"] <= share * halves


def test_a_tied_table_above_the_binding_range_is_stored_once(tmp_path):
    module, tokens = randomize(Tied(1000, 64)), torch.randint(0, 1000, (9,))
    path, target = save(module, (tokens,)), tmp_path / "small.json"
    target.write_text(json.dumps({"limits": {"binding_bytes": 100_000}}))
    floats = 4 * sum(weight.numel() for weight in module.parameters())
    for weights, share in [("model", 1.05), ("int4", 0.22)]:
        model = pumice.load(path, weights=weights, target=target, **GPU)
        assert model.plan().to_dict()["summary"]["weight_bytes"] <= share * floats
    assert_matches(model(tokens), reference(module, path, 4)(tokens))


@pytest.mark.parametrize(("bits", "group"), [(4, 32), (8, 16), (4, 8)])
def test_one_row_at_a_time(bits, group):
    module, x = randomize(nn.Sequential(nn.Linear(96, 21))), torch.randn(1, 96)
    path = save(module, (x,))
    expected = reference(module, path, bits, group)(x)
    for options in (GPU, BASE_TIER, {**FRAGMENTS, "precision": "model"}):
        model = pumice.load(path, weights=f"int{bits}", weight_group_size=group, **options)
        assert_matches(model(x), expected)


@pytest.mark.parametrize(
    ("bits", "group", "depth", "rows"),
    [(4, 32, 96, 1), (4, 16, 1040, 2), (8, 64, 1088, 1), (8, 16, 48, 3), (4, 8, 96, 1)],
)
def test_few_rows_times_codes_on_the_matrix_units(bits, group, depth, rows):
    module = randomize(nn.Sequential(nn.LayerNorm(depth), nn.Linear(depth, 37), nn.Tanh()))
    x = torch.randn(rows, depth)
    path = save(module, (x,))
    model = pumice.load(path, weights=f"int{bits}", weight_group_size=group, **FRAGMENTS)
    assert_matches(model(x), reference(module, path, bits, group)(x), tolerance_for(FRAGMENTS) / 4)
    (kernel,) = model.plan().to_dict()["kernels"]
    assert kernel["variant"].endswith("in registers") == (group > 8)


@pytest.mark.parametrize("depth", [12288, 24576])
def test_a_row_that_may_not_fit_in_shared_memory(depth):
    module, x = randomize(nn.Sequential(nn.Linear(depth, 16))), torch.randn(1, depth)
    path = save(module, (x,))
    model = pumice.load(path, weights="int8", **FRAGMENTS)
    assert_matches(model(x), reference(module, path, 8)(x), tolerance_for(FRAGMENTS))


def test_a_row_beyond_halves_is_multiplied_in_float32():
    module, x = randomize(nn.Sequential(nn.Linear(64, 32))), torch.randn(1, 64)
    path = save(module, (x,))
    model = pumice.load(path, weights="int4", **FRAGMENTS)
    x[0, 63] = 1e5
    with pytest.warns(UserWarning, match="beyond the range of float16"):
        assert_matches(model(x), reference(module, path, 4)(x))


@pytest.mark.parametrize(("usual", "largest"), [(1e-4, 1e-2), (300, 3e4), (1e-4, 1e-4)])
def test_halves_from_codes_are_as_near_as_rounded_weights(usual, largest):
    """Beside an outlier most codes are far from the middle. Small weights have a subnormal step."""
    module, x = nn.Sequential(nn.Linear(64, 32, bias=False)), torch.randn(16, 64)
    module[0].weight.data.uniform_(0, usual)[:, ::32] = largest
    x[:, ::32] = 0
    path = save(module, (x,))
    model = pumice.load(path, weights="int8", **FRAGMENTS)
    assert_matches(model(x), reference(module, path, 8)(x), tolerance_for(FRAGMENTS) / 4)
    assert model.plan().to_dict()["kernels"][0]["problem"].endswith("codes")


def test_codes_within_a_step_of_the_largest_half_stay_finite():
    module, x = nn.Sequential(nn.Linear(96, 40, bias=False)), torch.randn(19, 96)
    module[0].weight.data.uniform_(-6e4, 6e4)
    path = save(module, (x,))
    with pytest.warns(UserWarning, match="beyond the range of float16"):
        ours = pumice.load(path, weights="int4", **FRAGMENTS)(x)
    assert_matches(ours, reference(module, path, 4)(x))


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
    path = save(module, (tokens,))
    expected = reference(module, path, 8)(tokens)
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
    assert_matches(model(tokens), reference(module, path, 8)(tokens), 1e-2)


def test_a_layer_with_one_input_is_quantised_on_both_units():
    module, x = randomize(nn.Sequential(nn.Linear(1, 64))), torch.randn(9, 1)
    path = save(module, (x,))
    expected = reference(module, path, 8)(x)
    for options in (GPU, CPU):
        assert_matches(pumice.load(path, weights="int8", **options)(x), expected)


def test_every_row_is_stored_by_a_kernel_that_is_short_of_registers():
    """NVIDIA's driver 580 miscompiled one way to write this kernel, at these very sizes."""
    rows, width = (3071, 1248) if DEVICE["type"] != "software" else (71, 96)
    layers = randomize(nn.Sequential(*(nn.Linear(width, width) for _ in range(2))))
    layers.insert(1, nn.Tanh())
    x = torch.randn(rows, width)
    path = save(layers, (x,))
    model = pumice.load(path, **FRAGMENTS, weights="int8")
    assert_matches(model(x), reference(layers, path, 8)(x), tolerance_for(FRAGMENTS))


@pytest.mark.parametrize("group", [8, 32, 4096])
def test_int8_rounds_between_the_extremes_of_a_group(tied, group):
    module, _, path = tied
    rounded = reference(module, path, 8, group)
    for name, layer in module.named_children():
        assert torch.equal(rounded.get_submodule(name).weight, as_int8(layer.weight, group))


@pytest.mark.parametrize("size", [1e-9, 1, 1e5])
def test_int4_misses_by_less_than_plain_rounding_in_more_bits(size):
    module = nn.Linear(256, 100)
    module.weight.data = size * torch.randn(100, 256) * torch.rand(100, 1)
    module.weight.data[3] = 0
    rounded = reference(module, save(module, (torch.randn(1, 256),)), 4).weight
    plain = as_plain_int4(module.weight).nan_to_num()
    assert (rounded - module.weight).norm() < (plain - module.weight).norm()
    assert rounded[3].abs().max() < 1e-11


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e30])
def test_a_weight_that_int4_cannot_hold_is_refused(value):
    module = nn.Linear(64, 8)
    module.weight.data[5, 40] = value
    path = save(module, (torch.ones(1, 64),))
    for options in (GPU, CPU):
        with pytest.raises(
            pumice.Error, match=r"aten.linear.*int4 cannot hold.*weights_exempt_paths"
        ):
            pumice.load(path, weights="int4", **options)(torch.ones(1, 64))


@pytest.mark.parametrize("cause", ["gain", "weights"])
def test_columns_that_meet_large_inputs_get_a_finer_grid(cause):
    module = nn.Sequential(nn.RMSNorm(256), nn.Linear(256, 256, bias=False))
    x, large = torch.randn(64, 256), torch.arange(256) % 32 == 0
    if cause == "gain":
        module[0].weight.data[large] = 30
    else:
        x[:, large] *= 16
        module[1].weight.data[:, large] /= 4
    path = save(module, (x,))
    model, plain = pumice.load(path, weights="int4", **GPU), copy.deepcopy(module)
    plain[1].weight.data = as_plain_int4(module[1].weight.data)
    assert_matches(model(x), reference(module, path, 4)(x))
    assert (model(x) - module(x)).norm() < 0.6 * (plain(x) - module(x)).norm()


class Layer(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.q, self.k, self.v = (nn.Linear(width, n) for n in (width, width // 4, width // 4))
        self.gate, self.up = nn.Linear(width, inner), nn.Linear(width, inner)
        self.down = nn.Linear(inner, width)

    def forward(self, x):
        normed = self.norm(x)
        q, k, v = (layer(normed).unflatten(1, (-1, 16)) for layer in (self.q, self.k, self.v))
        x = x + F.scaled_dot_product_attention(q, k, v).flatten(1)
        normed = self.norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def decoder(width, words=600, inner=128):
    layers = (
        nn.Embedding(words, width),
        Layer(width, inner),
        nn.RMSNorm(width),
        nn.Linear(width, words),
    )
    return nn.Sequential(*layers)


def test_bits_go_to_the_last_layer_and_to_small_ones_within_a_budget():
    module = decoder(1024, 4096, 4096).half()
    plan = pumice.plan(save(module, (torch.arange(2),)), weights="int4", target="nvidia-hopper")
    bits = {name: int(text[3]) for name, text in formats_in(plan).items()}
    assert bits == {
        "0": 4,
        "1.q": 6,
        "1.k": 6,
        "1.v": 6,
        "1.gate": 4,
        "1.up": 4,
        "1.down": 4,
        "3": 6,
    }
    assert "int6 in groups of 32" in str(plan)


@pytest.mark.parametrize(("width", "bits"), [(576, 5), (768, 4)])
def test_rows_that_256_does_not_divide_get_a_fifth_bit(width, bits):
    path = save(nn.Sequential(nn.Linear(width, 64)), (torch.ones(width),))
    assert formats_in(pumice.plan(path, weights="int4", **CPU)) == {
        "0": f"int{bits} in groups of 32"
    }


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_five_and_six_bits_with_scaled_columns_cost_no_kernel(rows, dtype):
    module, tokens = randomize(decoder(64)).to(dtype), torch.randint(600, (rows,))
    path = save(module, (tokens,))
    expected = reference(copy.deepcopy(module).float(), path, 4)(tokens).to(dtype)
    for options in (CPU, GPU, BASE_TIER, FRAGMENTS) if dtype == torch.float32 else (CPU, GPU):
        model = pumice.load(path, weights="int4", **options)
        assert {text[:4] for text in formats_in(model).values()} >= {"int4", "int5", "int6"}
        assert_matches(model(tokens), expected, tolerance_for(options))
    plans = [pumice.plan(path, weights=kind, **GPU).to_dict() for kind in ("int8", "int4")]
    assert plans[1]["summary"]["dispatches"] <= plans[0]["summary"]["dispatches"]


class Experts(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.stack = form, nn.Parameter(torch.randn(6, 40, 72))

    def forward(self, x, ids):
        x = x.tanh()
        if self.form == "chosen":
            return torch.bmm(self.stack[ids], x[..., None])
        if self.form == "stored transposed":
            return torch.bmm(x[:, None, :40], self.stack[ids])
        if self.form == "one by one":
            return sum(F.linear(x, self.stack[i]) * (ids == i)[:, None] for i in range(6))
        return torch.bmm(x.expand(6, -1, -1), self.stack.mT)


@pytest.mark.parametrize("rows", [2, 30])
@pytest.mark.parametrize("form", ["chosen", "stored transposed", "one by one", "all"])
def test_stacked_experts_are_quantised(form, rows):
    module, inputs = Experts(form), (torch.randn(rows, 72), torch.randint(6, (rows,)))
    path = save(module, inputs)
    expected = reference(module, path, 4)(*inputs)
    for options in (GPU, CPU):
        model = pumice.load(path, weights="int4", **options)
        assert set(formats_in(model).values()) == {"int4 in groups of 32"}
        assert_matches(model(*inputs), expected)


def test_new_weights_that_int4_cannot_hold_leave_the_old_ones():
    module, x = nn.Linear(64, 8), torch.ones(1, 64)
    model = pumice.load(save(module, (x,)), weights="int4", **GPU)
    before = model(x)
    with pytest.raises(pumice.Error, match="int4 cannot hold"):
        model.set_weights({"weight": torch.full((8, 64), torch.inf)})
    assert torch.equal(model(x), before)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_table_several_times_the_binding_range_stays_on_the_gpu(bits, tmp_path):
    module, tokens = randomize(Tied(4000, 128)), torch.randint(0, 4000, (9,))
    path, target = save(module, (tokens,)), tmp_path / "small.json"
    target.write_text(json.dumps({"limits": {"binding_bytes": 140_000}}))
    model = pumice.load(path, weights=f"int{bits}", target=target, **GPU)
    assert_matches(model(tokens), reference(module, path, bits)(tokens))
