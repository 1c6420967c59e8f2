"""Models that torchao has quantised, and the operators that it leaves in their graphs."""

import copy

import pytest
import torch
from support import CPU, GPU, assert_matches, check, new_path, randomize
from torch import nn
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.quantization import (
    Float8WeightOnlyConfig,
    Int8DynamicActivationInt8WeightConfig,
    Int8DynamicActivationIntxWeightConfig,
    Int8WeightOnlyConfig,
    IntxWeightOnlyConfig,
    MappingType,
    PerAxis,
    PerGroup,
    PerTensor,
    pt2e,
    quantize_,
)
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, Quantizer
from torchao.quantization.qat import QATConfig

import pumice

aten, ao = torch.ops.aten, torch.ops.torchao
ASYMMETRIC = MappingType.ASYMMETRIC
UNITS = (GPU, CPU)

WEIGHT_ONLY = {
    "int8": Int8WeightOnlyConfig(),
    "int8 in groups": Int8WeightOnlyConfig(granularity=PerGroup(32)),
    **{
        f"int{bits} {name}": IntxWeightOnlyConfig(getattr(torch, f"int{bits}"), *how)
        for bits, name, how in [
            (2, "in groups", (PerGroup(16),)),
            (3, "asymmetric", (PerGroup(32), ASYMMETRIC)),
            (4, "in groups", (PerGroup(32),)),
            (4, "asymmetric rows", (PerAxis(0), ASYMMETRIC)),
            (5, "in rows", (PerAxis(0),)),
            (6, "asymmetric", (PerGroup(16), ASYMMETRIC)),
            (7, "in groups", (PerGroup(32),)),
            (8, "asymmetric", (PerGroup(32), ASYMMETRIC)),
        ]
    },
}
DYNAMIC = {
    "8da4w": Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)),
    "8da8w": Int8DynamicActivationIntxWeightConfig(torch.int8, PerAxis(0), ASYMMETRIC),
    "int8": Int8DynamicActivationInt8WeightConfig(),
    "int8 asymmetric": Int8DynamicActivationInt8WeightConfig(act_mapping_type=ASYMMETRIC),
    "int8 per tensor": Int8DynamicActivationInt8WeightConfig(granularity=PerTensor()),
}


def quantized(model, config):
    quantize_(model, config, lambda module, _: isinstance(module, nn.Linear | nn.Embedding))
    return model


def layer(config, dtype=torch.float32):
    return quantized(randomize(nn.Sequential(nn.Linear(64, 24))).to(dtype), config)


def tokens(*shape):
    """The largest is positive, so the tie that a symmetric scale puts it on is clamped away."""
    x = torch.randn(*shape, 64)
    x[..., 0] = 5 + torch.rand(shape)
    return x


@torch.no_grad()
def check_compiled(model, *calls, stored=None, **options):
    for units in UNITS:
        compiled = pumice.compile(model, calls[0], **options, **units)
        reference = copy.deepcopy(model)
        if stored:
            ops = compiled.plan().to_dict()["ops"]
            assert {op["weights"].split()[0] for op in ops if "weights" in op} == {stored}
        for x in calls:
            assert_matches(compiled(x), reference(x))


@pytest.mark.parametrize("name", WEIGHT_ONLY)
def test_weights_and_embeddings(name):
    model = randomize(nn.Sequential(nn.Embedding(20, 64), nn.Linear(64, 24)))
    stored = "int" + {"2": "4", "3": "4", "7": "8"}.get(name[3], name[3])
    check_compiled(quantized(model, WEIGHT_ONLY[name]), torch.randint(20, (2, 5)), stored=stored)


