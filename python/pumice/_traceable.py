"""Forms without branches of library functions that `torch.export` cannot trace as they are."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


def _batched_nms(boxes: Any, scores: Any, idxs: Any, iou_threshold: float) -> Any:
    # Each class is moved to where it meets no other. The zero is for when there is no box.
    import torch

    corners = torch.cat([boxes.flatten().float(), torch.zeros(1, device=boxes.device)])
    offsets = idxs * (corners.max() - corners.min() + 1)
    moved = boxes + offsets[:, None]
    return torch.ops.torchvision.nms(moved, scores.to(moved.dtype), iou_threshold)


def _length(sized: Any) -> Any:
    """The built-in `len` must give a plain number."""
    return sized.shape[0] if hasattr(sized, "shape") else len(sized)


@contextlib.contextmanager
def traceable_functions() -> Iterator[None]:
    """torchvision's detectors ask for the number of boxes, which depends on data."""
    with contextlib.ExitStack() as undo:
        if boxes := sys.modules.get("torchvision.ops.boxes"):
            # The code is exchanged, since models import the function under names of their own.
            undo.callback(setattr, boxes.batched_nms, "__code__", boxes.batched_nms.__code__)
            boxes.batched_nms.__code__ = _batched_nms.__code__
        if (poolers := sys.modules.get("torchvision.ops.poolers")) and "len" not in vars(poolers):
            undo.callback(vars(poolers).pop, "len")
            vars(poolers)["len"] = _length
        yield
