"""Tells whether a second call of a module computes what the first did.

Both are traced into one graph, each with inputs of its own, and are compared as expressions. If the
second gives the same function of its inputs and leaves the same state, so does every later call.
No example values are involved, so a coincidence cannot hide a difference.
"""

import contextlib
import hashlib
import io
import itertools
from collections.abc import Callable, Container, Hashable
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree

from pumice._places import PLAIN, Encoded
from pumice._python_state import TracedCall
from pumice._storages import model_of, storage_of, symbolic_sizes_of, written_by
from pumice._unchanged import Snapshot

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_VALUES = (
    *PLAIN,
    Encoded,
    np.generic,
    range,
    torch.device,
    torch.dtype,
    torch.layout,
    torch.memory_format,
)


class _Call(NamedTuple):
    """Tensors are given as their nodes."""

    end: int  # how many nodes the graph had afterwards
    inputs: list[Any]
    weights: list[Any]  # as they were afterwards
    results: dict[str, Any]
    state: dict[str, Any]
    outside: list[str]  # the names in `state` that are in no module
    changes: list[str]


class Comparison(NamedTuple):
    is_same: bool
    names: list[str]
    """The state that is to blame."""


class _Traced(Exception):
    """Stops the export, since the graph is all that is needed."""


class _TwoCalls(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, module: Any, arrangements: list[Callable[[Any], Arguments]]) -> None:
        super().__init__()
        self.module = module
        self._arrangements = arrangements

    def forward(self, first: list[Any], second: list[Any]) -> None:
        tracer = get_proxy_mode().tracer
        module = self._modules["module"]

        def node_of(value: Any) -> Any:
            slot = isinstance(value, torch.Tensor) and get_proxy_slot(value, tracer, None)
            return slot.proxy.node if slot else value

        def weights() -> list[Any]:
            return [node_of(x) for x in itertools.chain(module.parameters(), module.buffers())]

        placeholders, calls = weights(), []
        for leaves, arrange in zip((first, second), self._arrangements, strict=True):
            inputs, (args, kwargs) = [*map(node_of, leaves)], arrange(leaves)
            call = TracedCall(module, {})
            result = call.finish(module(*args, **kwargs))
            paths = _pytree.tree_leaves_with_path(result)
            results = {_pytree.keystr(path): node_of(leaf) for path, leaf in paths}
            state, outside = _state_of(module, node_of)
            end = len(tracer.graph.nodes)
            calls.append(_Call(end, inputs, weights(), results, state, outside, call.changes))
        raise _Traced(tracer.root, list(tracer.graph.nodes), placeholders, *calls)


def _state_of(module: Any, node_of: Callable[[Any], Any]) -> tuple[dict[str, Any], list[str]]:
    snapshot = Snapshot({"self": module})

    def described(item: Any) -> Any:
        if isinstance(item, (*_VALUES, *_SYMBOLIC, torch.Tensor)):
            return node_of(item)
        # What it holds has entries of its own, under its name.
        is_opened = id(item) in snapshot.opened
        return f"{type(item)} {snapshot.objects[id(item)][0]}" if is_opened else item

    state: dict[str, Any] = {}
    for place, contents in snapshot.places:
        for key, item in contents.items():
            state.setdefault(place.name_of(key), []).append(described(item))
    modules = tuple(f"{n}." for n, v in snapshot.objects.values() if isinstance(v, torch.nn.Module))
    return state, [name for name in state if not name.startswith(modules) or "_hooks[" in name]


def _gives_its_operand(node: Any, written: Container[Hashable]) -> bool:
    """As `weight.float()` may. The trace then knows that very tensor by the new node."""
    if not node.args or not isinstance(node.args[0], torch.fx.Node) or written_by(node):
        return False
    # The tracer makes a copy for `to` with a device, which has the values of what was not written.
    is_moved = node.target is torch.ops.aten.to.device and storage_of(node.args[0]) not in written
    if storage_of(node) != storage_of(node.args[0]) and not is_moved:
        return False
    tensors = node.meta["val"], node.args[0].meta["val"]
    return len({str((x.dtype, x.shape, x.stride(), x.storage_offset())) for x in tensors}) == 1


