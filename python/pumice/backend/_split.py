"""Replaces each run of ops that Pumice can run by one call."""

import itertools
import operator
from types import CodeType
from typing import Any

import torch

from pumice import _core
from pumice._core import Error
from pumice._model import Option
from pumice.backend._description import depends_on_data, obstacle_in, target_of
from pumice.backend._modules import PartByModule, names_modules
from pumice.backend._part import Part, is_work, unsupported_ops
from pumice.backend._report import GraphReport
from pumice.backend._sizes import (
    evaluate,
    hoist_doubles,
    is_fraction,
    lift_rounded_sizes,
    repeat_fractions,
)
from pumice.backend._views import is_view, postpone, views_that_must_alias

# For each node that stays in PyTorch, the reason; empty where nothing is lost by that.
Reasons = dict[Any, str]


def split(
    module: Any, weights: set[int], options: dict[str, Option], report: GraphReport, code: CodeType
) -> None:
    """`weights` are the positions of the inputs that rarely change. `code` is what was traced."""
    graph = module.graph
    placeholders = graph.find_nodes(op="placeholder")
    constants = {*(placeholders[i] for i in weights), *graph.find_nodes(op="get_attr")}
    symbols = {
        node.meta["val"].node.expr: node
        for node in placeholders
        if isinstance(node.meta.get("val"), torch.SymInt) and node.meta["val"].node.expr.is_Symbol
    }
    # PyTorch adds these after decomposing, where it turns a Python float into a tensor.
    for node in _calls(graph):
        if target_of(node) == "prims.convert_element_type.default":
            node.target, node.kwargs = torch.ops.aten._to_copy.default, {"dtype": node.args[1]}
            node.args = node.args[:1]
    _unwrap_effects(graph)
    _lift_sizes(graph, symbols)
    repeat_fractions(graph)
    doubles = hoist_doubles(graph)
    views = views_that_must_alias(graph)
    postpone(graph, views)
    reasons = dict.fromkeys([*views, *doubles, *symbols.values()], "")
    for node in _calls(graph):
        if node not in reasons and (reason := _obstacle(node)):
            reasons[node] = reason
    for node in reversed(_calls(graph)):
        if is_fraction(node) and any(user in reasons or user.op == "output" for user in node.users):
            reasons[node] = ""
    pending, runs = _runs(_calls(graph), reasons), []
    while pending:
        run = pending.pop()
        if refused := _refusals(run, symbols):
            reasons |= refused
            pending += _runs(run, reasons)
        else:
            runs.append(run)

    for node in _calls(graph):
        if reasons.get(node) and is_work(node):
            report.leave(node, reasons[node])
    for run in runs:
        inputs, outputs, extracted = _extract(run, symbols)
        fixed = [i for i, node in enumerate(inputs) if node in constants and _is_static(node)]
        name = f"pumice_{report.parts}"
        plain = Part(extracted, fixed, options, report)
        is_named = names_modules(options)
        setattr(
            module, name, PartByModule(plain, extracted.graph.nodes, code) if is_named else plain
        )
        # Constants may be fetched in the middle of the run.
        with graph.inserting_before(run[-1].next):
            part = graph.create_node("get_attr", name)
            call = graph.call_method("run", (part, *inputs))
            for i, output in enumerate(outputs):
                result = graph.call_function(operator.getitem, (call, i))
                result.meta = output.meta
                output.replace_all_uses_with(result)
        for node in reversed(run):
            graph.erase_node(node)
    module.recompile()


def _calls(graph: Any) -> list[Any]:
    return [node for node in graph.nodes if node.op == "call_function"]


def _unwrap_effects(graph: Any) -> None:
    """A check that has no result goes with a token, to keep it in order. Ours stay in order."""
    for node in _calls(graph):
        if target_of(node) != "torch.ops.higher_order.with_effects":
            continue
        token, op, *arguments = node.args
        if _core.has_operator(str(op)) and not op._schema.returns:
            for user in [*node.users]:
                user.replace_all_uses_with(token)
                graph.erase_node(user)
            node.target, node.args, node.meta["val"] = op, tuple(arguments), None


def _lift_sizes(graph: Any, symbols: dict[Any, Any]) -> None:
    """Adds those that are rounded from floats to `symbols`."""
    given = dict(symbols)
    names = {symbol: f"s{i}" for i, symbol in enumerate(given)}
    first = next(node for node in graph.nodes if node.op != "placeholder")

    def provide(source: str, size: Any) -> Any:
        with graph.inserting_before(first):
            function = f"lambda {', '.join(names.values())}: {source}"
            node = graph.call_function(evaluate, (function, *given.values()))
        symbols[size.node.expr] = node
        node.meta["val"] = size
        return node

    lift_rounded_sizes(graph, names, provide)


def _is_static(node: Any) -> bool:
    value = node.meta["val"]
    return isinstance(value, torch.Tensor) and all(isinstance(size, int) for size in value.shape)


def _obstacle(node: Any) -> str | None:
    if node.target is operator.getitem:
        return None  # It goes where its tuple does.
    if not _core.has_operator(target_of(node)):
        return "Pumice does not have this operator"
    if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
        return "it writes in place"
    if node.target is torch.ops.aten._local_scalar_dense.default:
        return "it gives Python a number that depends on data"
    return obstacle_in([other.meta.get("val") for other in (node, *node.all_input_nodes)])


def _runs(nodes: list[Any], reasons: Reasons) -> list[list[Any]]:
    def is_ours(node: Any) -> bool:
        return is_ours(node.args[0]) if node.target is operator.getitem else node not in reasons

    runs = [list(run) for ours, run in itertools.groupby(nodes, is_ours) if ours]
    return [run for run in runs if any(is_work(node) and not is_view(node) for node in run)]


def _refusals(run: list[Any], symbols: dict[Any, Any]) -> Reasons:
    inputs, _, extracted = _extract(run, symbols)
    if unknown := {node for node in inputs if depends_on_data(node.meta["val"])}:
        readers = (node for node in run if not unknown.isdisjoint(node.all_input_nodes))
        return dict.fromkeys(readers, "it has a size that depends on data, from outside its part")
    try:
        refused = unsupported_ops(extracted)
    except Error as error:
        return dict.fromkeys(run, str(error))
    # Ops after the first may fail only because it has.
    reasons = {name: reason for name, target, reason in refused if target == refused[0][1]}
    return {node: reasons[node.name] for node in run if node.name in reasons}


def _extract(run: list[Any], symbols: dict[Any, Any]) -> tuple[list[Any], list[Any], Any]:
    """The inputs and outputs of `run`, and a module that computes the one from the other."""
    members = set(run)
    outputs = [node for node in run if not members.issuperset(node.users)]
    read = [given for node in run for given in node.all_input_nodes if given not in members]
    # The symbols come first, so that every other size is known as an expression of them.
    inputs = list(dict.fromkeys([*symbols.values(), *read]))
    graph = torch.fx.Graph()
    copies: dict[Any, Any] = {}
    for node in inputs:
        copies[node] = graph.placeholder(f"input_{len(copies)}")
        copies[node].meta["val"] = node.meta["val"]
    for node in run:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return inputs, outputs, torch.fx.GraphModule({}, graph)
