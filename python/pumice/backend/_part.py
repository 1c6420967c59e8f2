"""A run of ops that Pumice runs, as one step of the graph that PyTorch runs."""

import copy
import functools
import operator
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from pumice import _core
from pumice._core import DeviceError, Error
from pumice._model import Option, _option_texts
from pumice._warn import warn
from pumice.backend._description import NUMBERS, TRUE_MODULES, describe, hint_of
from pumice.backend._pool import SharedGraph
from pumice.backend._report import GraphReport
from pumice.backend._seeds import seeded

# After this many changes of weights, those that change are sent with each call.
_MOST_CHANGES = 2


def is_work(node: Any) -> bool:
    """Whether a node is an op on tensors, and not arithmetic on sizes or the item of a tuple."""
    is_number = isinstance(node.meta.get("val"), NUMBERS)
    return node.op == "call_function" and node.target is not operator.getitem and not is_number


def unsupported_ops(module: Any) -> list[tuple[str, str, str]]:
    """The name, operator and reason of each op that cannot run. Raises Error if none can."""
    return _core.unsupported_ops(describe(module), {})


def _memory_order(value: Any) -> list[int] | None:
    """The axes from outermost to innermost, unless that is their own order."""
    if not isinstance(value, torch.Tensor):
        return None

    def example(size: Any) -> int:
        """Any value above 1 for what depends on data keeps the strides in order."""
        if hint_of(size) is not None:
            return int(hint_of(size))
        return int(size.node.expr.xreplace(dict.fromkeys(size.node.expr.free_symbols, 2)))

    order = sorted(range(value.dim()), key=lambda axis: -example(value.stride(axis)))
    long_axes = [axis for axis in order if example(value.shape[axis]) != 1]
    return None if long_axes == sorted(long_axes) else order


class Part:
    """Runs what `module` does. It is loaded on first use, when the real weights are at hand."""

    def __init__(
        self, module: Any, weights: list[int], options: dict[str, Option], report: GraphReport
    ) -> None:
        self._module = module
        self._options = _option_texts(options)
        self._report = report
        self._work = [node for node in module.graph.nodes if is_work(node)]
        report.in_pumice += len(self._work)
        report.parts += 1
        self._weights = weights
        *_, output = module.graph.nodes
        self._orders = [_memory_order(node.meta["val"]) for node in output.args[0]]
        # Dynamo uses one graph for all modules of a kind. Each is known by its first weight.
        self._models: weakref.WeakKeyDictionary[Any, SharedGraph] = weakref.WeakKeyDictionary()
        self._uploads = 0  # of weights, whether by a load or not
        self._locks: dict[int, Any] = {}  # by process, since a fork may inherit one that is held
        self._has_failed = False
        self._can_load = True
        self._quantizes = self._options.get("weights", ["model"]) != ["model"]
        self._is_gpu_only = self._options.get("compute_units") == ["gpu_only"]

    def within(self, modules: dict[str, list[tuple[str, str]]]) -> "Part":
        """A copy of this unused part, given the modules around each node, by the node's name."""
        graph = torch.fx.Graph()
        copies: dict[Any, Any] = {}
        graph.output(graph.graph_copy(self._module.graph, copies))
        for node, copied in copies.items():
            copied.meta[TRUE_MODULES] = modules.get(node.name)
        part = copy.copy(self)
        part._module = torch.fx.GraphModule({}, graph)
        part._models, part._locks = weakref.WeakKeyDictionary(), {}
        return part

    def run(self, *inputs: Any) -> Any:
        if not self._can_load:
            return list(self._module(*inputs))
        try:
            # Modules that share their first weight share a model, whose other weights change.
            with self._locks.setdefault(os.getpid(), threading.RLock()):
                results, nest = self._run(inputs)
        except DeviceError:
            raise
        except Error as error:
            if self._is_gpu_only and not self._can_load:
                self._can_load = True
                raise
            # For a bad input, PyTorch raises what the caller expects of it.
            expected = list(self._module(*inputs))
            if self._is_gpu_only:
                raise
            self._note_failure(str(error))
            return expected
        # Only memory that PyTorch allocated can be resized. Later views rely on traced strides.
        results = [
            torch.empty_permuted(y.shape, order, dtype=y.dtype, device="cpu").copy_(y)
            if order
            else y.clone()
            for y, order in zip(results, self._orders, strict=True)
        ]
        return nest(results)

    def _note_failure(self, reason: str) -> None:
        if self._has_failed:
            return
        self._has_failed = True
        warn(f"part of the model ran in PyTorch, because {reason}")
        if any(op["name"] == self._work[0].name for op in self._report.left):
            return  # by a copy of this part
        self._report.in_pumice -= len(self._work)
        self._report.parts -= 1
        for node in self._work:
            self._report.leave(node, reason)

    def _run(self, inputs: tuple[Any, ...]) -> tuple[list[Any], Callable[[list[Any]], Any]]:
        while True:
            model = self._model_for(inputs)
            weights = {position: inputs[position] for position in self._weights}
            with model.lock:
                if loaded := model.update(weights):
                    others = [x for i, x in enumerate(inputs) if i not in weights]
                    run = functools.partial(loaded.run, others, True)
                    return seeded(loaded, self._options, run), loaded.convention.nest

    def _model_for(self, inputs: tuple[Any, ...]) -> SharedGraph:
        weights = {position: inputs[position] for position in self._weights}
        key = inputs[self._weights[0]].untyped_storage() if self._weights else self
        known = self._models.get(key)
        if known and (known.is_inherited() or not known.loaded):
            known, self._uploads = None, self._uploads - 1  # The weights are not to blame.
        changed = known.changed(weights) if known else self._weights
        if known and not changed:
            return known
        self._models.pop(key, None)
        if self._uploads - len(self._models) > _MOST_CHANGES:
            # Only a weight is quantised, so a matrix must then stay one.
            sent = [i for i in changed if not (self._quantizes and inputs[i].dim() > 1)]
            if sent:
                self._weights = [i for i in self._weights if i not in sent]
                self._models.clear()
                self._uploads = _MOST_CHANGES
                del known  # so that two copies are never on the device at once
                return self._model_for(inputs)
        try:
            self._models[key] = known or SharedGraph(
                describe(self._module, weights), weights, self._options
            )
        except Error as error:
            self._can_load = isinstance(error, DeviceError)
            raise
        self._uploads += 1
        return self._models[key]
