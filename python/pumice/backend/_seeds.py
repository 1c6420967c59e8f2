"""Ties a graph's random numbers to PyTorch's generator."""

from collections.abc import Callable
from typing import TypeVar

import torch

from pumice._model import _Loaded

_Result = TypeVar("_Result")


def seeded(loaded: _Loaded, options: dict[str, list[str]], call: Callable[[], _Result]) -> _Result:
    """Makes the call with a seed that is drawn from PyTorch, unless an option gives one."""
    if not loaded.draws or "seed" in options:
        return call()
    generator = torch.default_generator
    before = generator.get_state()
    loaded.session.reseed(int(torch.empty((), dtype=torch.int64, device="cpu").random_()))
    try:
        return call()
    except BaseException:
        generator.set_state(before)  # The call may be made again.
        raise
