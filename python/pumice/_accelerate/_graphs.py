"""The graphs of one module: finds the one that holds for a call, or else gets one."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from pumice._accelerate import _stored
from pumice._accelerate._graph import Graph, Outdated
from pumice._accelerate._inputs import Call
from pumice._accelerate._state import ModuleState, obstacle_among_weights
from pumice._accelerate._trace import Modules, Trace
from pumice._accelerate._trees import Untraceable
from pumice._code import Run, digest_of
from pumice._core import DeviceError, Error
from pumice.backend import _backend
from pumice.backend._pool import close_outdated_pools
from pumice.backend._report import GraphReport
from pumice.backend._sizes import function_of

# Code that needs a graph for every size would otherwise compile for ever.
_MOST_TRACES = 24
_MOST_SIGNATURES = 256


class Unrunnable(Exception):
    """The call has to run in PyTorch. The message says why."""

    def __init__(self, reason: str, is_certain: bool = True) -> None:
        """Unless it `is_certain`, the call may be a bad one, which PyTorch refuses too."""
        super().__init__(reason)
        self.is_certain = is_certain


class _Case(NamedTuple):
    """The calls that a trace holds for, and the graph that runs them."""

    sizes_of: Callable[[list[Any]], list[int] | None]
    scope: str
    """The digest of its functions."""
    trace: Trace
    graph: Graph


class _Signature:
    """Calls that differ only in their sizes and numbers."""

    def __init__(self, name: str, call: Call) -> None:
        self.name = name
        self.cases: list[_Case] = []  # the last that was used comes first
        self.graphs: dict[Any, Graph] = {}
        self.first_numbers = _numbers_of(call)
        self.refusals: dict[Any, str] = {}


def _numbers_of(call: Call) -> dict[int, str]:
    return {i: repr(leaf) for i, leaf in enumerate(call.leaves) if type(leaf) in (int, float)}


class Owner(Protocol):
    def modules_around(self) -> Modules: ...

    def trace(self, call: Call, varying: frozenset[int]) -> Trace:
        """`varying` are the leaves of the call that are numbers that vary."""

    def forget_weights(self) -> None:
        """Its relatives would keep the old ones alive until their next calls."""


class Graphs:
    def __init__(self, module: Any, options: dict[str, list[str]], owner: Owner) -> None:
        self._module, self._options, self._owner = module, options, owner
        self._signatures: dict[Any, _Signature] = {}
        self._states: dict[str, ModuleState] = {}  # by scope
        self._traces = 0

    def forget_weights(self) -> None:
        self._states = {}

    def run(self, call: Call) -> Any:
        """Raises Untraceable or Unrunnable, and has then had no effect."""
        key = call.spec, torch.get_default_dtype()
        if (signature := self._signatures.get(key)) is None:
            if len(self._signatures) == _MOST_SIGNATURES:
                raise Untraceable("its arguments keep changing in more than their sizes")
            name = _stored.name_for(key, self._owner.modules_around())
            signature = self._signatures[key] = _Signature(name, call)
        try:
            return self._run_as_before(signature, call)
        except Outdated:
            pass
        while True:
            case, state = self._find(signature, call)
            signature.cases = [case, *(other for other in signature.cases if other is not case)]
            try:
                return self._run(case, state, call, case.sizes_of(call.sizes) or [], lambda: True)
            except Outdated:
                continue

    def _run_as_before(self, signature: _Signature, call: Call) -> Any:
        """The check that nothing has changed is left until the GPU is at work."""
        for case in signature.cases:
            state = self._states.get(case.scope)
            if not state or state.digest != case.trace.state:
                continue
            if (sizes := case.sizes_of(call.sizes)) is not None:
                if state.tensors.may_hold and case.graph.is_ready_for(state.tensors):
                    return self._run(case, state, call, sizes, state.holds)
                break
        raise Outdated

    @staticmethod
    def _run(
        case: _Case, state: ModuleState, call: Call, sizes: list[int], check: Callable[[], bool]
    ) -> Any:
        try:
            if not case.graph.is_ready_for(state.tensors):
                case.graph.prepare(state.tensors)
            return case.graph.run(call, sizes, state.tensors, check)
        except DeviceError:
            raise
        except Error as error:
            raise Unrunnable(str(error), is_certain=not case.graph.is_loaded) from error

    def _state_for(self, scope: str, runs: tuple[Run, ...]) -> ModuleState:
        state = self._states.get(scope)
        if state is None:
            state = ModuleState(self._module, runs)
        elif state.catch_up():
            self._owner.forget_weights()
            close_outdated_pools()
        self._states[scope] = state
        return state

    def _holds(self, trace: Trace, scope: str, call: Call) -> bool:
        fits = function_of(trace.sizes)(call.sizes) is not None
        return fits and self._state_for(scope, trace.runs).digest == trace.state

    def _find(self, signature: _Signature, call: Call) -> tuple[_Case, ModuleState]:
        if obstacle := obstacle_among_weights(self._module):
            is_elsewhere = obstacle.startswith("tensor on")
            raise (Unrunnable if is_elsewhere else Untraceable)(f"a weight is a {obstacle}")
        for case in signature.cases:
            if self._holds(case.trace, case.scope, call):
                return case, self._states[case.scope]
        # A refusal may be for a mode or a hook, which go again.
        occasion = digest_of(
            [(m.training, *m._forward_hooks, *m._forward_pre_hooks) for m in self._module.modules()]
        )
        if occasion in signature.refusals:
            raise Untraceable(signature.refusals[occasion])
        for trace in _stored.read(signature.name):
            if self._holds(trace, digest_of(trace.runs), call):
                return self._add(signature, trace)
        try:
            trace = self._new_trace(signature, call)
        except Untraceable as error:
            error.on_confirmed = lambda reason=str(error): signature.refusals.update(
                {occasion: reason}
            )
            raise
        trace = trace._replace(state=self._state_for(digest_of(trace.runs), trace.runs).digest)
        _stored.write(signature.name, trace)
        return self._add(signature, trace)

    def _new_trace(self, signature: _Signature, call: Call) -> Trace:
        if self._traces == _MOST_TRACES:
            raise Untraceable(
                f"it has been traced {_MOST_TRACES} times, as its arguments or attributes change"
            )
        self._traces += 1
        first = signature.first_numbers
        return self._owner.trace(
            call, frozenset(i for i, n in _numbers_of(call).items() if n != first[i])
        )

    def _add(self, signature: _Signature, trace: Trace) -> tuple[_Case, ModuleState]:
        scope = digest_of(trace.runs)
        state = self._states[scope]
        key = trace.identity, state.tensors.digest
        if key not in signature.graphs:
            signature.graphs[key] = Graph(trace, self._options)
            _backend.add(GraphReport(trace.ops, parts=1))
        return _Case(function_of(trace.sizes), scope, trace, signature.graphs[key]), state
