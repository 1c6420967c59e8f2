"""Takes the calls that cannot be exported, through the backend of `torch.compile`."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException, Unsupported

from pumice.backend import _backend

# For each function, which all of a library's models may have in common.
_MOST_GRAPHS = 32
_FAILURES = (TorchDynamoException, FailOnRecompileLimitHit)


class DynamoRoute:
    """It tries one whole graph, then graphs with Python between them, and then PyTorch alone."""

    def __init__(self, forward: Callable[..., Any], options: dict[str, list[str]]) -> None:
        self._forward = forward
        self._is_gpu_only = options.get("compute_units") == ["gpu_only"]
        # Symbolic floats would be float64 tensors, which only the CPU has.
        configured = torch._dynamo.config.patch(specialize_float=True, recompile_limit=_MOST_GRAPHS)
        settings = {"backend": _backend, "options": options or None, "dynamic": True}
        self._whole, self._broken = (
            configured(torch.compile(forward, fullgraph=is_whole, **settings))
            for is_whole in (True, False)
        )
        self._stages: dict[Any, int] = {}

    def __call__(self, key: Any, leave: Callable[..., None], args: Any, kwargs: Any) -> Any:
        """`leave` is told if more than the ops that the backend reports stays in PyTorch."""
        stage = self._stages.get(key, 0)
        if stage == 0:
            try:
                return self._whole(*args, **kwargs)
            except _FAILURES as failure:
                # For a bad input, PyTorch raises what the caller expects of it.
                if self._is_gpu_only and not isinstance(failure, Unsupported):
                    self._forward(*args, **kwargs)
                if self._is_gpu_only:
                    leave()
        if stage <= 1:
            try:
                result = self._broken(*args, **kwargs)
            except _FAILURES:
                pass
            else:
                self._stages[key] = 1
                leave(", so its Python runs between graphs")
                return result
        result = self._forward(*args, **kwargs)
        self._stages[key] = 2
        leave()
        return result
