"""Writes the files of xnnpack/, each with the results of ExecuTorch's runtime in a .npz.

It needs `pip install executorch`; the tests that read the files do not. Names choose some files.
"""

import logging
import sys

import torch
from executorch.backends.vulkan.patterns.rope import RotaryEmbeddingPattern
from executorch.exir.dialects._ops import ops as edge_ops
from executorch.exir.passes.external_constants_pass import (
    delegate_external_constants_pass_unlifted,
)
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401 (defines the llama ops)
from modules import Accumulator, Assorted, Branches, Cache, ConvNet, Decoder, Encoder
from recording import calibrated, runtime_case, with_weights, xnnpack
from torch import nn, randn
from torch.export import Dim
from torchao.quantization import (
    Int8DynamicActivationIntxWeightConfig,
    IntxWeightOnlyConfig,
    PerAxis,
    PerGroup,
)
from writing import export, vulkan
from xnnpack_modules import Arithmetic, FloatPictures, Linears, Moves, Pictures, Roundings

GROUPS_OF_4_BITS = Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32))


def case(name, module, calls, dynamic=None, partitioners=None, **config):
    runtime_case(f"xnnpack/{name}", module, calls, partitioners or xnnpack(), dynamic, **config)


def floats():
    for suffix, dtype in (("fp32", torch.float32), ("fp16", torch.float16)):
        x, y = randn(2, 2, 3, 4).to(dtype)
        case(f"arithmetic-{suffix}", Arithmetic().to(dtype), [(x, y, randn(()).to(dtype))])
        case(f"pictures-{suffix}", Pictures().to(dtype), [(randn(1, 4, 7, 6).to(dtype),)])
    bfloat16 = [(randn(3, 16).bfloat16(),)]
    case("linears-bf16", Linears(16).bfloat16(), bfloat16, partitioners=xnnpack(enable_bf16=True))
    case("moves-fp32", Moves(), [(randn(2, 3, 4), randn(2, 3, 4))])
    case("float_pictures-fp32", FloatPictures(), [(randn(1, 4, 7, 6),)])
    x = randn(2, 4, 5, 3).contiguous(memory_format=torch.channels_last)
    case("channels_last-fp32", nn.Sequential(nn.Conv2d(4, 3, 2), nn.ReLU()), [(x,)])


def static():
    calls = [(randn(1, 4, 7, 6),)]
    for suffix, per_channel in (("per_tensor", False), ("per_channel", True)):
        module = calibrated(Pictures(), calls, is_per_channel=per_channel)
        case(f"pictures-{suffix}", module, calls)
    # Each op is a partition of its own, and codes pass between them.
    case("pictures-apart", module, calls, partitioners=xnnpack(per_op_mode=True))
    calls = [(randn(2, 3, 4), randn(2, 3, 4))]
    case("moves-per_tensor", calibrated(Moves(), calls), calls)
    four_bits = {"is_per_channel": True, "weight_qmin": -8, "weight_qmax": 7}
    # The runtime misreads the 4-bit rows of an odd length that the exporter writes.
    for suffix, width in (("int4", 10), ("int4_odd", 9)):
        calls = [(randn(3, width),)]
        module = calibrated(Linears(width), calls, **four_bits)
        case(f"linears-{suffix}", module, calls, eager=width % 2 == 1)


def roundings():
    case("roundings-int8", Roundings(), [(randn(128, 4), randn(128, 4))])


