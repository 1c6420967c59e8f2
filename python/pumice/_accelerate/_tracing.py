"""Exports one call of a module, and makes of it all that is needed to repeat such calls."""

import contextlib
import io
import logging
import operator
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from pumice import _core
from pumice._accelerate import _key_values
from pumice._accelerate._inputs import Call, Freedom, Inputs
from pumice._accelerate._key_values import LayerSpec, Traced
from pumice._accelerate._symbolic import Observations, Shadows, with_open_sizes
from pumice._accelerate._trees import Builder, Flattener, Opaque, Spec, Untraceable, contents_of
from pumice._code import Run, Scope, current_scope, digest_of
from pumice._compile import decompose_what_is_lacking
from pumice._core import Error
from pumice._export import trace as export
from pumice._second_call import Arguments
from pumice._storages import storage_of, written_by
from pumice.backend._description import NUMBERS, TRUE_MODULES, describe, hint_of, target_of
from pumice.backend._part import is_work
from pumice.backend._pool import lend
from pumice.backend._sizes import function_of, lift_rounded_sizes, source_of

Modules = list[tuple[str, str]]
_PREFIX = "module"


class Growth(NamedTuple):
    """What a call appends to a layer of a cache."""

    layer: int | None
    """Its number among the call's objects, or None if the call makes it."""
    spec: LayerSpec


class Trace(NamedTuple):
    """Plain data, with none of the module's weights."""

    description: str
    identity: str
    """Equal for traces that compute the same, whatever sizes they were traced at."""
    ops: int
    sizes: str
    """A lambda of a call's sizes. It gives None unless they fit, and else the sizes that follow."""
    inputs: list[tuple[str, Any]]
    """Each is a "leaf" with its number and part, a "size" or a "buffer" with its name."""
    weights: dict[int, str]
    constants: dict[int, Any]
    """Both by their positions among all the inputs of the description."""
    growths: list[Growth]
    """Each has two results at the end, and three sizes at the start: count, batch and total."""
    leaves: list[tuple[str, Any]]
    """Of the results: a "tensor", "number" or "growth" with its position, or a "constant"."""
    result: Spec
    changes: list[tuple[int, Spec]]
    """The contents of those of the call's objects that it changes."""
    runs: tuple[Run, ...] = ()
    state: str = ""
    """The functions that ran, and the digest of the module's state as far as they name it."""


class Misfit(Untraceable):
    """The same call may be traced with fewer of its sizes free."""


class _Undecided(Misfit):
    """It may be only that PyTorch would not decide a question of sizes that are allowed to be 1."""


class _Recorder:
    """Makes the call within a trace. Its results are flat, and it keeps how they were nested."""

    def __init__(
        self, forward: Callable[..., Any], spec: Spec, inputs: Inputs, observations: Observations
    ) -> None:
        self.observations = observations
        self._forward, self._spec, self._inputs = forward, spec, inputs
        self.first: _Outcome | None = None
        self.scope = Scope()

    def __call__(self, traced: list[Any]) -> list[Any]:
        builder = Builder(iter(self._inputs.enter(traced)), [])
        args, kwargs = builder.build(self._spec)
        holders = {
            number: contents_of(value)
            for number, value in enumerate(builder.objects)
            if type(value) is not Opaque and not isinstance(value, torch.Tensor | Traced)
        }
        shadows = Shadows()
        try:
            with self.observations.being_made():
                result = self.scope.record(lambda: self._forward(*args, **kwargs), shadows.add)
        finally:
            shadows.remove()
        outcome = _Outcome(result, builder.objects, holders)
        if self.observations.errors:
            raise Untraceable(
                f"it catches an error of tracing: {_first_line(self.observations.errors[0])}"
            )
        if builder.uses_of_opaque:
            raise Untraceable(builder.uses_of_opaque[0])
        self.first = self.first or outcome
        return outcome.outputs


