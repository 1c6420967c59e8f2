"""Keeps on the device the inputs that a loop repeats, such as a prompt's embedding."""

import weakref
from typing import Any

import torch

from pumice import _core
from pumice._model import _Loaded

_FEWEST_BYTES = 32 << 10


def _checksum(tensor: Any) -> int:
    return _core.checksum(tensor.view(-1).view(torch.uint8))


class SteadyInputs:
    """A call starts on the guess that they are unchanged, and `confirm` reads them meanwhile."""

    def __init__(self, loaded: _Loaded) -> None:
        self._loaded = loaded
        self._previous: dict[int, weakref.ref[Any]] = {}
        self._kept: dict[int, tuple[_core.Kept, tuple[Any, int]]] = {}
        self._unsteady = set(loaded.mutated)
        self._guessed: list[tuple[int, Any]] = []

    def substitute(self, inputs: list[Any]) -> bool:
        """Says whether any of `inputs` now lies on the device."""
        tensors = {i: x for i, x in enumerate(inputs) if type(x) is torch.Tensor}
        repeated = [
            i for i, x in tensors.items() if i in self._previous and self._previous[i]() is x
        ]
        self._previous = {i: weakref.ref(x) for i, x in tensors.items()}
        if len(repeated) == len(tensors) and not self._kept:
            return False  # It is no loop, only the same call again.
        self._kept = {i: self._kept[i] for i in repeated if i in self._kept}
        self._guessed = [(i, inputs[i]) for i in self._kept]
        for i in repeated:
            x = inputs[i]
            is_worthy = x.nbytes >= _FEWEST_BYTES and x.is_contiguous() and i not in self._unsteady
            if is_worthy and i not in self._kept:
                self._kept[i] = self._loaded.session.to_device(x), (x.shape, _checksum(x))
        for i, (kept, _) in self._kept.items():
            inputs[i] = kept
        return bool(self._kept)

    def confirm(self) -> bool:
        guessed, self._guessed = self._guessed, []
        changed = [
            i
            for i, x in guessed
            if not x.is_contiguous() or self._kept[i][1] != (x.shape, _checksum(x))
        ]
        for i in changed:
            self._unsteady.add(i)
            del self._kept[i]
        return not changed