def dynamic_activations():
    length = ({1: Dim("length", max=8)},)
    calls = [(randn(2, size, 64),) for size in (3, 1, 8)]
    calls[2][0][0, 0] = 0
    calls[2][0][0, 1] *= 1e-7
    options = {"is_per_channel": True, "is_dynamic": True}
    case("linears-8da8w", calibrated(Linears(64), calls, length, **options), calls, length)
    four_bits = options | {"weight_qmin": -8, "weight_qmax": 7}
    case("linears-8da4w_rows", calibrated(Linears(64), calls[:1], **four_bits), calls[:1])
    case("linears-8da4w", with_weights(Linears(64), GROUPS_OF_4_BITS), calls, length)
    rows = Int8DynamicActivationIntxWeightConfig(torch.int8, PerAxis(0))
    case("linears-8da8w_torchao", with_weights(Linears(64), rows), calls[:1])
    half = [(randn(3, 64).half(),)]
    case("linears-8da4w_fp16", with_weights(Linears(64).half(), GROUPS_OF_4_BITS), half)
    pictures = [(randn(2, 4, 5, 3) * torch.tensor([1, 9]).view(2, 1, 1, 1),)]
    convolution = nn.Sequential(nn.Conv2d(4, 3, 3, padding=1))
    case("convolution-8da8w", calibrated(convolution, pictures, **options), pictures)


def dynamic_shapes():
    batch, length = Dim("batch", max=4), Dim("length", max=12)
    calls = [
        (torch.randint(20, shape), (torch.arange(shape[1]) != 2).long().repeat(shape[0], 1))
        for shape in [(2, 5), (4, 12), (1, 1), (3, 7)]
    ]
    case("encoder-fp32", Encoder(), calls, ({0: batch, 1: length},) * 2)
    sizes = ({0: batch, 2: 2 * Dim("height", min=2, max=6), 3: 2 * Dim("width", min=2, max=6)},)
    calls = [(randn(*shape),) for shape in [(2, 3, 8, 6), (4, 3, 12, 12), (1, 3, 4, 10)]]
    case("convnet-fp32", ConvNet(), calls, sizes)
    case(
        "convnet-per_channel",
        calibrated(ConvNet(), calls, sizes, is_per_channel=True),
        calls,
        sizes,
    )


def decoder():
    calls = [
        (torch.randint(20, (1, length)), torch.tensor([start]))
        for start, length in [(0, 5), (5, 1), (6, 3), (9, 7)]
    ]
    embedding = IntxWeightOnlyConfig(torch.int4, PerGroup(32))
    module = with_weights(Decoder(RotaryEmbeddingPattern(), 4, 64), GROUPS_OF_4_BITS, embedding)
    sizes = ({1: Dim("length", max=8)}, None)
    case("llama-8da4w", module, calls, sizes, do_quant_fusion_and_const_prop=True)


def mixed():
    case("assorted-fp32", Assorted(), [(randn(4, 6), torch.tensor([5, 0, 3]))])
    calls = [(randn(2, 4) + shift,) for shift in (3, -3)] + [(torch.full((2, 4), 0.5),)]
    # The exporter cannot delegate a linear layer inside a branch.
    branches = Branches()
    branches.linear = nn.Sigmoid()
    case("branches-fp32", branches, calls)
    # The runtime leaves a buffer's first value undefined, and cannot run Vulkan's partitions.
    case("accumulator-fp32", Accumulator(), [(randn(2, 4),) for _ in range(3)], eager=True)
    calls = [(randn(2, 4), torch.tensor([start])) for start in (0, 4, 1)]
    case("cache-fp32", Cache(), calls, eager=True)
    both = vulkan([edge_ops.edge.aten.convolution.default]) + xnnpack()
    case("convnet-with_vulkan", ConvNet().eval(), [(randn(1, 3, 8, 8),)], None, both, eager=True)


def external():
    calls = [(randn(3, 64),)]
    program = export(with_weights(Linears(64), GROUPS_OF_4_BITS), calls[0])
    module = program.run_decompositions({}).module()
    delegate_external_constants_pass_unlifted(module, lambda _: "external-8da4w")
    module.eval = lambda: module
    case("external-8da4w", module, calls)


GROUPS = [floats, static, roundings, dynamic_activations, dynamic_shapes, decoder, mixed, external]

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for group in GROUPS:
        if group.__name__ in sys.argv[1:] or not sys.argv[1:]:
            torch.manual_seed(0)
            group()