class _Outcome:
    def __init__(self, result: Any, objects: list[Any], holders: dict[int, Any]) -> None:
        flat = Flattener(objects)
        self.result = flat.spec_of(result)
        self.changes = []
        for number, (keys, names, values) in holders.items():
            now = contents_of(objects[number])
            if now[:2] != (keys, names) or any(map(operator.is_not, now[2], values)):
                self.changes.append((number, flat.contents_spec_of(objects[number])))
        self.outputs: list[Any] = []
        self.growths: list[Growth] = []
        self.sizes: list[Any] = []
        self._rows: list[Any] = []
        self.leaves = [*map(self._add_leaf, flat.leaves)]
        for number, layer in enumerate(objects):
            if issubclass(type(layer), Traced):
                if not layer.is_untouched():
                    raise Untraceable("it rewrites its cache of keys and values")
                if layer.appended:
                    parts = zip(*layer.appended, strict=True)
                    self._grow(number, layer, layer.spec, [torch.cat(each, 2) for each in parts])
        self.outputs += self._rows

    def _add_leaf(self, leaf: Any) -> tuple[str, Any]:
        if isinstance(leaf, (torch.Tensor, *NUMBERS)):
            self.outputs.append(leaf)
            return "tensor" if isinstance(leaf, torch.Tensor) else "number", len(self.outputs) - 1
        if not (spec := _key_values.spec_of(leaf)):
            return "constant", leaf
        if not spec.row:
            return "layer", spec
        self._grow(None, leaf, spec, [leaf.keys, leaf.values])
        return "growth", len(self.growths) - 1

    def _grow(self, number: int | None, layer: Any, spec: LayerSpec, new: list[Any]) -> None:
        row = _key_values.row_of(*new)
        if row != (spec.row or row):
            raise Untraceable("it changes the type of its cache of keys and values")
        self.growths.append(Growth(number, spec._replace(row=row)))
        self.sizes += new[0].shape[2], new[0].shape[0], layer.get_seq_length()
        self._rows += (x.permute(2, 0, 1, 3) for x in new)


class _Flat(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, module: Any, recorder: _Recorder) -> None:
        super().__init__()
        self.add_module(_PREFIX, module)
        self._recorder = recorder
        own = {name: vars(weight).copy() for name, weight in self._weights() if vars(weight)}
        self._attributes = own.get  # as a function, which export does not look into

    def _weights(self) -> list[tuple[str, Any]]:
        return [*self.named_parameters(), *self.named_buffers()]

    def forward(self, inputs: list[Any]) -> list[Any]:
        for name, traced in self._weights():  # Export leaves out what was put on a weight.
            for key, value in (self._attributes(name) or {}).items():
                vars(traced).setdefault(key, value)
        return self._recorder(inputs)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch prints the whole graph, and a traceback, for an attempt that fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _graphs_in(module: Any) -> list[Any]:
    return [each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule)]


def _unsqueezed_sizes(module: Any) -> list[Any]:
    """Conditions. A trace takes a squeezed size not to be 1, and leaves no guard of that."""
    conditions = []
    for node in (node for graph in _graphs_in(module) for node in graph.nodes):
        if target_of(node).startswith(("aten.squeeze.", "aten.squeeze_.", "aten.squeeze_copy.")):
            shape = node.args[0].meta["val"].shape
            axes = torch.utils._pytree.tree_leaves(node.args[1:] or [*range(len(shape))])
            sizes = [shape[axis] for axis in axes if shape]
            free = [n.node.expr for n in sizes if isinstance(n, torch.SymInt)]
            conditions += [sympy.Ne(size, 1) for size in free if not size.is_number]
    return conditions


