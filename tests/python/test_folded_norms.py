"""Small products that take over the norm before them."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    FP16,
    FRAGMENTS,
    GPU,
    STAGED,
    assert_matches,
    check,
    command,
    kernels_of,
    randomize,
    save,
    tolerance_for,
)
from test_tiles import run_with
from torch import nn

import pumice

HOPPER = {"target": "nvidia-hopper", "precision": "fp16"}


class WrittenOut(nn.Module):
    """As language models have it."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * (wide.pow(2).mean(-1, True) + 1e-6).rsqrt()).to(x.dtype)


class Block(nn.Module):
    def __init__(self, norm, width=72, outputs=136, bias=True):
        super().__init__()
        self.before, self.norm = nn.Linear(40, width), norm
        self.after = nn.Linear(width, outputs, bias)

    def forward(self, x, stream):
        return (F.gelu(self.after(self.norm(stream + self.before(x)))),)


def inputs_of(rows=37, width=72):
    return torch.randn(1, rows, 40), torch.randn(1, rows, width)


def folded(kernels):
    return [kernel["problem"].endswith(" norm") for kernel in kernels]


def kernels_in(model):
    return model.plan().to_dict()["kernels"]


NORMS = {
    "layer": lambda: nn.LayerNorm(72),
    "plain": lambda: nn.LayerNorm(72, eps=0.5, elementwise_affine=False),
    "rms": lambda: nn.RMSNorm(72, eps=1e-5),
    "written_out": lambda: WrittenOut(72),
}


@pytest.mark.parametrize("name", NORMS)
def test_each_kind_has_no_kernel(name):
    module, (x, stream) = randomize(Block(NORMS[name](), bias=name != "rms")), inputs_of()
    inputs = x, stream * torch.rand(37, 1) * 30 + 1
    path = save(module, inputs)
    for options in (FRAGMENTS, STAGED):
        model = pumice.load(path, **options)
        assert_matches(model(*inputs), module(*inputs), tolerance_for(options))
        assert folded(kernels_in(model)) == [False, True]
    assert not any(folded(kernels_of(path, **GPU)))
    command("check", path, **FP16)


def test_a_model_of_halves():
    module = randomize(Block(nn.LayerNorm(72))).half()
    path = check(module, *(x.half() for x in inputs_of()), units=[GPU])
    assert folded(kernels_of(path, **GPU)) == [False, True]


@pytest.mark.parametrize("choice", [3, "shared"])
@pytest.mark.parametrize("options", [FRAGMENTS, STAGED], ids=["fragments", "staged"])
def test_other_tiles(options, choice, tmp_path):
    module, inputs = randomize(Block(nn.LayerNorm(264), 264)), inputs_of(133, 264)
    assert any(folded(kernels_of(save(module, inputs), **options)))
    run_with(choice, module, inputs, options, tmp_path)


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_layer_has_five_barriers(norm_first):
    def barriers(layers):
        layer = nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True, norm_first=norm_first)
        model = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        path = save(model, (torch.empty(1, 128, 768),))
        return sum(kernel["barrier"] for kernel in kernels_of(path, **HOPPER))

    assert barriers(3) - barriers(2) == 5


def test_rows_that_are_gathered_after_the_norm():
    class Windows(Block):
        def forward(self, x, stream):
            normed = self.norm(stream + self.before(x)).view(2, 3, 2, 3, 72)
            return self.after(normed.transpose(1, 2).reshape(4, 9, 72))

    path = check(randomize(Windows(nn.LayerNorm(72))), *inputs_of(36), units=[FP16])
    assert any(folded(kernels_of(path, **FP16)))


@pytest.mark.parametrize(
    "change",
    [lambda x: x + 300, lambda x: x * 1e5, lambda x: x * 1e-7, lambda x: x * 1e-8],
    ids=["far_from_zero", "beyond_half", "subnormal", "rounded_to_zero"],
)
def test_a_row_that_halves_would_spoil_gets_its_norm_back(change):
    module, (x, stream) = (
        randomize(Block(nn.LayerNorm(72, 1e-7, bias=False), bias=False)),
        inputs_of(),
    )
    module.before.bias.data.zero_()
    model = pumice.load(save(module, (x, stream)), **FP16)
    model(x, stream)
    assert any(folded(kernels_in(model)))
    x[0, 20], stream[0, 20] = 0, change(stream[0, 20])
    assert_matches(model(x, stream)[0][0, 20], module(x, stream)[0][0, 20], tolerance_for(FP16))
    assert not any(folded(kernels_in(model)))
    assert all("cooperative" in k["variant"] for k in kernels_in(model) if "matmul" in k["variant"])


def test_what_stays_a_kernel():
    def folds(module, inputs, dynamic_shapes=None, **options):
        path = save(module, inputs, dynamic_shapes=dynamic_shapes)
        return any(folded(kernels_of(path, **HOPPER, **options)))

    module = randomize(Block(nn.LayerNorm(72)))
    assert folds(module, inputs_of())
    assert not folds(module, inputs_of(), fp32_paths=["norm"])
    assert not folds(module, inputs_of(), module_path_blocklist=["norm"])
    assert not folds(module, inputs_of(), weights="int8")
    assert not folds(module, inputs_of(), [{1: torch.export.Dim("rows")}] * 2)
    assert not folds(Block(nn.LayerNorm(768), 768, 3072), inputs_of(4096, 768))
    assert not folds(randomize(Block(nn.LayerNorm((37, 72)))), inputs_of())
    module.norm.weight.data *= 1e-4
    assert not folds(module, inputs_of())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("change", ["overflow", "underflow"])
def test_weights_that_gains_take_out_of_range_get_their_norm_back(change, dtype):
    module = randomize(Block(nn.LayerNorm(72, bias=False), bias=False))
    if change == "overflow":
        module.norm.weight.data[5], module.after.weight.data[0, 5] = 20, 4000
    else:
        module.norm.weight.data *= 0.02
        module.after.weight.data[100:] *= 1e-3
    inputs = [x.to(dtype) for x in inputs_of()]
    path = save(module.to(dtype), inputs)
    assert any(folded(kernels_of(path, **FP16)))
    model, unfolded = (pumice.load(path, **FP16, fp32_paths=own) for own in ([], ["norm"]))
    assert_matches(model(*inputs), unfolded(*inputs), tolerance_for(FP16) / 10)
    assert not any(folded(kernels_in(model)))


def test_weights_of_zero_keep_their_norm_folded():
    module, inputs = randomize(Block(nn.LayerNorm(72))), inputs_of()
    module.after.weight.data.zero_()
    model = pumice.load(save(module, inputs), **FP16)
    assert_matches(model(*inputs), module(*inputs), tolerance_for(FP16))
    assert any(folded(kernels_in(model)))


def test_new_gains_are_folded_again():
    module, inputs = randomize(Block(nn.LayerNorm(72))), inputs_of()
    model = pumice.load(save(module, inputs), **FP16)
    for factor, folds in [(2, True), (1e-5, False)]:
        module.norm.weight.data *= factor
        module.norm.bias.data.normal_(0, factor / 10)
        model.set_weights(module.state_dict())
        assert_matches(model(*inputs), module(*inputs), tolerance_for(FP16))
        assert any(folded(kernels_in(model))) == folds
