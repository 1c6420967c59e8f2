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


@contextlib.contextmanager
def traceable_functions() -> Iterator[None]:
    """torchvision's `batched_nms` branches on the number of boxes, which depends on data."""
    boxes = sys.modules.get("torchvision.ops.boxes")
    if boxes is None:
        yield
        return
    # The code is exchanged, since models import the function under names of their own.
    own, boxes.batched_nms.__code__ = boxes.batched_nms.__code__, _batched_nms.__code__
    try:
        yield
    finally:
        boxes.batched_nms.__code__ = own