class _Converter:
    """Turns an exported program into a Trace."""

    def __init__(
        self, inputs: Inputs, outcome: _Outcome, around: Modules, modes: list[str]
    ) -> None:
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
        given = {i: tensors[f"{_PREFIX}.{name}"] for i, name in weights.items()} | constants
        self.lacking = _core.unsupported_ops(
            description, {str(i): lend(x) for i, x in given.items()}
        )
        fits = " and ".join(f"({each})" for each in self._conditions(program, squeezes)) or "True"
        outcome = self._outcome
        self.trace = Trace(
            description,
            digest_of(_identity_of(module, ordered, outcome), sizes),
            sum(is_work(node) for each in _graphs_in(module) for node in each.nodes),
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
        for node in (node for graph in _graphs_in(module) for node in graph.nodes):
            stack = node.meta.get("nn_module_stack", {}).values()
            inner = [(path.partition(".")[2], kind) for path, kind in stack if "." in path]
            paths = [(f"{own_path}.{path}".removeprefix("."), kind) for path, kind in inner]
            node.meta[TRUE_MODULES] = self._around + paths

    def _roles_of(self, program: Any, module: Any, sources: dict[Any, Any]) -> dict[Any, Any]:
        nodes = (node for graph in _graphs_in(module) for node in graph.nodes)
        written = {storage_of(target) for node in nodes for target in written_by(node)}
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
            sizes = getattr(node.meta["val"], "shape", [node.meta["val"]])
            return [size.node.expr for size in sizes if isinstance(size, torch.SymInt)]

        used = {size for node in roles if node.users for size in sizes_of(node)}
        untold = {symbol for size in used for symbol in size.free_symbols} - used
        for node in roles:
            if not node.users and untold.isdisjoint(sizes_of(node)):
                graph.erase_node(node)
            untold -= set(sizes_of(node))

    def _conditions(self, program: Any, more: list[Any]) -> list[str]:
        values = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
        sizes = (size for value in values for size in getattr(value, "shape", [value]))
        shapes = next((size.node.shape_env for size in sizes if isinstance(size, NUMBERS)), None)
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


def _identity_of(module: Any, roles: list[tuple[str, Any]], outcome: _Outcome) -> str:
    numbers: dict[Any, Any] = {}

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
    for node in (node for graph in _graphs_in(module) for node in graph.nodes):
        facts += filter(None, [facts_of(node)])
    results = outcome.growths, outcome.leaves, outcome.result, outcome.changes
    return digest_of(facts, [role_of(*role) for role in roles], results)


def _attempt(
    module: Any,
    forward: Any,
    call: Call,
    inputs: Inputs,
    around: Modules,
    observations: Observations,
) -> Trace:
    recorder = _Recorder(forward, call.spec, inputs, observations)
    examples: Arguments = ([each.example for each in inputs.all],), {}
    token = current_scope.set(recorder.scope)
    try:
        program, kept = export(_Flat(module, recorder), examples, (inputs.dynamic_shapes(),), [])
    except Untraceable:
        raise
    except Error as error:
        cause = error.__cause__
        if isinstance(cause, GuardOnDataDependentSymNode):
            kind = _Undecided if inputs.freedom.ones else Untraceable
            raise kind("its Python code depends on the values of a tensor") from error
        if cause is None:
            raise Untraceable(_own_names(str(error)).partition(", which a compiled")[0]) from error
        raise Misfit(f"torch.export cannot trace it: {_first_line(cause)}") from error
    finally:
        current_scope.reset(token)
    if kept:
        raise Untraceable(_own_names(f"forward keeps a result in {kept[0]}"))
    assert recorder.first
    converter = _Converter(
        inputs, recorder.first, around, [*dict.fromkeys(observations.conditions)]
    )
    try:
        decompose_what_is_lacking(program, converter)
    except Untraceable:
        raise
    except (Error, KeyError) as error:  # The second is for a symbol that no input gives.
        raise Misfit(f"its graph cannot be read: {error}") from error
    if converter.lacking:
        _, target, reason = converter.lacking[0]
        is_about_sizes = re.search(r"dynamic|\bs\d", reason.partition("; it got")[0])
        is_hopeful = _core.has_operator(target) and (is_about_sizes or inputs.unnarrowed)
        kind = Misfit if is_hopeful else Untraceable
        raise kind(f"{target}: {reason}")
    return converter.trace._replace(runs=(*recorder.scope.runs,))


def _own_names(text: str) -> str:
    return text.replace(f"self.{_PREFIX}.", "self.")


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def trace(module: Any, forward: Any, call: Call, numbers: frozenset[int], around: Modules) -> Trace:
    """With as many sizes free as it allows. `around` are the modules down to this one.

    `numbers` are the leaves that have varied. Raises Untraceable.
    """
    plain = Freedom(ones=False, narrows=True)
    ladder = [Freedom(numbers=numbers), Freedom(), Freedom(narrows=True), plain]
    ladder += [plain._replace(others=False), plain._replace(batch=False, others=False)]
    tried: list[Any] = []
    while ladder:
        inputs = Inputs(call, freedom := ladder.pop(0))
        shapes = inputs.dynamic_shapes()
        if (shapes, freedom.ones, freedom.narrows) in tried:
            continue
        try:
            observations = Observations()  # of the caller's modes
            with torch.inference_mode(False), with_open_sizes(freedom.ones), _quietly():
                traced = _attempt(module, forward, call, inputs, around, observations)
            if function_of(traced.sizes)(call.sizes) is None:
                raise Misfit("its trace does not hold for its own sizes")
            return traced
        except Misfit as error:
            misfit = error
        tried += [(shapes, freedom.ones, each) for each in (freedom.narrows, not inputs.unnarrowed)]
        if isinstance(misfit, _Undecided):
            ladder = [rung for rung in ladder if not rung.ones or freedom.numbers]
    raise misfit
