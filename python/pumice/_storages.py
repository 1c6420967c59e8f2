"""Which tensors of a traced graph share memory, and which are written to."""

import collections
from collections.abc import Hashable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from pumice._core import Error


def storage_of(value: Any) -> Hashable:
    """Equal for tensors, or nodes, that share memory."""
    tensor = value.meta.get("val") if isinstance(value, torch.fx.Node) else value
    is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    return int(tensor.untyped_storage()._cdata) if is_dense else ("apart", id(value))


def bytes_of(storage: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def nodes_of(module: Any) -> list[Any]:
    """Of its graph, and of the branches and bodies within it."""
    modules = (each for each in module.modules() if isinstance(each, torch.fx.GraphModule))
    return [node for each in modules for node in each.graph.nodes]


def symbolic_sizes_of(value: Any) -> list[Any]:
    """Of a traced tensor. An integer stands for itself."""
    return [size for size in getattr(value, "shape", [value]) if isinstance(size, torch.SymInt)]


def written_by(node: Any) -> list[Any]:
    if not isinstance(node.target, torch._ops.OpOverload):
        return []
    parameters = node.target._schema.arguments
    given = dict(zip((p.name for p in parameters), node.args, strict=False)) | node.kwargs
    written = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    return [item for item in tree_leaves(written) if isinstance(item, torch.fx.Node)]


def storages_written_in(module: Any) -> set[Hashable]:
    return {storage_of(target) for node in nodes_of(module) for target in written_by(node)}


def model_of(node: Any) -> Any:
    """The operand of which it takes only the dtype or the shape, as `x.new_zeros(3)` does."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return None
    name = node.target._opname
    if name == "type_as":
        return node.args[1]
    return node.args[0] if name.startswith("new_") or name.endswith("_like") else None


def refuse_sharing_that_a_file_loses(program: Any) -> None:
    """A file keeps weights and constants apart, and has one dtype for each block of memory."""
    signature = program.graph_signature
    written = storages_written_in(program.graph_module)
    tensors = program.constants | program.state_dict
    sharing: dict[Hashable, dict[Any, str]] = collections.defaultdict(dict)
    states = set()
    nodes = program.graph.find_nodes(op="placeholder")
    for spec, node in zip(signature.input_specs, nodes, strict=True):
        tensor = tensors.get(spec.target)
        is_replaced = spec.target in signature.buffers_to_mutate.values()
        if isinstance(tensor, torch.Tensor) and (node.users or is_replaced):
            kind = spec.target in program.state_dict, tensor.dtype
            sharing[storage_of(tensor)].setdefault(kind, spec.target)
            if is_replaced or storage_of(node) in written:
                states.add(storage_of(tensor))
    for storage, names in sharing.items():
        if storage in states and len(names) > 1:
            raise Error(
                f"forward writes to memory that {' and '.join(names.values())} share, which a "
                "saved program would keep apart. Take the view inside forward, or make both "
                "persistent buffers of one dtype"
            )
