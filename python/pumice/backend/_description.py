"""Describes a traced graph as the JSON of a .pt2 file. Its weights stay where they are.

`torch.export.save` would copy them. For Dynamo's graphs it would also need a second trace, which
could assume more of the sizes than Dynamo has guarded.
"""

import json
import math
import operator
import re
from collections.abc import Collection
from typing import Any

import sympy
import torch
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.functions import CeilToInt, FloorToInt, RoundToInt, TruncToInt

from pumice._core import Error

_DTYPES = {
    torch.uint8: 1, torch.int8: 2, torch.int16: 3, torch.int32: 4, torch.int64: 5,
    torch.float16: 6, torch.float32: 7, torch.float64: 8, torch.bool: 12, torch.bfloat16: 13,
    torch.complex64: 10, torch.complex128: 11,
}  # fmt: skip
_MEMORY_FORMATS = {
    torch.contiguous_format: 1, torch.channels_last: 2, torch.channels_last_3d: 3,
    torch.preserve_format: 4,
}  # fmt: skip
_ROUNDINGS = (CeilToInt, FloorToInt, RoundToInt, TruncToInt)
_POSITIONAL, _KEYWORD = 1, 2
# In a node's metadata, where they are known better than the tracer does.
TRUE_MODULES = "pumice_modules"
NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)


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
    known: list[tuple[str, str]] | None = node.meta.get(TRUE_MODULES)
    return known or [(".".join(words_of(source)), class_name_of(kind)) for source, kind in stack]


def hint_of(size: Any) -> Any:
    """A size's value in the example, or None if it depends on data. This adds no guard."""
    return size.node.hint if isinstance(size, NUMBERS) else size


def obstacle_in(value: Any) -> str | None:
    """Why a traced value cannot be written, if it cannot."""
    if isinstance(value, list | tuple):
        return next(filter(None, map(obstacle_in, value)), None)
    if isinstance(value, torch.Tensor):
        if value.device.type != "cpu":
            return f"it has a tensor on {value.device}"
        if value.dtype not in _DTYPES or value.layout != torch.strided:
            return f"it has a tensor of {value.dtype} and {value.layout}"
    is_plain = isinstance(value, (torch.Tensor, *NUMBERS, int, float, type(None)))
    return None if is_plain else f"it has a {type(value).__name__}"


def depends_on_data(value: Any) -> bool:
    """Whether a traced number does, or a tensor's layout."""
    numbers = [*value.shape, *value.stride()] if isinstance(value, torch.Tensor) else [value]
    return any(isinstance(number, NUMBERS) and hint_of(number) is None for number in numbers)


def _example(size: Any) -> dict[str, Any]:
    hint = hint_of(size)
    return {"as_expr": {"hint": None}} if hint is None else {"as_int": int(hint)}


def _symbolic(size: Any) -> dict[str, Any]:
    if not isinstance(size, torch.SymInt):
        return _example(size)
    hint = None if hint_of(size) is None else _example(size)
    return {"as_expr": {"expr_str": sympy.srepr(size.node.expr), "hint": hint}}


def _real(number: float) -> float | str:
    return number if math.isfinite(number) else json.dumps(number)


class _Graph:
    def __init__(self, module: Any) -> None:
        self._module = module
        self.tensors: dict[str, Any] = {}

    def value(self, name: str, value: Any) -> dict[str, Any]:
        if isinstance(value, list | tuple):
            items = [self.value(f"{name}.{i}", item) for i, item in enumerate(value)]
            return {"as_optional_tensors": items}
        if value is None:
            return {"as_none": True}
        if not isinstance(value, torch.Tensor):
            return {"as_sym_int": {"as_name": name}}  # The reader takes any number for one.
        if name not in self.tensors:
            strides = value.stride() if value.layout == torch.strided else ()
            written = (
                _symbolic if value.layout == torch.strided and depends_on_data(value) else _example
            )
            self.tensors[name] = {
                "dtype": _DTYPES.get(value.dtype, 0),
                "sizes": [written(size) for size in value.shape],
                "strides": [written(stride) for stride in strides],
            }
        return {"as_tensor": {"name": name}}

    def argument(self, given: Any) -> dict[str, Any]:
        match given:
            case torch.fx.Node(target=operator.getitem):
                return self.value(f"{given.args[0].name}.{given.args[1]}", given.meta["val"])
            case torch.fx.Node(op="get_attr"):
                body = self._module.get_submodule(given.target)
                return {"as_graph": {"graph": _Graph(body).whole()}}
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
                return {"as_float": _real(given)}
            case complex():
                return {"as_complex": {"real": _real(given.real), "imag": _real(given.imag)}}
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

    def whole(self) -> dict[str, Any]:
        graph = self._module.graph
        calls = (node for node in graph.nodes if node.op.startswith("call"))
        return {
            "inputs": [self.argument(node) for node in graph.find_nodes(op="placeholder")],
            "nodes": [self.node(node) for node in calls if node.target is not operator.getitem],
            "outputs": [self.argument(node) for node in tree_leaves(graph.output_node().args[0])],
            "tensor_values": self.tensors,
        }


