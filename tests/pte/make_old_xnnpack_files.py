"""Writes the files of xnnpack/ that need ExecuTorch 0.5, with the results of its runtime.

That release keeps weights in the payload and scales in the graph, and has a node for attention.
"""

from pathlib import Path

import numpy as np
import torch
import torch.ao.quantization.fx._decomposed
from executorch.backends.xnnpack.partition.config.generic_node_configs import SDPAConfig
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.extension.pybindings.portable_lib import _load_for_executorch
from torch import nn, randn
from torch.ao.quantization.quantize_pt2e import convert_pt2e, prepare_pt2e
from torch.ao.quantization.quantizer import xnnpack_quantizer
from xnnpack_modules import Attention, Linears

HERE = Path(__file__).parent / "xnnpack"


class Groups(nn.Module):
    """8-bit tokens and 4-bit groups, as that release's LLM export writes them."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randint(-8, 8, (6, 64), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(6, 2) / 20 + 0.01)
        self.register_buffer("zeros", torch.zeros(6, 2))

    def forward(self, x):
        ops, int8 = torch.ops.quantized_decomposed, (-128, 127, torch.int8)
        grid = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
        x = ops.dequantize_per_token(ops.quantize_per_token(x, *grid, *int8), *grid, *int8, x.dtype)
        weight = ops.dequantize_per_channel_group(
            self.codes, self.scales, self.zeros, -8, 7, torch.int8, 32, x.dtype
        )
        return nn.functional.linear(x, weight)


def calibrated(module, args, **options):
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True, **options)
    quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
    prepared = prepare_pt2e(torch.export.export_for_training(module, args).module(), quantizer)
    prepared(*args)
    return convert_pt2e(prepared)


def case(name, module, *args, **options):
    program = torch.export.export(module, args)
    results = [*program.graph.nodes][-1].args[0]
    dequantize = torch.ops.quantized_decomposed.dequantize_per_tensor.default
    arrays = {"steps": [node.args[1] if node.target is dequantize else 0.0 for node in results]}
    lowered = to_edge_transform_and_lower(
        program,
        partitioner=[XnnpackPartitioner(**options)],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    path = HERE / f"{name}.pte"
    path.write_bytes(lowered.to_executorch().buffer)
    for kind, values in (
        ("input", args),
        ("output", _load_for_executorch(str(path)).forward(args)),
    ):
        arrays |= {f"0 {kind} {position}": x.numpy() for position, x in enumerate(values)}
    np.savez_compressed(path.with_suffix(".npz"), **arrays)


if __name__ == "__main__":
    torch.manual_seed(0)
    picture, rows = randn(1, 4, 5, 3), randn(3, 64)
    layers = nn.Sequential(nn.Conv2d(4, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    case("convolution-old", calibrated(layers, (picture,)), picture)
    case("linears-old_8da8w", calibrated(Linears(64), (rows,), is_dynamic=True), rows)
    case("linears-old_8da4w", Groups(), rows[:1])  # That runtime gets further rows wrong.
    heads = (randn(1, 2, length, 8) for length in (3, 5, 5))
    case("attention-old", Attention(), *heads, randn(3, 5), configs=[SDPAConfig])
