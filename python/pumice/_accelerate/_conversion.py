"""Turns an exported program into a Trace."""

from typing import Any

import sympy
import torch
from torch.export.graph_signature import InputKind, OutputKind

from pumice import _core
from pumice._accelerate._inputs import Inputs
from pumice._accelerate._outcome import Outcome
from pumice._accelerate._trace import Modules, Trace
from pumice._accelerate._trees import Untraceable
from pumice._code import digest_of
from pumice._storages import nodes_of, storage_of, storages_written_in, symbolic_sizes_of
from pumice.backend._description import TRUE_MODULES, describe, hint_of, target_of
from pumice.backend._part import is_work
from pumice.backend._pool import lend
from pumice.backend._sizes import lift_rounded_sizes, source_of

PREFIX = "module"
"""The name of the user's module within the one that is exported."""


def _unsqueezed_sizes(module: Any) -> list[Any]:
    """Conditions. A trace takes a squeezed size not to be 1, and leaves no guard of that."""
    conditions = []
    for node in nodes_of(module):
        if target_of(node).startswith(("aten.squeeze.", "aten.squeeze_.", "aten.squeeze_copy.")):
            shape = node.args[0].meta["val"].shape
            axes = torch.utils._pytree.tree_leaves(node.args[1:] or [*range(len(shape))])
            sizes = [shape[axis] for axis in axes if shape]
            free = [n.node.expr for n in sizes if isinstance(n, torch.SymInt)]
            conditions += [sympy.Ne(size, 1) for size in free if not size.is_number]
    return conditions


