"""Sizes that Python computes, and that a graph is then given.

The engine would take a size that is rounded from a float, as in resizing, to depend on data, and
would run all that follows on the CPU.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._sympy.printers import PythonPrinter

from pumice.backend._description import NUMBERS, hint_of, target_of

Names = Mapping[Any, str]
"""Python source for each symbol."""
# The engine itself scales exactly by a multiple of this.
_FINEST_STEP = 2**-10


class _Printer(PythonPrinter):  # type: ignore[misc]
    def __init__(self, names: Names) -> None:
        super().__init__()
        self._names = names

    def _print_Symbol(self, symbol: Any) -> str:
        return self._names[symbol]

    def _print_Float(self, number: Any) -> str:
        return repr(float(number))


def source_of(expression: Any, names: Names) -> str:
    return str(_Printer(names).doprint(expression))


@functools.lru_cache(maxsize=1024)
def function_of(source: str) -> Callable[..., Any]:
    """`source` is a lambda that was put together from the results of `source_of`."""
    function: Callable[..., Any] = eval(
        source, {"math": math, "torch": torch, "_operator": operator}
    )
    return function


def evaluate(source: str, *sizes: int) -> Any:
    return function_of(source)(*sizes)


def is_fraction(node: Any) -> bool:
    """Whether it is a float or a bool that comes from sizes."""
    value = node.meta.get("val")
    is_real = isinstance(value, torch.SymFloat | torch.SymBool)
    return is_real and node.op == "call_function" and hint_of(value) is not None


def _computation_of(value: Any, names: Names, known: dict[Any, str]) -> str:
    """Floats go step by step, since SymPy would regroup them and so round them otherwise."""
    if isinstance(value, torch.fx.Node):
        if is_fraction(value) or _has_fraction(value):
            operands = ", ".join(_computation_of(operand, names, known) for operand in value.args)
            return f"{target_of(value).removeprefix('builtins.')}({operands})"
        value = value.meta["val"]
    if not isinstance(value, NUMBERS):
        return repr(value)
    return known.get(value.node.expr) or source_of(value.node.expr, names)


def lift_rounded_sizes(graph: Any, names: Names, provide: Callable[[str, Any], Any]) -> None:
    """`provide` makes a node, ahead of all ops, from the Python source of a size and its value."""
    sources: dict[Any, str] = {}
    nodes: dict[Any, Any] = {}

    def lifted(source: str, size: Any) -> Any:
        if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
            return hint_of(size)
        if size.node.expr not in nodes:
            sources[size.node.expr], nodes[size.node.expr] = source, provide(source, size)
        return nodes[size.node.expr]

    for node in list(graph.nodes):
        value, target = node.meta.get("val"), target_of(node)
        if isinstance(value, torch.SymInt) and _has_fraction(node):
            if hint_of(value) is not None:
                node.replace_all_uses_with(lifted(_computation_of(node, names, sources), value))
        elif "upsample_" in target and target.endswith(".vec") and _scales_inexactly(node):
            image, _, *settings, factors = node.args
            triples = zip(image.meta["val"].shape[2:], factors, value.shape[2:], strict=True)
            sizes = [
                lifted(f"int(({_computation_of(old, names, sources)}) * {factor!r})", new)
                for old, factor, new in triples
            ]
            node.target = node.target.overloadpacket.default
            node.args = (image, sizes, *settings, *factors)
    for node in reversed(graph.nodes):
        is_number = node.op == "call_function" and isinstance(node.meta.get("val"), NUMBERS)
        if is_number and not node.users and (is_fraction(node) or _has_fraction(node)):
            graph.erase_node(node)


def _has_fraction(node: Any) -> bool:
    return any(map(is_fraction, node.all_input_nodes))


def _scales_inexactly(node: Any) -> bool:
    factors = node.args[-1] or []
    is_known = None not in map(hint_of, node.meta["val"].shape)
    are_fixed = all(isinstance(factor, float) for factor in factors)
    return is_known and are_fixed and any(factor % _FINEST_STEP for factor in factors)


def hoist_doubles(graph: Any) -> list[Any]:
    """PyTorch turns some floats that come from sizes into float64 tensors, which no GPU has. Moves
    that arithmetic to the start, and gives it."""

    def dtype_of(node: Any) -> Any:
        return getattr(node.meta.get("val"), "dtype", None)

    of_sizes: set[Any] = set()
    for node in graph.nodes:
        value = node.meta.get("val")
        is_op = node.op == "call_function" and not node.is_impure()
        is_scalar = isinstance(value, NUMBERS) or (is_op and getattr(value, "ndim", None) == 0)
        if is_scalar and of_sizes.issuperset(node.all_input_nodes):
            of_sizes.add(node)
    hoisted: set[Any] = set()
    for node in reversed(graph.nodes):
        is_double = torch.float64 in map(dtype_of, [node, *node.all_input_nodes])
        if node in of_sizes and (is_double or not hoisted.isdisjoint(node.users)):
            hoisted.add(node)
    ordered = [node for node in graph.nodes if node in hoisted and node.op != "placeholder"]
    first = next(node for node in graph.nodes if node.op != "placeholder" and node not in hoisted)
    for node in ordered:
        first.prepend(node)
    return ordered


def repeat_fractions(graph: Any) -> None:
    """Gives each use its own, just before it, since no part takes one as an input."""

    def own_copy(node: Any) -> Any:
        return graph.node_copy(node, own_copy) if is_fraction(node) else node

    originals = [node for node in graph.nodes if is_fraction(node)]
    for node in [node for node in graph.nodes if not is_fraction(node)]:
        with graph.inserting_before(node):
            node.args, node.kwargs = torch.fx.map_arg((node.args, node.kwargs), own_copy)
    for node in reversed(originals):
        graph.erase_node(node)