class _Sizes:
    """Those of the inputs. An integer input that is no symbol becomes one."""

    def __init__(self, inputs: list[Any]) -> None:
        self.ranges: dict[str, dict[str, int]] = {}
        self._lifted: dict[Any, Any] = {}
        for size in inputs:
            if isinstance(size, torch.SymInt) and size.node.expr.atoms(*_ROUNDINGS):
                name = f"rounded{len(self.ranges)}"
                self._lifted[size.node.expr] = sympy.Symbol(name, integer=True)
                self.ranges[name] = {"min_val": 2} if hint_of(size) > 0 else {}  # 2 allows 1

    def of(self, size: Any) -> dict[str, Any]:
        if isinstance(size, int) or size.node.expr.is_number:
            return _example(size)
        expression = size.node.expr.xreplace(self._lifted)
        for symbol in expression.free_symbols - {*self._lifted.values()}:
            known = size.node.shape_env.var_to_range[symbol]
            bounds = {"min_val": known.lower, "max_val": known.upper}
            self.ranges[str(symbol)] = {
                key: int(bound) for key, bound in bounds.items() if isinstance(bound, sympy.Integer)
            }
        return {"as_expr": {"expr_str": sympy.srepr(expression), "hint": _example(size)}}


def _tuple_of(children: list[Any], kind: str = "builtins.tuple") -> dict[str, Any]:
    return {"type": kind, "context": "[]" if not children else "null", "children_spec": children}


def describe(module: Any, weights: Collection[int] = (), favours_example: bool = False) -> str:
    """`weights` are the positions of the inputs that are constants, and are named by those."""
    graph: dict[str, Any] = _Graph(module).whole() | {"sym_int_values": {}}
    placeholders = module.graph.find_nodes(op="placeholder")
    sizes = _Sizes([node.meta["val"] for node in placeholders])
    input_specs: list[Any] = []
    for position, node in enumerate(placeholders):
        given, value = graph["inputs"][position], node.meta["val"]
        if position in weights:
            spec = {"arg": given["as_tensor"], "parameter_name": str(position)}
            input_specs.append({"parameter": spec})
            continue
        input_specs.append({"user_input": {"arg": given}})
        if isinstance(value, torch.Tensor):
            graph["tensor_values"][node.name]["sizes"] = [sizes.of(n) for n in value.shape]
        elif isinstance(value, torch.SymInt | int):
            graph["sym_int_values"][node.name] = sizes.of(value)
        else:
            raise Error(f"it takes a {type(value).__name__}")
    leaf = {"type": None}
    count = len(input_specs) - len(weights)
    trees = {
        "in_spec": _tuple_of([_tuple_of([leaf] * count), _tuple_of([], "builtins.dict")]),
        "out_spec": _tuple_of([leaf] * len(graph["outputs"])),
    }
    whole = {
        "graph": graph,
        "signature": {
            "input_specs": input_specs,
            "output_specs": [{"user_output": {"arg": given}} for given in graph["outputs"]],
        },
        "module_call_graph": [{"signature": {k: json.dumps([1, t]) for k, t in trees.items()}}],
    }
    return json.dumps(
        {
            "schema_version": {"major": 8},
            "graph_module": whole,
            "range_constraints": sizes.ranges,
            "favours_example": favours_example,
        }
    )
