"""Graphs that hold PyTorch's quantized_decomposed operators."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from support import CPU, GPU, check, save

import pumice

ops = torch.ops.quantized_decomposed
INT8 = (-128, 127, torch.int8)
UINT8 = (0, 255, torch.uint8)
INT4 = (-8, 7, torch.int8)


def scales(*shape, dtype=torch.float32):
    return torch.rand(shape, dtype=dtype) / 20 + 0.01


def zero_points(*shape, dtype=torch.int64):
    return torch.randint(-5, 6, shape, dtype=dtype)


@pytest.mark.parametrize("limits", [INT8, UINT8, (-30000, 30000, torch.int16)])
def test_per_tensor(limits):
    def both_ways(x, scale, zero_point):
        ends = torch.tensor(limits[0]), torch.tensor(limits[1]), limits[2]
        fixed = ops.quantize_per_tensor(x, 0.013, 3, *limits)
        given = ops.quantize_per_tensor.tensor(x, scale, zero_point, *limits)
        return (
            fixed,
            given,
            ops.quantize_per_tensor(x.half(), 0.013, 3, *limits),
            ops.quantize_per_tensor.tensor2(x, scale, zero_point, *ends),
            ops.dequantize_per_tensor(fixed, 0.013, 3, *limits),
            ops.dequantize_per_tensor(fixed, 0.013, 3, *limits, out_dtype=torch.float16),
            ops.dequantize_per_tensor.tensor(given, scale, zero_point, *limits),
            ops.dequantize_per_tensor.tensor2(given, scale, zero_point, *ends),
        )

    check(both_ways, torch.randn(5, 37), scales(1), torch.tensor([4]))


def test_ties_round_to_even_before_or_after_the_shift_as_in_pytorch():
    def quantize(x, scale, zero_point):
        return (
            ops.quantize_per_tensor(x, 0.5, 1, *INT8),
            ops.quantize_per_channel(x, scale[0], zero_point[0], 0, *INT8),
            ops.quantize_per_token(x, scale, zero_point, *INT8),
            ops.quantize_per_channel_group(x, scale, zero_point, *INT8, 16),
        )

    ties = torch.arange(-8, 8)[None] / 2 + 0.25
    check(quantize, ties, torch.tensor([[0.5]]), torch.tensor([[1]]))


@pytest.mark.parametrize(("axis", "dtype"), [(0, torch.float32), (1, torch.float64)])
def test_per_channel(axis, dtype):
    x = torch.randn(3, 4, 5)
    scale, zero_point = scales(x.shape[axis], dtype=dtype), zero_points(x.shape[axis])

    def both_ways(x):
        levels = ops.quantize_per_channel(x, scale, zero_point, axis, *INT8)
        return (
            levels,
            ops.dequantize_per_channel(levels, scale, zero_point, axis, *INT8),
            ops.dequantize_per_channel(levels, scale, None, axis, *INT8, out_dtype=torch.float16),
            ops.fake_quant_per_channel(x, scale, zero_point, axis, -128, 127),
        )

    check(both_ways, x)


def test_weights_on_a_tie_are_quantized_in_the_precision_of_their_scales():
    weight = torch.randn(64, 8)
    scale, zero_point = weight.abs().amax(1).double() / 127.5, torch.zeros(64, dtype=torch.int64)
    check(
        lambda x: x + ops.quantize_per_channel(weight, scale, zero_point, 0, *INT8),
        torch.zeros(64, 8, dtype=torch.int8),
    )


@pytest.mark.parametrize(("size", "groups"), [(8, 3), (128, 1)])
def test_per_group(size, groups):
    def both_ways(x, scale, zero_point):
        levels = ops.quantize_per_channel_group(x, scale, zero_point, *INT4, size)
        return (
            levels,
            ops.dequantize_per_channel_group(levels, scale, zero_point, *INT4, size, torch.float32),
            ops.dequantize_per_channel_group(levels, scale, None, *INT4, size, torch.float16),
        )

    parameters = 10 * scales(5, groups), zero_points(5, groups, dtype=torch.int8)
    check(both_ways, torch.randn(5, 24), *parameters)


@pytest.mark.parametrize("limits", [INT8, UINT8])
@pytest.mark.parametrize("choose", [ops.choose_qparams, ops.choose_qparams_symmetric])
def test_parameters_chosen_for_a_tensor_keep_it_on_the_gpu(choose, limits):
    def both_ways(x):
        parameters = choose.tensor(x, *limits[:2], 1e-7, limits[2])
        levels = ops.quantize_per_tensor.tensor(x, *parameters, *limits)
        return ops.dequantize_per_tensor.tensor(levels, *parameters, *limits), parameters[1]

    # The largest is positive, so that the tie that a symmetric scale puts it on is clamped away.
    check(both_ways, torch.randn(6, 21) + 1)


def test_chosen_parameters_are_pytorchs():
    def choose(x):
        scale, zero_point = ops.choose_qparams_per_token(x, torch.int8)
        return (
            *ops.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8),
            *ops.choose_qparams.tensor(x * 0, -128, 127, 1e-3, torch.int8),
            *ops.choose_qparams_symmetric.tensor(x, 0, 255, 1e-7, torch.uint8),
            *ops.choose_qparams_per_token_asymmetric(x, torch.int8),
            *ops._choose_qparams_per_token_asymmetric_impl(x, torch.int8),
            # PyTorch traces these two with other dtypes than it computes them in.
            scale * torch.ones((), dtype=torch.float64).expand(1),
            zero_point + torch.zeros(1, dtype=torch.float64),
        )

    x = torch.randn(2, 4, 9)
    x[0, 0], x[0, 1], x[0, 2] = 0, x[0, 1].abs(), -x[0, 2].abs()
    check(choose, x, units=(CPU, {"device": GPU["device"]}))


@pytest.mark.parametrize(
    "choose", [ops.choose_qparams_per_token, ops.choose_qparams_per_token_asymmetric]
)
@pytest.mark.parametrize("decompose", [False, True])
def test_a_linear_layer_of_8_bit_tokens_and_4_bit_groups(choose, decompose):
    levels = torch.randint(-8, 8, (10, 32), dtype=torch.int8)
    weight = (levels, scales(10, 2), zero_points(10, 2, dtype=torch.int8), *INT4, 16, torch.float32)

    def linear(x):
        parameters = choose(x, torch.int8)
        x = ops.quantize_per_token(x, *parameters, *INT8)
        x = ops.dequantize_per_token(x, *parameters, *INT8, torch.float32)
        return x @ ops.dequantize_per_channel_group(*weight).T

    length = {1: torch.export.Dim("length", max=64)}
    check(linear, torch.randn(2, 5, 32), dynamic_shapes=(length,), decompose=decompose)


def test_an_8_bit_float_result_is_refused():
    path = save(
        lambda x: ops.quantize_per_tensor(x, 0.1, 0, -448, 448, torch.float8_e4m3fn).float(),
        (torch.randn(4),),
    )
    with pytest.raises(pumice.Error, match="quantize_per_tensor"):
        pumice.load(path, **CPU)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_a_product_of_bytes_is_exact(dtype):
    a = torch.randint(0, 256, (18, 1048)).to(dtype)
    b = torch.randint(-128, 128, (1048, 8), dtype=torch.int8)
    a[0], b[:, 0] = 127, 127  # Their sum is odd, and above what a float holds exactly.
    a[0, 0] = 126
    check(torch._int_mm, a, b)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_product_with_int8_weights(dtype):
    weight, scale = torch.randint(-128, 128, (8, 32), dtype=torch.int8), scales(8).to(dtype)
    check(lambda x: torch._weight_int8pack_mm(x, weight, scale), torch.randn(3, 32).to(dtype))


@pytest.mark.parametrize("decompose", [False, True])
def test_fake_quantization(decompose):
    aten = torch.ops.aten

    def fake(x, scale, zero_point):
        one, learnt = (scale[:1], zero_point[:1]), zero_point + 0.3
        with_switch = aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.02, 3, -64, 63),
            torch.fake_quantize_per_tensor_affine(x.half(), 0.02, 3, -64, 63),
            torch.fake_quantize_per_tensor_affine(x, *one, -64, 63),
            torch.fake_quantize_per_channel_affine(x, scale, zero_point, 1, -64, 63),
            torch.fake_quantize_per_channel_affine(x, scale, learnt, 1, -64, 63),
            *aten.fake_quantize_per_tensor_affine_cachemask(x, 0.02, 3, 0, 255),
            *aten.fake_quantize_per_channel_affine_cachemask(x, scale, zero_point, 1, -8, 7),
            *with_switch(x, *one, torch.tensor(1), -8, 7),
            *with_switch(x, *one, torch.tensor(0), -8, 7),
            torch._fake_quantize_learnable_per_tensor_affine(x, scale[:1], learnt[:1], -64, 63),
            torch._fake_quantize_learnable_per_channel_affine(x, scale, learnt, 1, -64, 63),
        )

    parameters = scales(4), zero_points(4, dtype=torch.int32)
    check(fake, torch.randn(3, 4, 5), *parameters, decompose=decompose)
