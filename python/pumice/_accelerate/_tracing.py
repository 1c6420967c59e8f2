"""Exports one call of a module, with as many of its sizes free as it allows."""

import contextlib
import io
import logging
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from pumice import _core
from pumice._accelerate._conversion import PREFIX, Converter
from pumice._accelerate._inputs import Call, Freedom, Inputs
from pumice._accelerate._key_values import Traced
from pumice._accelerate._outcome import Outcome
from pumice._accelerate._symbolic import Observations, Shadows, with_open_sizes
from pumice._accelerate._trace import Modules, Trace
from pumice._accelerate._trees import Builder, Opaque, Spec, Untraceable, contents_of
from pumice._code import Scope, current_scope
from pumice._compile import decompose_what_is_lacking
from pumice._core import Error
from pumice._export import trace as export
from pumice._second_call import Arguments
from pumice.backend._sizes import function_of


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
        self.first: Outcome | None = None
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
        outcome = Outcome(result, builder.objects, holders)
        if self.observations.errors:
            raise Untraceable(
                f"it catches an error of tracing: {_first_line(self.observations.errors[0])}"
            )
        if builder.uses_of_opaque:
            raise Untraceable(builder.uses_of_opaque[0])
        self.first = self.first or outcome
        return outcome.outputs


class _Flat(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, module: Any, recorder: _Recorder) -> None:
        super().__init__()
        self.add_module(PREFIX, module)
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
    converter = Converter(inputs, recorder.first, around, [*dict.fromkeys(observations.conditions)])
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
    return text.replace(f"self.{PREFIX}.", "self.")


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
