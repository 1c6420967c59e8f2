"""Quantises a module, and saves its file with what ExecuTorch's own runtime gives for that."""

import copy
import importlib

import numpy as np
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from executorch.extension.pybindings.portable_lib import _load_for_executorch
from torch.utils._pytree import tree_leaves
from torchao.quantization import quantize_
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from writing import HERE, export, save

importlib.import_module("executorch.kernels.quantized")  # It registers them.


def xnnpack(**options):
    return [XnnpackPartitioner(**options)]


def calibrated(module, calls, dynamic=None, quantizer=None, **config):
    """PT2E's flow. `config` is for XNNPACK's quantiser."""
    quantizer = quantizer or XNNPACKQuantizer().set_global(
        get_symmetric_quantization_config(**config)
    )
    prepared = prepare_pt2e(export(module, calls[0], dynamic=dynamic).module(), quantizer)
    for args in calls:
        prepared(*args)
    converted = convert_pt2e(prepared)
    converted.eval = lambda: converted  # An exported module refuses it.
    return converted


def with_weights(module, linear=None, embedding=None):
    """torchao's flow, with a config for each kind of layer."""
    module = copy.deepcopy(module)
    for kind, config in ((torch.nn.Linear, linear), (torch.nn.Embedding, embedding)):
        if config:
            quantize_(module, config, lambda layer, _, kind=kind: isinstance(layer, kind))
    return module


def steps_of(program):
    """For each output, the scale of the fixed grid that it lies on, or else 0."""

    def step(node):
        if node.target is torch.ops.quantized_decomposed.dequantize_per_tensor.default:
            return node.args[1]
        return 0.0

    names = program.graph_signature.user_outputs
    return [step(node) for node in program.graph.output_node().args[0] if node.name in names]


def in_executorch(path):
    weights = path.with_suffix(".ptd")
    return _load_for_executorch(str(path), str(weights) if weights.exists() else None).forward


@torch.no_grad()
def runtime_case(name, module, calls, partitioners=(), dynamic=None, eager=False, **config):
    """NAME.pte and NAME.npz. With `eager`, the results are PyTorch's for the quantised module."""
    program = export(module, calls[0], dynamic=dynamic)
    arrays = {"steps": np.array(steps_of(program))}
    save(name, program, partitioners, **config)
    run = (lambda args: module(*args)) if eager else in_executorch(HERE / f"{name}.pte")
    for number, args in enumerate(calls):
        for kind, values in (("input", args), ("output", run(args))):
            for position, tensor in enumerate(tree_leaves(values)):
                # NumPy has no bfloat16.
                plain = tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor
                arrays[f"{number} {kind} {position}"] = plain.numpy().copy()
    np.savez_compressed(HERE / f"{name}.npz", **arrays)
