"""Weights that a graph holds as integers or halves stay so, on the GPU and on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from support import BASE_TIER, CPU, GPU, assert_matches, command, save
from test_low_bit_weights import formats_in
from torch import nn

import pumice
from pumice.sweep._quantized import FromIntegers


@pytest.mark.parametrize("has_zero", [False, True])
@pytest.mark.parametrize(("depth", "group", "stored"), [(96, 24, 24), (45, 45, 48), (36, 12, None)])
def test_integers_with_scales_for_groups(depth, group, stored, has_zero):
    module = FromIntegers(21, depth, group, has_zero)
    path = save(module, (torch.ones(2, depth),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    for options in (GPU, BASE_TIER, CPU):
        model = pumice.load(path, **options)
        assert formats_in(model) == {"": f"int8 in groups of {stored}" if stored else "float32"}
        for x in (torch.randn(1, depth), torch.randn(11, depth)):
            assert_matches(model(x), module(x))


class Halves(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.table = nn.Parameter(torch.randn(131, 67).to(dtype))

    def forward(self, tokens, x):
        return F.linear(self.table.to(x.dtype)[tokens] * x, self.table.to(x.dtype))


@pytest.mark.parametrize("widens", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_are_not_widened(dtype, widens):
    module, x = Halves(dtype), torch.randn(67).to(torch.float32 if widens else dtype)
    shapes = ({0: torch.export.Dim.DYNAMIC}, None)
    path = save(module, (torch.arange(3), x), dynamic_shapes=shapes)
    for options in (GPU, CPU):
        model = pumice.load(path, **options)
        assert set(formats_in(model).values()) == {str(dtype).removeprefix("torch.")}
        for tokens in (torch.tensor([-1]), torch.randint(131, (20,))):
            assert_matches(model(tokens, x), module(tokens, x))
        with pytest.raises(pumice.Error, match="131 is out of range"):
            model(torch.tensor([131]), x)


def test_the_cpu_multiplies_them_as_they_are_stored(tmp_path):
    path = save(nn.Linear(256, 256).half(), (torch.ones(1, 256).half(),))
    for weights, words in [("model", "product of halves"), ("int4", "product of int4")]:
        command("plan", path, "--dump-ir", tmp_path, weights=weights, device="cpu")
        assert words in max(tmp_path.glob("*share_duplicates.txt")).read_text()


def test_the_scale_may_come_first():
    class Scaled(FromIntegers):
        def forward(self, x):
            return F.linear(x, (self.steps / 9 * self.codes).flatten(1))

    module, x = Scaled(21, 64, 32, has_zero=False), torch.randn(2, 64)
    model = pumice.load(save(module, (x,)), **GPU)
    assert formats_in(model) == {"": "int8 in groups of 32"}
    assert_matches(model(x), module(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_fp16_does_not_widen_a_table_of_halves(dtype):
    module, inputs = Halves(dtype), (torch.arange(9), torch.randn(67))
    model = pumice.load(save(module, inputs), precision="fp16", **GPU)
    assert "float32" not in {op.get("weights") for op in model.plan().to_dict()["ops"]}
    assert_matches(model(*inputs), module(*inputs), 1e-2)