class Converter:
    def __init__(self, inputs: Inputs, outcome: Outcome, around: Modules, modes: list[str]) -> None:
        self._inputs, self._outcome, self._around, self._modes = inputs, outcome, around, modes
        self.trace: Trace
        self.lacking: list[tuple[str, str, str]] = []

    def __call__(self, program: Any) -> set[str]:
        """Gives the operators that cannot run."""
        graph = torch.fx.Graph()
        copies: dict[Any, Any] = {}
        results = graph.graph_copy(program.graph, copies)
        specs = zip(
            program.graph_signature.input_specs, graph.find_nodes(op="placeholder"), strict=True
        )
        sources = {node: spec for spec, node in specs}
        graph.output(self._written_back(graph, program, results, sources))
        module = torch.fx.GraphModule(program.graph_module, graph)
        squeezes = _unsqueezed_sizes(module)
        _drop_needless(graph)
        self._name_modules(module)
        roles = self._roles_of(program, module, sources)

        names = self._inputs.names()
        sizes = [source_of(sympy.sympify(size), names) for size in self._outcome.sizes]
        first = next(node for node in graph.nodes if node.op != "placeholder")

        def provide(source: str, size: Any) -> Any:
            with graph.inserting_before(first):
                node = graph.placeholder("rounded")
            node.meta["val"], roles[node] = size, ("size", len(sizes))
            sizes.append(source)
            return node

        lift_rounded_sizes(graph, names, provide)
        self._drop_unused(graph, roles)
        ordered = [roles[node] for node in graph.find_nodes(op="placeholder")]
        weights = {i: name for i, (role, name) in enumerate(ordered) if role == "weight"}
        constants = {i: value for i, (role, value) in enumerate(ordered) if role == "constant"}
        description = describe(module, {*weights, *constants}, self._inputs.has_picture)
        tensors = program.constants | program.state_dict
        given = {i: tensors[f"{PREFIX}.{name}"] for i, name in weights.items()} | constants
        self.lacking = _core.unsupported_ops(
            description, {str(i): lend(x) for i, x in given.items()}
        )
        fits = " and ".join(f"({each})" for each in self._conditions(program, squeezes)) or "True"
        outcome = self._outcome
        self.trace = Trace(
            description,
            digest_of(_identity_of(module, ordered, outcome), sizes),
            sum(map(is_work, nodes_of(module))),
            f"lambda sizes: [{', '.join(sizes)}] if {fits} else None",
            [role for role in ordered if role[0] not in ("weight", "constant")],
            weights,
            {position: tensor.detach().clone() for position, tensor in constants.items()},
            outcome.growths,
            outcome.leaves,
            outcome.result,
            outcome.changes,
        )
        return {target for _, target, _ in self.lacking}

    @staticmethod
    def _written_back(graph: Any, program: Any, results: Any, sources: dict[Any, Any]) -> list[Any]:
        """The user's results. Those that decomposing made of writes become writes again."""
        targets = {spec.target or spec.arg.name: node for node, spec in sources.items()}
        own = []
        for spec, result in zip(program.graph_signature.output_specs, results, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                own.append(result)
            elif spec.target in targets:
                write = graph.call_function(
                    torch.ops.aten.copy_.default, (targets[spec.target], result)
                )
                write.meta["val"] = targets[spec.target].meta["val"]
            else:
                raise Untraceable("it has a side effect")
        return own

    def _name_modules(self, module: Any) -> None:
        own_path = self._around[-1][0]
        for node in nodes_of(module):
            stack = node.meta.get("nn_module_stack", {}).values()
            inner = [(path.partition(".")[2], kind) for path, kind in stack if "." in path]
            paths = [(f"{own_path}.{path}".removeprefix("."), kind) for path, kind in inner]
            node.meta[TRUE_MODULES] = self._around + paths

    def _roles_of(self, program: Any, module: Any, sources: dict[Any, Any]) -> dict[Any, Any]:
        written = storages_written_in(module)
        leaves = iter(self._inputs.all)
        roles: dict[Any, Any] = {}
        for node, spec in sources.items():
            is_written = storage_of(node) in written
            if spec.kind == InputKind.USER_INPUT:
                roles[node] = "leaf", next(leaves)[:2]
            elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
                roles[node] = "buffer" if is_written else "weight", spec.target.partition(".")[2]
            elif spec.kind == InputKind.CONSTANT_TENSOR and not is_written:
                roles[node] = "constant", program.constants[spec.target]
            else:
                raise Untraceable(f"it changes or calls {spec.target}, which is no buffer")
        return roles

    @staticmethod
    def _drop_unused(graph: Any, roles: dict[Any, Any]) -> None:
        """But for inputs that tell the engine a symbol, from which a used one is made."""

        def sizes_of(node: Any) -> list[Any]:
            return [size.node.expr for size in symbolic_sizes_of(node.meta["val"])]

        used = {size for node in roles if node.users for size in sizes_of(node)}
        untold = {symbol for size in used for symbol in size.free_symbols} - used
        for node in roles:
            if not node.users and untold.isdisjoint(sizes_of(node)):
                graph.erase_node(node)
            untold -= set(sizes_of(node))

    def _conditions(self, program: Any, more: list[Any]) -> list[str]:
        values = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
        shapes = next(
            (n.node.shape_env for value in values for n in symbolic_sizes_of(value)), None
        )
        return self._modes + self._inputs.conditions(shapes, more)


def _drop_needless(graph: Any) -> None:
    """What nothing uses, and the checks of sizes, which a trace's conditions make."""
    for node in reversed(graph.nodes):
        checked = node.args[0] if target_of(node) == "aten._assert_scalar.default" else None
        is_check = isinstance(checked, torch.fx.Node) and hint_of(checked.meta["val"]) is not None
        is_plain = not isinstance(node.target, torch._ops.HigherOrderOperator)
        is_dead = node.op == "call_function" and is_plain and not (node.users or node.is_impure())
        if is_check or is_dead or target_of(node) == "aten._assert_tensor_metadata.default":
            graph.erase_node(node)


def _identity_of(module: Any, roles: list[tuple[str, Any]], outcome: Outcome) -> str:
    numbers: dict[Any, Any] = {}
    nodes = nodes_of(module)
    # The storage of which it matters whether a tensor is it or a copy.
    telling = storages_written_in(module)
    telling |= {storage_of(node.args[0]) for node in nodes if "as_strided" in target_of(node)}

    def size_of(size: Any) -> Any:
        if not isinstance(size, torch.SymInt):
            return size
        known = size.node.shape_env.bound_sympy(size.node.expr)
        return str(size), str(max(known.lower, 1)), str(known.upper)

    def facts_of(node: Any) -> Any:
        value = node.meta.get("val")
        if node.op == "call_function" and isinstance(value, torch.SymInt) and value.node.has_hint():
            numbers[node] = str(value)
            return None
        # PyTorch leaves it out where a size of 1 makes it needless.
        is_copy = target_of(node) == "aten.contiguous.default"
        if is_copy and telling.isdisjoint(map(storage_of, (node, node.args[0]))):
            numbers[node] = numbers[node.args[0]]
            return None
        numbers[node] = f"node {len(facts)}"
        if node.op == "placeholder":
            if isinstance(value, torch.SymInt):  # Unlike a size, it may be 0.
                return str(value), str(value.node.shape_env.bound_sympy(value.node.expr))
            return [*map(size_of, getattr(value, "shape", [value]))], getattr(value, "dtype", None)
        operands = torch.fx.map_arg((node.args, node.kwargs), numbers.get)
        return (
            target_of(node),
            operands,
            str(getattr(value, "shape", None)),
            node.meta[TRUE_MODULES],
        )

    def role_of(role: str, what: Any) -> Any:
        if role != "constant":
            return role, what
        return _core.checksum(what.detach().contiguous().reshape(-1).clone().view(torch.uint8))

    facts: list[Any] = []
    for node in nodes:
        facts += filter(None, [facts_of(node)])
    results = outcome.growths, outcome.leaves, outcome.result, outcome.changes
    return digest_of(facts, [role_of(*role) for role in roles], results)
