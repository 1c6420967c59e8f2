"""What is kept of a traced call, to repeat it."""

from typing import Any, NamedTuple

from pumice._accelerate._key_values import LayerSpec
from pumice._accelerate._trees import Spec
from pumice._code import Run

Modules = list[tuple[str, str]]
"""The path and class of each, outermost first."""


class Growth(NamedTuple):
    """What a call appends to a layer of a cache."""

    layer: int | None
    """Its number among the call's objects, or None if the call makes it."""
    spec: LayerSpec


class Trace(NamedTuple):
    """Plain data, with none of the module's weights."""

    description: str
    identity: str
    """Equal for traces that compute the same, whatever sizes they were traced at."""
    ops: int
    sizes: str
    """A lambda of a call's sizes. It gives None unless they fit, and else the sizes that follow."""
    inputs: list[tuple[str, Any]]
    """Each is a "leaf" with its number and part, a "size" or a "buffer" with its name."""
    weights: dict[int, str]
    constants: dict[int, Any]
    """Both by their positions among all the inputs of the description."""
    growths: list[Growth]
    """Each has two results at the end, and three sizes at the start: count, batch and total."""
    leaves: list[tuple[str, Any]]
    """Of the results: a "tensor", "number" or "growth" by position, a "constant", a new "layer"."""
    result: Spec
    changes: list[tuple[int, Spec]]
    """The contents of those of the call's objects that it changes."""
    runs: tuple[Run, ...] = ()
    state: str = ""
    """The functions that ran, and the digest of the module's state as far as they name it."""
