"""The backend of `torch.compile(model, backend="pumice")`, which PyTorch finds by itself.

`options={...}` takes those of `pumice.load`. `report()` says what stayed in PyTorch, here and
under `pumice.accelerate`.
"""

import logging
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch.aot_autograd import make_boxed_func

from pumice import _core
from pumice._assertions import keeping_assertions
from pumice._core import Error
from pumice._model import Option, _option_texts
from pumice._warn import callers, warn
from pumice.backend._modules import compiled_modules, names_modules, unmatched_entries
from pumice.backend._report import GraphReport, Report
from pumice.backend._split import split

__all__ = ["Report", "report"]


def report() -> Report:
    """Which ops stay in PyTorch, in the graphs compiled since `torch.compiler.reset()`."""
    return Report(_backend.graphs)


def _needs_gradients(module: Any) -> bool:
    computed = (node for node in module.graph.nodes if node.op != "placeholder")
    values = torch.utils._pytree.tree_leaves([node.meta.get("example_value") for node in computed])
    return any(isinstance(value, torch.Tensor) and value.grad_fn is not None for value in values)


def _decompositions() -> dict[Any, Any]:
    """PyTorch's own and those of custom ops, for the ops that Pumice lacks."""
    registered = torch._decomp.decomposition_table.items()
    custom = {op: rule for op, rule in registered if op.namespace not in ("aten", "prims")}
    known = {**torch._decomp.core_aten_decompositions(), **custom}
    return {op: rule for op, rule in known.items() if not _core.has_operator(str(op))}


def _weight_positions() -> set[int]:
    """Of the inputs that are parameters or buffers, and that the graph does not write to."""
    traced = torch._guards.TracingContext.get().fw_metadata
    return set(traced.static_input_indices) - set(traced.mutated_inp_runtime_indices)


def _skipped_layers() -> list[str]:
    """Dynamo runs these in PyTorch, and shows a backend nothing of them."""
    return [
        f"  {path} ({type(module).__name__}): Dynamo skips it; pumice.compile takes it"
        for module, path in compiled_modules().items()
        if isinstance(module, torch.nn.RNNBase) and not torch._dynamo.config.allow_rnn
    ]


def _refusing(left: list[str]) -> Callable[..., Any]:
    """Dynamo would wrap an error that is raised while compiling, and can be set to swallow it."""

    def refuse(*_: Any) -> Any:
        raise Error(
            "\n".join(["compute_units is gpu_only, but these would stay in PyTorch:", *left])
        )

    return refuse


class _Backend:
    __name__ = "pumice"

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.graphs: list[GraphReport] = []
        self._unmatched: set[str] = set()
        self._is_gpu_only: dict[CodeType, bool] = {}
        self._warned: weakref.WeakSet[Any] = weakref.WeakSet()

    def add(self, entry: GraphReport) -> None:
        """For `accelerate`, unless it is there."""
        # `torch.compiler.reset` reaches only the backends that it knows of.
        torch._dynamo.eval_frame.cached_backends.setdefault(id(self), self)
        if not any(entry is known for known in self.graphs):
            self.graphs.append(entry)

    def __call__(
        self,
        module: Any,
        examples: list[Any],
        *,
        mode: str | None = None,  # Inductor's modes mean nothing here.
        options: dict[str, Option] | None = None,
    ) -> Callable[..., Any]:
        texts = _option_texts(options or {})
        _core.check_options(texts)
        is_gpu_only = texts.get("compute_units") == ["gpu_only"]
        code, first = InstructionTranslator.current_tx().f_code, len(self.graphs)
        self._is_gpu_only[code] = is_gpu_only
        if names_modules(texts):
            self._warn_of_unmatched(texts)

        def for_training(graph: Any, _: list[Any]) -> Any:
            self._leave_in_pytorch(graph, is_gpu_only)
            return make_boxed_func(graph)

        def for_inference(graph: Any, _: list[Any]) -> Any:
            entry = GraphReport()
            self.graphs.append(entry)
            split(graph, _weight_positions(), options or {}, entry, code)
            if entry.left and not is_gpu_only:
                warn(f"some ops stay in PyTorch:\n{entry.describe_left()}")
            return make_boxed_func(graph)

        if _needs_gradients(module):
            self._leave_in_pytorch(module, is_gpu_only)
            compiled: Callable[..., Any] = module.forward
        else:
            # This makes the graph functional, and afterwards restores its writes and aliases.
            compiled = aot_autograd(
                inference_compiler=for_inference,
                fw_compiler=for_training,
                bw_compiler=lambda graph, _: make_boxed_func(graph),
                decompositions=_decompositions() | keeping_assertions(),
            )(module, examples)
        if is_gpu_only:
            left = [entry.describe_left() for entry in self.graphs[first:] if entry.left]
            if left := left + _skipped_layers():
                return _refusing(left)
        return compiled

    def filter(self, record: logging.LogRecord) -> bool:
        """Only Dynamo's log tells that it will run a function in PyTorch from now on."""
        if str(record.msg).startswith("torch._dynamo hit config."):
            compiling = (frame for frame in callers() if frame.f_code.co_name == record.funcName)
            variables = next(compiling).f_locals
            if variables.get("code") in self._is_gpu_only and not variables.get("one_graph"):
                self._note_limit(variables["code"])
        return True

    def _note_limit(self, code: CodeType) -> None:
        reason = (
            "Dynamo has compiled it as often as it will, so calls that fit none of those graphs "
            "run in PyTorch"
        )
        if self._is_gpu_only[code]:
            _refusing([f"  {code.co_name}: {reason}"])()
        left = {"name": code.co_name, "op": code.co_name, "module_path": "", "reason": reason}
        self.graphs.append(GraphReport(left=[left]))
        warn(f"{code.co_name}: {reason}")

    def _warn_of_unmatched(self, options: dict[str, list[str]]) -> None:
        for note in unmatched_entries(options, compiled_modules()):
            if note not in self._unmatched:
                self._unmatched.add(note)
                warn(note)

    def _leave_in_pytorch(self, module: Any, is_gpu_only: bool) -> None:
        entry = GraphReport()
        for node in module.graph.nodes:
            if node.op.startswith("call"):
                entry.leave(node, "the call needs gradients")
        self.graphs.append(entry)
        if is_gpu_only:
            return
        # One warning for each compiled model, however many graphs it breaks into.
        owners = [
            frame.f_locals["self"]
            for frame in callers()
            if frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"
            and "self" in frame.f_locals
        ]
        owner = owners[-1] if owners else self
        if owner not in self._warned:
            self._warned.add(owner)
            warn(
                "this call needs gradients, so it runs in PyTorch. "
                "For Pumice to run it, call the model under torch.no_grad()"
            )


_backend = _Backend()
logging.getLogger("torch._dynamo.convert_frame").addFilter(_backend)
