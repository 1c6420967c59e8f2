"""What "matches PyTorch" means: docs/accuracy.md."""

import math
from typing import NamedTuple

import numpy as np
import torch

FLOAT_TOLERANCE = 1e-4
HALF_TOLERANCE = 1e-2
BFLOAT16_TOLERANCE = 8 * HALF_TOLERANCE  # It has three bits fewer.
# An element may be off by this many tolerances of its own size plus the typical size. Rounding
# noise that only just meets the norm's bound peaks at 6 of them in a billion elements.
ELEMENT_FACTOR = 8
MODEL_ELEMENT_FACTOR = 32  # for whole models, as in `pumice check`
_SMALLEST_NORM = 1e-6


class Difference(NamedTuple):
    """How far a result is from its reference."""

    error: float = 0
    """The norm of the difference over that of the reference."""
    element_error: float = 0
    """The greatest difference of an element, over its size plus the typical size."""
    fault: str = ""
    """What is wrong, in words. Empty if they match."""


def tolerance_of(dtype: torch.dtype) -> float:
    return HALF_TOLERANCE if dtype.itemsize == 2 else FLOAT_TOLERANCE


def compare(
    ours: torch.Tensor,
    expected: torch.Tensor,
    tolerance: float,
    element_factor: float = ELEMENT_FACTOR,
) -> Difference:
    """Compares shapes and values. `expected` may be in a wider dtype."""
    if ours.shape != expected.shape:
        return Difference(fault=f"the shape is {list(ours.shape)}, not {list(expected.shape)}")
    if expected.is_complex():
        ours, expected = (torch.view_as_real(x.resolve_conj()) for x in (ours, expected))
    if not expected.is_floating_point():
        return Difference(fault=_describe(ours != expected, "differ", ours, expected))
    ours, expected = ours.detach().double(), expected.detach().double()
    count = expected.numel()
    if not (ours.sum() + expected.sum()).isfinite():
        finite = ours.isfinite() & expected.isfinite()
        unequal = ~finite & (ours != expected) & ~(ours.isnan() & expected.isnan())
        if fault := _describe(unequal, "are NaN or infinite on one side only", ours, expected):
            return Difference(fault=fault)
        ours, expected, count = ours.where(finite, 0), expected.where(finite, 0), int(finite.sum())
    if count == 0:
        return Difference()

    distance = (ours - expected).abs_()
    norm = max(float(expected.norm()), _SMALLEST_NORM)
    error = float(distance.norm()) / norm
    distance /= expected.abs().add_(norm / math.sqrt(count))
    element_error = float(distance.max())
    faults = [] if error <= tolerance else [f"the error is {error:.3g}, above {tolerance:g}"]
    if element_error > element_factor * tolerance:
        far = distance > element_factor * tolerance
        faults.append(_describe(far, "are far off", ours, expected))
    return Difference(error, element_error, "; ".join(faults))


def _describe(wrong: torch.Tensor, how: str, ours: torch.Tensor, expected: torch.Tensor) -> str:
    if not wrong.any():
        return ""
    first = [int(i) for i in np.unravel_index(wrong.numpy().argmax(), wrong.shape)]
    style = ".7g" if expected.is_floating_point() else ""
    got, wanted = (format(x[tuple(first)].item(), style) for x in (ours, expected))
    return (
        f"{int(wrong.sum())} of {wrong.numel()} values {how}: "
        f"the first, at {first}, is {got}, not {wanted}"
    )
