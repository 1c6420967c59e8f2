"""Writes a traced graph as a .pt2 file.

`torch.export` would trace it again, and could assume more of its sizes than Dynamo has guarded.
"""

import json
import math
import operator
import re
import struct
import zipfile
from typing import IO, Any

import numpy as np
import sympy
import torch

_DTYPES = {
    torch.uint8: 1, torch.int8: 2, torch.int16: 3, torch.int32: 4, torch.int64: 5,
    torch.float16: 6, torch.float32: 7, torch.float64: 8, torch.bool: 12, torch.bfloat16: 13,
}  # fmt: skip
_MEMORY_FORMATS = {
    torch.contiguous_format: 1, torch.channels_last: 2, torch.channels_last_3d: 3,
    torch.preserve_format: 4,
}  # fmt: skip
_POSITIONAL, _KEYWORD = 1, 2
TRUE_MODULES = (
    "pumice_modules"  # in a node's metadata, where they are known better than Dynamo does
)


def target_of(node: Any) -> str:
    """The operator's name, as in a plan."""
    if isinstance(node.target, str | torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(node.target)
    return f"{getattr(node.target, '__module__', '')}.{getattr(node.target, '__name__', '')}"


def class_name_of(kind: Any) -> str:
    return kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"


def words_of(source: str) -> list[str]:
    """Dynamo writes "L['self']._modules['layers']._modules['0']" for "layers.0"."""
    words = re.findall(r"'([^'.]*)'|([^\[\]'.(), ]+)", source.partition("]")[2])
    return [quoted or bare for quoted, bare in words if bare != "_modules"]


def modules_of(node: Any) -> list[tuple[str, str]]:
    """The path and class of each module around `node`, outermost first."""
    stack = node.meta.get("nn_module_stack", {}).values()
    traced = [(".".join(words_of(source)), class_name_of(kind)) for source, kind in stack]
    return node.meta.get(TRUE_MODULES) or traced


def hint_of(size: Any) -> Any:
    """A size's value in the example, or None if it depends on data. This adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def obstacle_in(value: Any) -> str | None:
    """Why a traced value cannot be written, if it cannot."""
    if isinstance(value, list | tuple):
        return next(filter(None, map(obstacle_in, value)), None)
    if isinstance(value, torch.Tensor):
        if value.device.type != "cpu":
            return f"it has a tensor on {value.device}"
        if value.dtype not in _DTYPES or value.layout != torch.strided:
            return f"it has a tensor of {value.dtype} and {value.layout}"
        return obstacle_in([*value.shape, *value.stride()])
    if isinstance(value, torch.SymInt | int | None):
        return "it has a size that depends on data" if hint_of(value) is None is not value else None
    return f"it has a {type(value).__name__}"


def bytes_of(tensor: Any) -> Any:
    # Unlike `numpy()`, this leaves no lasting mark on the tensor's storage.
    flat = tensor.detach().resolve_neg().contiguous().reshape(-1)
    return np.from_dlpack(flat.as_strided(flat.shape, (1,)).view(torch.uint8))


class _Program:
    def __init__(self) -> None:
        self.tensors: dict[str, Any] = {}
        self.integers: dict[str, Any] = {}
        self.ranges: dict[str, Any] = {}

    def size(self, size: Any) -> dict[str, Any]:
        if isinstance(size, int) or size.node.expr.is_number:
            return {"as_int": int(hint_of(size))}
        for symbol in size.node.expr.free_symbols:
            known = size.node.shape_env.var_to_range[symbol]
            bounds = {"min_val": known.lower, "max_val": known.upper}
            self.ranges[str(symbol)] = {
                key: int(bound) for key, bound in bounds.items() if isinstance(bound, sympy.Integer)
            }
        hint = {"as_int": hint_of(size)}
        return {"as_expr": {"expr_str": sympy.srepr(size.node.expr), "hint": hint}}

    def metadata(self, tensor: Any) -> dict[str, Any]:
        return {
            "dtype": _DTYPES[tensor.dtype],
            "sizes": [self.size(size) for size in tensor.shape],
            "strides": [{"as_int": hint_of(stride)} for stride in tensor.stride()],
            "storage_offset": {"as_int": 0},
        }

    def value(self, name: str, value: Any) -> dict[str, Any]:
        if isinstance(value, list | tuple):
            items = [self.value(f"{name}.{i}", item) for i, item in enumerate(value)]
            return {"as_optional_tensors": items}
        if value is None:
            return {"as_none": True}
        if isinstance(value, torch.Tensor):
            self.tensors[name] = self.metadata(value)
            return {"as_tensor": {"name": name}}
        self.integers[name] = self.size(value)
        return {"as_sym_int": {"as_name": name}}

    def argument(self, given: Any) -> dict[str, Any]:
        match given:
            case torch.fx.Node(target=operator.getitem):
                return self.value(f"{given.args[0].name}.{given.args[1]}", given.meta["val"])
            case torch.fx.Node():
                return self.value(given.name, given.meta.get("val"))
            case list() | tuple():  # The items of this kind of list say what they are.
                return {"as_optional_tensors": [self.argument(item) for item in given]}
            case None:
                return {"as_none": True}
            case bool():
                return {"as_bool": given}
            case int():
                return {"as_int": given}
            case float():
                return {"as_float": given if math.isfinite(given) else json.dumps(given)}
            case str():
                return {"as_string": given}
            case torch.dtype():
                return {"as_scalar_type": _DTYPES.get(given, 0)}
            case torch.memory_format():
                return {"as_memory_format": _MEMORY_FORMATS[given]}
            case torch.layout():
                return {"as_layout": 7}
        return {f"as_{type(given).__name__}": str(given)}

    def node(self, node: Any) -> dict[str, Any]:
        inputs = [(str(i), given, _POSITIONAL) for i, given in enumerate(node.args)]
        inputs += [(name, given, _KEYWORD) for name, given in node.kwargs.items()]
        stack = ";".join(f"{path},{path},{kind}" for path, kind in modules_of(node))
        return {
            "name": node.name,
            "target": target_of(node),
            "inputs": [{"name": n, "arg": self.argument(a), "kind": kind} for n, a, kind in inputs],
            "outputs": [] if node.meta.get("val") is None else [self.argument(node)],
            "metadata": {"nn_module_stack": stack, "stack_trace": node.stack_trace or ""},
        }


def _tuple_of(children: list[Any], kind: str = "builtins.tuple") -> dict[str, Any]:
    return {"type": kind, "context": "[]" if not children else "null", "children_spec": children}


def _describe(graph: Any, weights: dict[int, Any]) -> dict[str, Any]:
    program = _Program()
    *nodes, output = graph.nodes
    placeholders = [node for node in nodes if node.op == "placeholder"]
    inputs = [program.argument(node) for node in placeholders]
    outputs = [program.argument(node) for node in output.args[0]]
    calls = [n for n in nodes[len(inputs) :] if n.target is not operator.getitem]
    input_specs = [
        {"parameter": {"arg": given["as_tensor"], "parameter_name": str(position)}}
        if position in weights
        else {"user_input": {"arg": given}}
        for position, given in enumerate(inputs)
    ]
    leaf = {"type": None}
    arguments = [_tuple_of([leaf] * (len(inputs) - len(weights))), _tuple_of([], "builtins.dict")]
    trees = {"in_spec": _tuple_of(arguments), "out_spec": _tuple_of([leaf] * len(outputs))}
    module = {
        "graph": {
            "inputs": inputs,
            "nodes": [program.node(node) for node in calls],
            "outputs": outputs,
            "tensor_values": program.tensors,
            "sym_int_values": program.integers,
        },
        "signature": {
            "input_specs": input_specs,
            "output_specs": [{"user_output": {"arg": given}} for given in outputs],
        },
        "module_call_graph": [{"signature": {k: json.dumps([1, t]) for k, t in trees.items()}}],
    }
    return {
        "schema_version": {"major": 8},
        "graph_module": module,
        "range_constraints": program.ranges,
    }


def write(file: IO[bytes], graph: Any, weights: dict[int, Any]) -> None:
    """`weights` are the inputs, by position, that become constants of the file."""
    config = {
        str(position): {
            "path_name": str(position),
            "use_pickle": False,
            "tensor_meta": _Program().metadata(torch.empty(w.shape, dtype=w.dtype, device="meta")),
        }
        for position, w in weights.items()
    }
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive_format", "pt2")
        archive.writestr("byteorder", "little")
        archive.writestr("models/model.json", json.dumps(_describe(graph, weights)))
        archive.writestr("data/weights/model_weights_config.json", json.dumps({"config": config}))
        archive.writestr("data/constants/model_constants_config.json", '{"config": {}}')
        for position, weight in weights.items():
            # Padding in the header aligns the data, which can then be read where it lies.
            entry = zipfile.ZipInfo(f"data/weights/{position}")
            entry.CRC = 0
            padding = -(file.tell() + len(entry.FileHeader(zip64=True)) + 4) % 64
            entry.extra = struct.pack(f"<2sH{padding}x", b"FB", padding)
            with archive.open(entry, "w", force_zip64=True) as data:
                data.write(bytes_of(weight))
