"""Runs a trace: gives the engine a call's inputs, and makes of its outputs what `forward` would."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from pumice import _arrays, _core
from pumice._accelerate import _key_values
from pumice._accelerate._inputs import Call
from pumice._accelerate._key_values import Home
from pumice._accelerate._state import HeldTensors
from pumice._accelerate._steady import SteadyInputs
from pumice._accelerate._trace import Trace
from pumice._accelerate._trees import Builder
from pumice._core import DeviceError, Error
from pumice._model import _Loaded, _warn_of_notes
from pumice.backend import _weights
from pumice.backend._pool import SharedGraph
from pumice.backend._seeds import seeded


class Outdated(Exception):
    """Something has changed since the call's graph was chosen. The call has had no effect."""


class Graph:
    def __init__(self, trace: Trace, options: dict[str, list[str]]) -> None:
        self.trace, self._options = trace, options
        self._shared: SharedGraph | None = None
        self._epoch = -1  # in which the engine was last given the weights
        self._weights: Any = None  # the identity of what they were taken from

    @property
    def is_loaded(self) -> bool:
        return self._shared is not None and not self._shared.is_inherited()

    def is_ready_for(self, held: HeldTensors) -> bool:
        return self.is_loaded and self._weights is held.identity and self._epoch == _weights.epoch

    def prepare(self, held: HeldTensors) -> None:
        """Loads it, or replaces the weights that have changed."""
        tensors = {i: held.weights[name] for i, name in self.trace.weights.items()}
        tensors |= self.trace.constants
        if self._shared and not self._shared.is_inherited():
            with self._shared.lock:
                self._shared.update(tensors)
        if not (self._shared and self._shared.loaded) or self._shared.is_inherited():
            self._shared = self._steady = None  # so that two copies are never on the device at once
            shared = SharedGraph(self.trace.description, tensors, self._options)
            assert shared.loaded
            self._shared, self._steady = shared, SteadyInputs(shared.loaded)
        self._weights, self._epoch = held.identity, _weights.epoch

    def run(
        self, call: Call, sizes: list[int], held: HeldTensors, check: Callable[[], bool]
    ) -> Any:
        """`check` says whether it is still the right graph, and is called while the GPU works."""
        assert self._shared
        with self._shared.lock:
            loaded = self._shared.loaded
            if not loaded or self._epoch != _weights.epoch:
                raise Outdated
            run = _Run(self.trace, loaded, self._options, call, sizes)
            return seeded(loaded, self._options, lambda: run.finish(held, self._steady, check))


class _Run:
    def __init__(
        self,
        trace: Trace,
        loaded: _Loaded,
        options: dict[str, list[str]],
        call: Call,
        sizes: list[int],
    ) -> None:
        self._trace, self._loaded, self._call, self._sizes = trace, loaded, call, sizes
        self._home = Home(
            loaded, "cpu" if loaded.device == "cpu" else options.get("device", [None])[0]
        )
        self._rooms = [self._room_for(number) for number in range(len(trace.growths))]

    def _room_for(self, growth: int) -> _key_values.Rows:
        number, spec = self._trace.growths[growth]
        count, batch, _ = self._sizes[3 * growth : 3 * growth + 3]
        layer = None if number is None else self._call.objects[number]
        if layer is not None and layer.is_initialized:
            return _key_values.rows_of(layer, spec, count, self._home)
        assert spec.row
        return _key_values.empty_rows(spec.row, batch, count, self._home)

    def _input(self, role: str, what: Any, held: HeldTensors) -> Any:
        if role != "leaf":
            return np.array(self._sizes[what]) if role == "size" else held.weights[what].detach()
        leaf, part = self._call.leaves[what[0]], what[1]
        if isinstance(leaf, torch.Tensor):
            is_plain = not (leaf.requires_grad or leaf.is_neg() or leaf.is_conj())
            return leaf if is_plain else leaf.detach().resolve_neg().resolve_conj()
        if isinstance(leaf, int | float):
            return np.array(abs(leaf) if isinstance(leaf, int) else leaf)
        if part == 2:
            return np.array(leaf.cumulative_length)
        spec = _key_values.spec_of(leaf)
        assert spec
        rows = _key_values.rows_of(leaf, spec, 0, self._home)
        return rows.tensors[part].rows(rows.start, rows.stop - rows.start)

    def finish(self, held: HeldTensors, steady: Any, check: Callable[[], bool]) -> Any:
        trace, loaded, session = self._trace, self._loaded, self._loaded.session
        inputs = [self._input(role, what, held) for role, what in trace.inputs]
        written = [inputs[position] for position in loaded.mutated]
        is_resident = len(inputs) > 1 and loaded.device != "cpu" and steady.substitute(inputs)
        is_confirmed = False

        def confirm() -> None:
            nonlocal is_confirmed
            if not (is_confirmed or (steady.confirm() and check())):
                raise Outdated
            is_confirmed = True

        def deliver(outputs: list[Any]) -> list[Any]:
            confirm()
            _warn_of_notes()
            return outputs

        try:
            if is_resident or self._rooms or _core.Kept in map(type, inputs):
                targets: list[Any] = [None] * (len(loaded.outputs) - 2 * len(self._rooms))
                for room, count in zip(self._rooms, self._sizes[::3], strict=False):
                    targets += room.spare(count)
                outputs = session.run_resident(inputs, False, targets, deliver, confirm)
            else:
                outputs = session.run(inputs, deliver, confirm)
        except Error as error:
            _warn_of_notes()
            if not isinstance(error, DeviceError):
                confirm()
            raise
        for position, tensor in zip(loaded.mutated, written, strict=True):
            role, what = trace.inputs[position]
            leaf = self._call.leaves[what[0]] if role == "leaf" else None
            if isinstance(leaf, torch.Tensor) and (leaf.is_conj() or leaf.is_neg()):
                leaf.copy_(tensor)  # which is a copy with the sign resolved
            if not tensor.is_inference():
                _arrays.note_written(tensor)
        return self._results(outputs)

    def _results(self, outputs: list[Any]) -> Any:
        trace, objects = self._trace, self._call.objects
        layers = []
        for growth, (number, spec) in enumerate(trace.growths):
            layers.append(_key_values.new_layer(spec) if number is None else objects[number])
            count, _, seen = self._sizes[3 * growth : 3 * growth + 3]
            _key_values.append(layers[-1], spec, self._rooms[growth], count, seen)

        def leaf(kind: str, what: Any) -> Any:
            if kind == "tensor":
                return _arrays.as_output(outputs[what], self._loaded.outputs[what].dtype, True)
            if kind == "number":
                return outputs[what].item()
            if kind == "growth":
                return layers[what]
            return _key_values.new_layer(what) if kind == "layer" else what

        builder = Builder(iter([leaf(*each) for each in trace.leaves]), list(objects))
        result = builder.build(trace.result)
        for number, contents in trace.changes:
            builder.refill(objects[number], contents)
        return result
