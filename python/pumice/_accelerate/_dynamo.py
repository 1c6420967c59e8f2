"""Takes the calls that cannot be exported, through the backend of `torch.compile`."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException, Unsupported

from pumice.backend import _backend

_FAILURES = (TorchDynamoException, FailOnRecompileLimitHit)
_SETTINGS = {
    "allow_unspec_int_on_nn_module": True,  # such as a count of calls
    "recompile_limit": 32,
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later would never run
    "specialize_float": True,  # or floats would be float64 tensors, which only the CPU has
}


def _compiled(forward: Callable[..., Any], options: Any, is_whole: bool) -> Any:
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    # Dynamo keeps its graphs, and its giving up, with the code, which all of a class would share.
    accelerated.__code__ = accelerated.__code__.replace()
    accelerated.__wrapped__ = forward  # type: ignore[attr-defined]
    settings = {"backend": _backend, "options": options or None, "dynamic": True}
    compiled = torch.compile(accelerated, fullgraph=is_whole, **settings)
    return torch._dynamo.config.patch(_SETTINGS)(compiled)


class DynamoRoute:
    """It tries one whole graph, then graphs with Python between them, and then PyTorch alone."""

    def __init__(self, forward: Callable[..., Any], options: dict[str, list[str]]) -> None:
        self._forward = forward
        self._is_gpu_only = options.get("compute_units") == ["gpu_only"]
        self._whole, self._broken = (_compiled(forward, options, each) for each in (True, False))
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