class _Expressions:
    """Numbers the values of a graph, so that equal expressions have equal numbers."""

    def __init__(self, root: Any, numbers: dict[Hashable, int], sizes: dict[Any, Any]) -> None:
        self._root, self._numbers, self._sizes = root, numbers, sizes
        self._values: dict[Any, int] = {}
        self.last_writes: dict[Hashable, int] = {}  # by storage, so that views see them

    def name(self, node: Any, name: Hashable) -> None:
        """Makes it a fresh unknown."""
        self._values[node] = self._numbers.setdefault(name, len(self._numbers))
        self.last_writes.pop(storage_of(node), None)

    def add(self, nodes: list[Any]) -> None:
        for node in nodes:
            if node in self._values:
                continue
            value = node.meta.get("val")
            if _gives_its_operand(node, self.last_writes):
                self._values[node] = self._values[node.args[0]]
                continue
            if isinstance(value, _SYMBOLIC) and not free_unbacked_symbols(value):
                form = self.of(value)
            elif node.op == "get_attr":
                form = self._constant(torch.fx.graph_module._get_attr(self._root, node.target))
            elif node.op == "placeholder":
                form = node.name
            elif (model := model_of(node)) and not free_unbacked_symbols(value):
                operands = list(node.args)
                operands[operands.index(model)] = value.dtype, value.shape
                form = (node.target, self.of(operands), self.of(node.kwargs))
            else:
                form = (node.target, self.of(node.args), self.of(node.kwargs))
            number = self._values[node] = self._numbers.setdefault(form, len(self._numbers))
            self.last_writes |= dict.fromkeys(map(storage_of, written_by(node)), number)

    def of(self, value: Any) -> Hashable:
        if isinstance(value, torch.fx.Node):
            return self._values[value], self.last_writes.get(storage_of(value))
        if isinstance(value, _SYMBOLIC):
            return str(value.node.expr.xreplace(self._sizes))
        if isinstance(value, _VALUES):
            return repr(value)
        if isinstance(value, dict):
            return tuple((key, self.of(item)) for key, item in value.items())
        if isinstance(value, list | tuple):
            return tuple(map(self.of, value))
        if isinstance(value, slice):
            return self.of((value.start, value.stop, value.step))
        return "object", id(value)

    def _constant(self, value: Any) -> Hashable:
        if isinstance(value, torch.fx.GraphModule):  # a branch or a loop's body
            inner = _Expressions(value, self._numbers, self._sizes)
            *nodes, output = value.graph.nodes
            for position, node in enumerate(value.graph.find_nodes(op="placeholder")):
                inner.name(node, ("operand", position))
            inner.add(nodes)
            return inner.of(output.args)
        if type(value) is not torch.Tensor or value.layout != torch.strided:
            return "object", id(value)
        elements = value.detach().cpu().clone(memory_format=torch.contiguous_format).view(-1)
        digest = hashlib.sha256(elements.view(torch.uint8).numpy()).digest()
        return value.dtype, tuple(value.shape), digest


def _sizes_of(inputs: list[Any]) -> list[Any]:
    shapes = (x.meta["val"].shape if isinstance(x, torch.fx.Node) else [x] for x in inputs)
    return [
        size.node.expr if isinstance(size, torch.SymInt) else None for s in shapes for size in s
    ]


def _sizes_found_equal(first: _Call, pairs: list[tuple[Any, Any]]) -> set[Any]:
    """Those of the first call that the second compared with its own, as a cache does its key."""
    values = (x.meta["val"] if isinstance(x, torch.fx.Node) else x for x in first.inputs)
    guards: Any = next((n.node.shape_env.guards for x in values for n in symbolic_sizes_of(x)), [])
    firsts = {new: old for old, new in pairs if isinstance(new, sympy.Symbol) and old is not None}
    equations = (guard.expr for guard in guards if isinstance(guard.expr, sympy.Eq))
    return {
        firsts[new]
        for equation in equations
        if equation.lhs.xreplace(firsts) == equation.rhs.xreplace(firsts)
        for new in equation.free_symbols & firsts.keys()
    }


