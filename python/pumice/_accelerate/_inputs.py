"""A call's arguments as the inputs of a graph: which sizes vary, and which sizes it holds for."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from pumice._accelerate import _key_values
from pumice._accelerate._trees import (
    LAYER,
    NUMBER,
    TENSOR,
    Flattener,
    Spec,
    Untraceable,
    leaf_specs,
)
from pumice.backend._description import NUMBERS, hint_of
from pumice.backend._sizes import source_of


class Call:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        flat = Flattener()
        try:
            self.spec = flat.spec_of((args, kwargs))
        except RecursionError:
            raise Untraceable("its arguments are nested too deeply") from None
        self.objects, self.leaves = flat.objects, flat.leaves
        self.sizes: list[Any] = []
        """Of each leaf in turn. A number stands for itself."""
        for leaf in self.leaves:
            if isinstance(leaf, torch.Tensor):
                self.sizes += () if leaf.is_nested else leaf.shape
            elif type(leaf) is int or type(leaf) is float:
                self.sizes.append(leaf)
            elif isinstance(leaf, NUMBERS):
                raise Untraceable("it takes a symbolic number")
            else:
                self.sizes += _key_values.sizes_of(leaf)


class Freedom(NamedTuple):
    """Which sizes a trace leaves open."""

    batch: bool = True
    others: bool = True
    ones: bool = True
    narrows: bool = False
    """Whether asking if a size is 1 fixes it."""
    numbers: frozenset[int] = frozenset()
    """The positions among the leaves of the numbers that vary."""


class _Input(NamedTuple):
    leaf: int
    part: int  # of a layer: 0 for its keys, 1 for its values, and 2 for how many it has seen
    example: Any
    positions: list[int]  # in a call's sizes, for each of its first axes
    groups: list[Any]  # Sizes that are equal in the example and in one group are taken to stay so.


def _answer_without_narrowing(shapes: Any, answered: list[Any]) -> None:
    """Code often asks `length > 1` or `batch == 1`, and goes on alike. The answer is guarded, but
    does not narrow the size, so the traces on both sides of it come out equal and share a graph."""
    narrow, require = shapes._maybe_guard_rel, shapes.guard_or_defer_runtime_assert
    required: list[Any] = []

    def unless_about_one(relation: Any) -> None:
        symbols = [*relation.free_symbols]
        if len(symbols) == 1 and not required:
            at_one, at_two, at_three = (relation.subs(symbols[0], size) for size in (1, 2, 3))
            if at_one != at_two == at_three:
                return answered.append(relation)
        narrow(relation)

    def as_required(*args: Any, **kwargs: Any) -> Any:
        required.append(args)
        try:
            return require(*args, **kwargs)
        finally:
            required.pop()

    shapes._maybe_guard_rel, shapes.guard_or_defer_runtime_assert = unless_about_one, as_required


def _least_in(group: Any) -> int:
    """Only a number may be 0 and stay free."""
    return 0 if isinstance(group, tuple) and group[0] == "number" else 1


class Inputs:
    def __init__(self, call: Call, freedom: Freedom) -> None:
        self._specs, self._example_sizes = list(leaf_specs(call.spec)), call.sizes
        self.freedom = freedom
        self.unnarrowed: list[Any] = []
        self._fixed: dict[int, Any] = {}  # the numbers that do not vary, by leaf
        self._free_floats: set[int] = set()  # their positions in a call's sizes
        self._negated: dict[int, int] = {}  # by leaf, their positions in a call's sizes
        self._has_past = any(spec[0] == LAYER and spec[1].row for spec in self._specs)
        positions = itertools.count()
        self.all = [
            each
            for number, pair in enumerate(zip(self._specs, call.leaves, strict=True))
            for each in self._inputs_of(number, *pair, positions)
        ]
        self._least: dict[int, int] = {}
        self._expressions: list[tuple[int, Any]] = []  # each with its position in a call's sizes

    def _inputs_of(self, number: int, spec: Spec, leaf: Any, at: Iterator[int]) -> list[_Input]:
        if spec[0] == TENSOR:
            if spec[3]:
                raise Untraceable(f"it takes a {spec[3]}")
            example = torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu")
            return [
                _Input(number, 0, example, [next(at) for _ in leaf.shape], [*range(leaf.dim())])
            ]
        if spec[0] == NUMBER:
            position = next(at)
            if number not in self.freedom.numbers:
                self._fixed[number] = leaf
                return []
            if type(leaf) is float:  # Export takes a float only as the item of a tensor.
                self._free_floats.add(position)
                return [_Input(number, 0, torch.tensor(leaf, dtype=torch.float64), [], [])]
            if leaf < 0:  # Export takes no negative integer, so it gets the magnitude.
                self._negated[number] = position
            return [_Input(number, 0, abs(leaf), [position], [("number", number)])]
        if not spec[1].row:
            return []
        length, batch, *seen = _key_values.sizes_of(leaf)
        positions, groups = [next(at), next(at)], [("past", spec[1].window), 0]
        examples = _key_values.examples_of(spec[1].row, length, batch)
        return [
            *(_Input(number, part, x, positions, groups) for part, x in enumerate(examples)),
            *(_Input(number, 2, count, [next(at)], [("past", None)]) for count in seen),
        ]

    @property
    def has_picture(self) -> bool:
        """Those mostly keep their size, and kernels are quicker for knowing it."""
        return not self._has_past and any(len(each.groups) >= 4 for each in self.all)

    def _is_free(self, size: int, group: Any) -> bool:
        if isinstance(group, tuple):
            return size > 1 or self.freedom.ones
        # A step that has a past mostly has one token, and its kernels are the better for knowing.
        is_fixed_one = size == 1 and (not self.freedom.ones or (self._has_past and group != 0))
        is_open = self.freedom.batch if group == 0 else self.freedom.others
        return size > 0 and is_open and not is_fixed_one

    def dynamic_shapes(self) -> list[Any]:
        def shape_of(each: _Input) -> Any:
            if isinstance(each.example, int):
                return Dim.AUTO
            pairs = enumerate(zip(each.example.shape, each.groups, strict=False))
            return {axis: Dim.AUTO for axis, pair in pairs if self._is_free(*pair)} or None

        return [*map(shape_of, self.all)]

    def enter(self, traced: list[Any]) -> list[Any]:
        """Within a trace, given its inputs: gives the leaves of the arguments."""
        sizes = [
            (position, group, size)
            for each, value in zip(self.all, traced, strict=True)
            for position, group, size in zip(
                each.positions, each.groups, getattr(value, "shape", [value]), strict=False
            )
            if isinstance(size, torch.SymInt)
        ]
        if not self._expressions:  # Later traces only look for state.
            self._expressions = [(position, size.node.expr) for position, _, size in sizes]
            self._least = {position: _least_in(group) for position, group, _ in sizes}
        if sizes and not self.freedom.narrows:
            _answer_without_narrowing(sizes[0][2].node.shape_env, self.unnarrowed)
        self._tie([(group, size) for _, group, size in sizes])
        parts: list[list[Any]] = [[] for _ in self._specs]
        for each, value in zip(self.all, traced, strict=True):
            parts[each.leaf].append(value)
        return [self._leaf(*each) for each in zip(itertools.count(), self._specs, parts)]

    def _leaf(self, number: int, spec: Spec, parts: list[Any]) -> Any:
        if spec[0] == LAYER:
            return _key_values.traced_layer(spec[1], parts)
        if number in self._fixed:
            return self._fixed[number]
        if number in self._negated:
            return -parts[0]
        return parts[0].item() if spec[:2] == (NUMBER, float) else parts[0]

    def _tie(self, sizes: list[tuple[Any, Any]]) -> None:
        """Kernels are chosen by the product of the dynamic sizes, so each should count once."""
        firsts: dict[tuple[Any, int], Any] = {}
        for group, size in sizes:
            torch._check(size >= _least_in(group))
            torch._check(size == firsts.setdefault((group, hint_of(size)), size))
        pasts = [size for (group, _), size in firsts.items() if group == ("past", None)]
        lengths = [size for (group, _), size in firsts.items() if group == 1]
        for whole, past, new in itertools.product(lengths, pasts[:1], [1, *lengths]):
            if hint_of(whole) == hint_of(past) + hint_of(new):  # as a padding mask is
                torch._check(whole == past + new)

    def _source_of(self, position: int) -> str:
        return (
            f"(-sizes[{position}])" if position in self._negated.values() else f"sizes[{position}]"
        )

    def names(self) -> dict[Any, str]:
        """Python source for each symbol, where `sizes` are those of a call."""
        symbols = {e: position for position, e in self._expressions if e.is_Symbol}
        return {symbol: self._source_of(position) for symbol, position in symbols.items()}

    def conditions(self, shapes: Any, more: list[Any]) -> list[str]:
        """For a trace to hold. `shapes` is its ShapeEnv, or None if no size was free."""
        names = self.names()
        free = self._free_floats | {position for position, _ in self._expressions}
        # As texts, NaN equals itself and 0.0 differs from -0.0.
        conditions = [
            f"repr(sizes[{i}]) == {repr(size)!r}"
            if type(size) is float
            else f"sizes[{i}] == {size}"
            for i, size in enumerate(self._example_sizes)
            if i not in free
        ]
        relations = list(more)
        for position, expression in self._expressions:
            size = self._source_of(position)
            conditions.append(f"{size} >= {self._least[position]}")
            if names.get(expression) != size:
                conditions.append(f"{size} == {source_of(expression, names)}")
            if expression.is_Symbol:
                known = shapes.var_to_range[expression]
                bounds = [(sympy.Ge, known.lower), (sympy.Le, known.upper)]
                relations += [order(expression, end) for order, end in bounds if end.is_Integer]
                relations.append(sympy.Eq(expression, shapes.replace(expression)))
        if shapes:
            deferred = itertools.chain.from_iterable(shapes.deferred_runtime_asserts.values())
            relations += [guard.expr for guard in (*shapes.guards, *deferred)]
        known_relations = (
            each for each in relations if each != sympy.true and not free_unbacked_symbols(each)
        )
        return list(dict.fromkeys([*conditions, *(source_of(r, names) for r in known_relations)]))
