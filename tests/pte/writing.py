"""Exports a module with the installed ExecuTorch, and records what eager PyTorch gives."""

import copy
from pathlib import Path

import numpy as np
import torch
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from torch.utils._pytree import tree_leaves

HERE = Path(__file__).parent


def vulkan(blocked=(), **options):
    return [VulkanPartitioner(options, operator_blocklist=list(blocked))]


def export(module, args, kwargs=None, dynamic=None):
    args, kwargs = copy.deepcopy((args, kwargs))
    module = copy.deepcopy(module).eval().requires_grad_(False)
    return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic)


def save(name, programs, partitioners=(), constant_methods=None, **config):
    program = to_edge_transform_and_lower(
        programs,
        partitioner=list(partitioners),
        constant_methods=constant_methods,
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    ).to_executorch(ExecutorchBackendConfig(**config))
    path = HERE / f"{name}.pte"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(program.buffer)
    program.write_tensor_data_to_file(path.parent)


@torch.no_grad()
def record(name, module, calls):
    """Saves "CALL input N" and "CALL output N" for calls that follow one another."""
    module, arrays = copy.deepcopy(module).eval(), {}
    for number, args in enumerate(calls):
        for kind, values in (("input", args), ("output", module(*copy.deepcopy(args)))):
            for position, tensor in enumerate(tree_leaves(values)):
                arrays[f"{number} {kind} {position}"] = tensor.numpy().copy()
    np.savez_compressed(HERE / f"{name}.npz", **arrays)


def case(name, module, calls, variants, dynamic=None, reference=None):
    """One file for each of `variants`, which are options of `save` by the file's suffix."""
    record(name, reference or module, calls)
    for suffix, options in variants.items():
        save(f"{name}-{suffix}", export(module, calls[0], dynamic=dynamic), **options)