def _compare(
    root: Any, nodes: list[Any], weights: list[Any], first: _Call, second: _Call
) -> Comparison:
    numbers: dict[Hashable, int] = {}
    constants = [node for node in nodes if node.op == "get_attr"]

    def name_inputs(expressions: _Expressions, call: _Call, kind: str) -> None:
        for position, node in enumerate(call.inputs):
            if isinstance(node, torch.fx.Node):
                expressions.name(node, (kind, position))

    def effects(expressions: _Expressions, call: _Call) -> Any:
        tensors = [node for node in call.inputs + weights if isinstance(node, torch.fx.Node)]
        writes = [expressions.last_writes.get(storage_of(node)) for node in tensors]
        others = {expressions.last_writes.get(storage_of(node)) for node in constants}
        return {path: expressions.of(x) for path, x in call.results.items()}, writes, others

    once = _Expressions(root, numbers, {})
    name_inputs(once, first, "input")
    once.add(nodes[: first.end])

    # To the second call, the first one's inputs, sizes and buffers are values of the past.
    pairs = list(zip(_sizes_of(first.inputs), _sizes_of(second.inputs), strict=True))
    sizes = {old: sympy.Symbol(f"past_{old}") for old, _ in pairs if isinstance(old, sympy.Symbol)}
    sizes |= {new: old for old, new in pairs if isinstance(new, sympy.Symbol) and old is not None}
    sizes |= {old: old for old in _sizes_found_equal(first, pairs)}
    twice = _Expressions(root, numbers, sizes)
    name_inputs(twice, first, "past input")
    name_inputs(twice, second, "input")
    written = [
        (before, after)
        for before, after in zip(weights, first.weights, strict=False)
        if isinstance(before, torch.fx.Node) and storage_of(before) in once.last_writes
    ]
    for before, _ in written:
        twice.name(before, ("past", before.name))
    twice.add(nodes[: first.end])
    past = {name: twice.of(first.state[name]) for name in first.outside}
    for before, after in written:
        twice.name(after, before.name)
    twice.add(nodes[first.end :])

    unsettled = [
        name
        for name in first.state | second.state
        if once.of(first.state.get(name)) != twice.of(second.state.get(name))
    ]
    # What a hook or the like hands out of the module is a result that nobody would get.
    handed_out = [
        name
        for name in first.outside
        if past[name] != once.of(first.state[name])
        and any(
            isinstance(item, torch.fx.Node) and not any(item is x for x in first.results.values())
            for item in first.state[name]
        )
    ]
    is_same = effects(once, first) == effects(twice, second) and not unsettled + handed_out
    return Comparison(is_same, unsettled + handed_out or first.changes)


def compare_calls(
    module: Any, program: Any, rearrange: Callable[[Arguments], Arguments] = lambda same: same
) -> Comparison:
    """Calls `module` as `program` was traced, then with other inputs that are rearranged.

    For use within `unchanged`.
    """
    leaves, spec = _pytree.tree_flatten(program.example_inputs)
    traced = program.graph.find_nodes(op="placeholder")[-len(leaves) :] if leaves else []

    def dynamic_sizes(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return [dynamic_sizes(size) or torch.export.Dim.STATIC for size in value.shape]
        return torch.export.Dim.AUTO if isinstance(value, torch.SymInt) else None

    shapes = [dynamic_sizes(node.meta.get("val")) for node in traced]
    inputs = _pytree.tree_map_only(torch.Tensor, torch.clone, (leaves, leaves))
    probe = _TwoCalls(module, [spec.unflatten, lambda flat: rearrange(spec.unflatten(flat))])
    try:
        # PyTorch prints the whole graph when it meets some errors.
        with contextlib.redirect_stderr(io.StringIO()):
            torch.export.export(probe, inputs, dynamic_shapes=(shapes, shapes))
    except _Traced as traces:
        return _compare(*traces.args)
    except Exception:  # It may come from the user's code, so it may be of any kind.
        pass
    return Comparison(False, [])
