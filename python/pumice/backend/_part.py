"""A run of ops that Pumice runs, as one step of the graph that PyTorch runs."""

import operator
import weakref
from typing import Any

import torch

from pumice import _core, _files
from pumice._core import DeviceError, Error
from pumice._model import Option, _Loaded, _option_texts
from pumice._warn import warn
from pumice.backend import _pt2
from pumice.backend._report import GraphReport
from pumice.backend._weights import fingerprint

# After this many loads for weights that are gone, those that change are sent with each call.
_MOST_RELOADS = 2


def is_work(node: Any) -> bool:
    """Whether a node is an op on tensors, and not arithmetic on sizes or the item of a tuple."""
    is_number = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
    return node.op == "call_function" and node.target is not operator.getitem and not is_number


def unsupported_ops(module: Any) -> list[tuple[str, str, str]]:
    """The name, operator and reason of each op that cannot run. Raises Error if none can."""
    with _files.scratch() as file:
        _pt2.write(file, module.graph, {})
        return _core.unsupported_ops(_files.source_of(file, "graph"))


def _memory_order(value: Any) -> list[int] | None:
    """The axes from outermost to innermost, unless that is their own order."""
    if not isinstance(value, torch.Tensor):
        return None
    order = sorted(range(value.dim()), key=lambda axis: -_pt2.hint_of(value.stride(axis)))
    long_axes = [axis for axis in order if _pt2.hint_of(value.shape[axis]) != 1]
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
        self._models: weakref.WeakKeyDictionary[Any, tuple[dict[int, Any], _Loaded]] = (
            weakref.WeakKeyDictionary()
        )
        self._loads = 0
        self._has_failed = False
        self._can_load = True

    def run(self, *inputs: Any) -> Any:
        if not self._can_load:
            return list(self._module(*inputs))
        try:
            weights, model = self._model_for(inputs)
            results = model.run([x for i, x in enumerate(inputs) if i not in weights], True)
        except DeviceError:
            raise
        except Error as error:
            if self._options.get("compute_units") == ["gpu_only"] and not self._can_load:
                self._can_load = True
                raise
            # For a bad input, PyTorch raises what the caller expects of it.
            expected = list(self._module(*inputs))
            self._note_failure(str(error))
            return expected
        for i, order in enumerate(self._orders):
            if order:  # Later views rely on the strides that were traced.
                y = results[i]
                results[i] = torch.empty_permuted(y.shape, order, dtype=y.dtype).copy_(y)
        return model.convention.nest(results)

    def _note_failure(self, reason: str) -> None:
        if self._has_failed:
            return
        self._has_failed = True
        warn(f"part of the model ran in PyTorch, because {reason}")
        self._report.in_pumice -= len(self._work)
        self._report.parts -= 1
        for node in self._work:
            self._report.leave(node, reason)

    def _model_for(self, inputs: tuple[Any, ...]) -> tuple[dict[int, Any], _Loaded]:
        prints = {position: fingerprint(inputs[position]) for position in self._weights}
        key = inputs[self._weights[0]].untyped_storage() if self._weights else self
        known = self._models.get(key)
        if known and known[0] == prints:
            return known
        self._models.pop(key, None)
        if self._weights and self._loads - len(self._models) > _MOST_RELOADS:
            self._weights = [i for i in self._weights if known and known[0].get(i) == prints[i]]
            self._models.clear()
            self._loads = _MOST_RELOADS
            return self._model_for(inputs)
        del known  # so that two copies are never on the device at once
        with _files.scratch() as file:
            _pt2.write(file, self._module.graph, {i: inputs[i] for i in prints})
            for position in prints:
                fingerprint(inputs[position])  # Writing them out took their marks away.
            try:
                self._models[key] = prints, _Loaded(_files.source_of(file, "graph"), self._options)
            except Error as error:
                self._can_load = isinstance(error, DeviceError)
                raise
        self._loads += 1
        return self._models[key]