@pytest.mark.parametrize("name", DYNAMIC)
def test_activations_that_are_quantized_in_each_call(name):
    length = ({1: torch.export.Dim("length", min=2, max=32)},)
    check_compiled(
        layer(DYNAMIC[name]),
        tokens(2, 5),
        tokens(2, 19),
        stored="int4" if "4w" in name else "int8",
        dynamic_shapes=length,
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("config", [WEIGHT_ONLY["int3 asymmetric"], DYNAMIC["8da4w"]])
def test_half_precision_models(config, dtype):
    check_compiled(layer(config, dtype), tokens(3).to(dtype))


@pytest.mark.parametrize("config", [WEIGHT_ONLY["int4 in groups"], DYNAMIC["int8"]])
def test_a_saved_program_must_have_its_weights_split(config):
    model, x, path = layer(config), tokens(3), new_path()
    program = torch.export.export(model, (x,))
    torch.export.save(program, path)
    with pytest.raises(pumice.Error, match=r"tensor subclass.*run_decompositions"):
        pumice.load(path, **CPU)
    for table in ({}, None):
        torch.export.save(program.run_decompositions(table), path)
        assert_matches(pumice.load(path, **GPU)(x), model(x))


@pytest.mark.parametrize("config", [WEIGHT_ONLY["int4 in groups"], DYNAMIC["8da4w"]])
@torch.no_grad()
def test_accelerate(config):
    model, x = layer(config), tokens(3)
    expected = model(x)
    assert_matches(pumice.accelerate(model, **GPU)(x), expected)
    other = layer(config)
    model.load_state_dict(other.state_dict())
    assert_matches(model(x), other(x))


def test_weights_that_are_packed_for_one_processor_are_refused():
    model = nn.Sequential(nn.Linear(128, 32)).bfloat16()
    quantize_(model, PrototypeInt4WeightOnlyConfig(32))
    with pytest.raises(pumice.Error, match=r"_weight_int4pack_mm_for_cpu(.|\n)*IntxWeightOnly"):
        pumice.compile(model, torch.randn(2, 128).bfloat16(), **CPU)


def test_8_bit_floats_are_refused():
    with pytest.raises(pumice.Error, match="8-bit float"):
        pumice.compile(layer(Float8WeightOnlyConfig()), tokens(2), **CPU)


@pytest.mark.parametrize("converted", [False, True])
def test_quantization_aware_training(converted):
    model = layer(QATConfig(DYNAMIC["8da4w"], step="prepare"))
    if converted:
        quantize_(model, QATConfig(DYNAMIC["8da4w"], step="convert"))
    check_compiled(model, tokens(2, 5))


class Products(Quantizer):
    """Quantises the input and the weight of each linear layer and convolution."""

    def __init__(self, activations, weights):
        self.activations, self.weights = activations, weights

    def annotate(self, model):
        for node in model.graph.nodes:
            if node.target in (aten.linear.default, aten.conv2d.default):
                specs = {node.args[0]: self.activations, node.args[1]: self.weights}
                node.meta["quantization_annotation"] = QuantizationAnnotation(
                    specs, _annotated=True
                )
        return model

    def validate(self, model):
        """Any graph will do."""


def prepared(prepare, activations, weights, is_dynamic=False):
    per_channel = {"qscheme": torch.per_channel_symmetric, "ch_axis": 0}
    quantizer = Products(
        QuantizationSpec(
            torch.int8, activations, -128, 127, torch.per_tensor_affine, is_dynamic=is_dynamic
        ),
        QuantizationSpec(torch.int8, weights, -127, 127, **per_channel),
    )

    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.linear = nn.Conv2d(3, 4, 3), nn.Linear(8, 5)

        def forward(self, x):
            return self.convolution(x), self.linear(x)

    x = torch.randn(2, 3, 8, 8)
    model = prepare(torch.export.export(randomize(Both()), (x,)).module(), quantizer)
    model(x)
    return model, x


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_pt2e(is_dynamic):
    observer = pt2e.PlaceholderObserver if is_dynamic else pt2e.MinMaxObserver
    model, x = prepared(prepare_pt2e, observer, pt2e.PerChannelMinMaxObserver, is_dynamic)
    check_compiled(convert_pt2e(model), x, torch.randn_like(x))


def test_pt2e_observers_go_on_learning():
    fused = pt2e.FusedMovingAvgObsFakeQuantize
    weights = fused.with_args(observer=pt2e.MovingAveragePerChannelMinMaxObserver)
    model, x = prepared(prepare_qat_pt2e, fused, weights)
    check_compiled(model, x, x * 9, x + 1)
    path = new_path()
    torch.export.save(torch.export.export(model, (x,)), path)
    with pytest.raises(pumice.Error, match=r"fused_moving_avg_obs(.|\n)*run_decompositions"):
        pumice.load(path, **CPU)


@pytest.mark.parametrize("symmetric", [False, True])
def test_what_an_observer_chooses(symmetric):
    def observe(x, observes, quantizes, low, high):
        state = low, high, torch.ones(5), torch.zeros(5, dtype=torch.int32)
        return aten._fused_moving_avg_obs_fq_helper_functional(
            x, observes, quantizes, *state, 0.1, -128, 127, 0, True, symmetric
        )

    x = torch.randn(5, 9) * torch.tensor([1, 1, 1, 0, 1e-4])[:, None]
    x[1], x[2] = x[1].abs(), -x[2].abs()
    on, off, unseen = torch.tensor([1]), torch.tensor([0]), torch.full((5,), torch.inf)
    check(observe, x, on, on.clone(), unseen, -unseen, units=UNITS)
    check(observe, x, off, on, -torch.rand(5), torch.rand(5), units=UNITS)
    check(observe, x, on, off, -torch.rand(5), torch.rand(5), units=UNITS)


@pytest.mark.parametrize("mapping", [kind.name for kind in MappingType])
@pytest.mark.parametrize(
    ("block", "dtype", "limits", "keepdim"),
    [
        ([1, 1, 8], torch.int8, (-8, 7), False),
        ([2, 3, 4], torch.int8, (None, None), True),
        ([4, 6, 8], torch.uint8, (None, None), False),
        ([1, 6, 1], torch.int32, (-1000, 1000), True),
    ],
)
def test_blocks_of_any_shape(mapping, block, dtype, limits, keepdim):
    def both_ways(x, y):
        grid = ao.choose_qparams_affine(x, mapping, block, dtype, *limits, keepdim=keepdim)
        codes = ao.quantize_affine(y, block, *grid, dtype, *limits)
        return (
            *grid,
            codes,
            ao.dequantize_affine(codes, block, *grid, dtype, *limits),
            ao.dequantize_affine(codes, block, grid[0], None, dtype, *limits, torch.float16),
        )

    check(both_ways, torch.randn(4, 6, 8), torch.randn(4, 6, 8), units=UNITS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_codes_are_torchaos_even_for_a_token_of_zeros(dtype):
    def quantize(x):
        grid = ao.choose_qparams_affine(x, "ASYMMETRIC", [1, 64], torch.int8)
        return *grid, ao.quantize_affine(x, [1, 64], *grid, torch.int8)

    x = torch.randn(6, 64).to(dtype)
    x[0] = 0
    check(quantize, x, units=UNITS)
