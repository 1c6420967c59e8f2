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


def _decode(self: Any, rel_codes: Any, boxes: Any) -> Any:
    import torch

    return self.decode_single(rel_codes.flatten(1), torch.cat(boxes)).unflatten(1, (-1, 4))


def _length(sized: Any) -> Any:
    """The built-in `len` must give a plain number."""
    return sized.shape[0] if hasattr(sized, "shape") else len(sized)


@contextlib.contextmanager
def traceable_functions() -> Iterator[None]:
    """torchvision's detectors ask for the number of boxes, which depends on data."""
    with contextlib.ExitStack() as undo:

        def exchange(function: Any, other: Any) -> None:
            # Of the code, since models import a function under names of their own.
            undo.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = other.__code__

        if boxes := sys.modules.get("torchvision.ops.boxes"):
            exchange(boxes.batched_nms, _batched_nms)
        if detection := sys.modules.get("torchvision.models.detection._utils"):
            exchange(detection.BoxCoder.decode, _decode)
        if (poolers := sys.modules.get("torchvision.ops.poolers")) and "len" not in vars(poolers):
            undo.callback(vars(poolers).pop, "len")
            vars(poolers)["len"] = _length
        yield
