"""Products of bytes, and of values that are dequantised from bytes."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from support import BASE_TIER, CPU, GPU, assert_matches, save
from torch import nn

import pumice

ops = torch.ops.quantized_decomposed
ROWS = ({0: torch.export.Dim.DYNAMIC},)


def variants(model):
    return [k["variant"] for k in model.plan().to_dict()["kernels"] if "matmul" in k["variant"]]


def random_bytes(*shape, dtype=torch.int8):
    return torch.randint(0, 256, shape).to(dtype)


class Bytes(nn.Module):
    def __init__(self, depth, width):
        super().__init__()
        self.register_buffer("weight", random_bytes(depth, width))

    def forward(self, x):
        return torch._int_mm(x, self.weight)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
@pytest.mark.parametrize(("depth", "width"), [(64, 32), (1100, 21)])
def test_int_mm_is_exact(depth, width, dtype):
    module = Bytes(depth, width)
    module.weight[:, 0] = 127
    path = save(module, (random_bytes(9, depth, dtype=dtype),), dynamic_shapes=ROWS)
    for options, word in [
        (GPU, "int8 dot"),
        (BASE_TIER, "int8"),
        ({**GPU, "target": "mali"}, "int8 dot"),
        (CPU, ""),
    ]:
        model = pumice.load(path, **options)
        assert all(variant.endswith(word) for variant in variants(model))
        assert bool(variants(model)) == bool(word)
        assert [op.get("weights") for op in model.plan().to_dict()["ops"]] == ["int8"]
        for rows in (1, 37):
            x = random_bytes(rows, depth, dtype=dtype)
            x[0] = 127  # The sum is beyond what a float32 holds.
            assert torch.equal(model(x), (x.long() @ module.weight.long()).int())


def test_two_inputs():
    a, b = random_bytes(20, 45), random_bytes(45, 19)
    path = save(torch._int_mm, (a, b))
    for options in (GPU, CPU):
        assert torch.equal(pumice.load(path, **options)(a, b), (a.long() @ b.long()).int())


class Pairs(nn.Module):
    """A layer between the pairs that PT2E leaves."""

    def __init__(self, shape, dtype, weight_zero=0):
        super().__init__()
        limits = torch.iinfo(dtype)
        self.grid = 0.03, limits.min + 100, limits.min, limits.max, dtype
        self.register_buffer("codes", random_bytes(*shape))
        self.register_buffer("scales", torch.rand(shape[0]) / 100)
        self.register_buffer("zeros", torch.full(shape[:1], weight_zero))

    def forward(self, x):
        x = ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *self.grid), *self.grid)
        weight = ops.dequantize_per_channel(
            self.codes, self.scales, self.zeros, 0, -128, 127, torch.int8
        )
        return (F.linear(x, weight) if weight.dim() == 2 else F.conv2d(x, weight, padding=1)).relu()


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
@pytest.mark.parametrize(
    ("shape", "given"), [((24, 72), (9, 72)), ((24, 72), (1, 72)), ((24, 16, 3, 3), (2, 16, 7, 5))]
)
def test_dequantised_operands_are_multiplied_as_bytes(shape, given, dtype):
    module, x = Pairs(shape, dtype), torch.randn(given)
    path = save(module, (x,))
    model = pumice.load(path, **GPU)
    assert [variant.endswith("int8 dot") for variant in variants(model)] == [True]
    assert_matches(model(x), module(x))
    plain = pumice.load(path, **BASE_TIER)
    assert "int8" in plain.plan().to_dict()["ops"][-2]["weights"]
    assert_matches(plain(x), module(x))


def test_weights_with_a_zero_point_are_multiplied_as_floats():
    module, x = Pairs((24, 72), torch.int8), torch.randn(9, 72)
    model = pumice.load(save(module, (x,)), **GPU)
    module.zeros[3] = 9
    model.set_weights({"zeros": module.zeros})
    assert_matches(model(x), module(x))
    assert "int8" not in variants(model)[0]


def test_a_code_outside_its_stated_bounds_is_refused():
    class Narrow(Pairs):
        def forward(self, x):
            return F.linear(
                x, ops.dequantize_per_channel(self.codes, self.scales, None, 0, -8, 7, torch.int8)
            )

    path = save(Narrow((24, 72), torch.int8), (torch.ones(72),))
    with pytest.raises(pumice.Error, match="outside the quant_min and quant_max"):
        pumice.load(path, **GPU)


def test_a_zero_point_far_from_the_bytes_does_not_overflow():
    class Far(Bytes):
        def forward(self, x):
            return (x.float() - 100_000) * 0.1 @ (self.weight.abs().float() * 0.01)

    module, x = Far(512, 24), random_bytes(9, 512, dtype=torch.uint8)
    model = pumice.load(save(module, (x,)), **GPU)
    assert variants(model)[0].endswith("int8 dot")
    assert_matches(model(x), module(x))
