"""What PyTorch would do around a call, beyond computing it: autograd, autocast and tracing."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

from pumice._arrays import DeviceArray
from pumice._core import Error


def refuse_autocast(torch: Any) -> None:
    if torch.is_autocast_enabled("cpu"):
        raise Error(
            "a Pumice model keeps its own dtypes, so it cannot follow torch.autocast. Use "
            'precision="fp16", and put this under torch.autocast("cpu", enabled=False)'
        )


def _refuse_transforms(torch: Any, tensors: Sequence[Any]) -> None:
    """Each of these would take the results for constants."""
    if torch._C._is_tracing():
        raise Error("torch.jit.trace cannot record a call of a Pumice model")
    unpack = torch.autograd.forward_ad.unpack_dual
    if any(isinstance(x, torch.Tensor) and unpack(x).tangent is not None for x in tensors):
        raise Error("Pumice computes no gradients, but an input has a tangent. Detach it")


def examine(given: Sequence[Any]) -> tuple[bool, list[Any]]:
    """Whether any input is a PyTorch tensor, and the tensors that autograd would lead back to."""
    # If PyTorch was never imported, no value can be one of its tensors.
    torch = sys.modules.get("torch")
    has_tensors, sources = False, []
    if torch is not None:
        for value in given:
            if isinstance(value, torch.Tensor):
                has_tensors = True
                if value.requires_grad:
                    sources.append(value)
            elif type(value) is DeviceArray and value._history is not None:
                sources.append(value._history)
        if has_tensors:
            refuse_autocast(torch)
            if torch._C._is_tracing() or torch.autograd.forward_ad._current_level >= 0:
                _refuse_transforms(torch, given)
        if sources and not torch.is_grad_enabled():
            sources = []
    return has_tensors, sources


def check_writable(value: Any, name: str) -> None:
    """PyTorch refuses to write to a leaf that needs gradients, or to a view of one."""
    if getattr(value, "requires_grad", False):
        base = value if value._base is None else value._base
        if value.is_leaf or base.is_leaf:
            raise Error(
                f"the model writes to its input {name}, which is a leaf that requires gradients. "
                "Pass a clone, or call the model under torch.no_grad()"
            )


@functools.cache
def _barrier() -> Any:
    import torch

    class NoGradient(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, tensor: Any, *_: Any) -> Any:
            context.mark_dirty(tensor)
            return tensor

        @staticmethod
        def backward(*_: Any) -> Any:
            raise Error(
                "backward reached a Pumice model, which computes no gradients. To treat its result "
                "as a constant, detach it or call the model under torch.no_grad(). "
                'torch.compile(module, backend="pumice") gives gradients'
            )

    return NoGradient.apply


def block_gradients(computed: list[Any], sources: list[Any]) -> None:
    """Ties what a call computed to its sources, so that backward raises and omits nothing."""
    torch = sys.modules["torch"]
    history = _barrier()(torch.empty(0), *sources)
    for value in computed:
        if isinstance(value, DeviceArray):
            value._history = history
        elif isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex()):
            _barrier()(value, history)
