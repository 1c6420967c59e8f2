"""Times whole pipelines beside eager PyTorch, which no CUDA graph can hold, and checks both.

docs/performance.md describes the method. Exits with 1 if any result of Pumice is wrong.
"""

import argparse
import copy
import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from against_pytorch import error_of
from pipelines import PIPELINES, expert_layer
from torch.utils._pytree import tree_map
from torchvision.ops import box_iou

import pumice
from pumice.report.timing import median_ms

PEER = "cuda" if torch.cuda.is_available() else "cpu"
# In 16 bits, a near tie may go the other way. What it decides is then unlike float32's.
MOST_UNLIKE = {"model": 0.02, "fp16": 0.15}
TOLERANCES = {"model": 1e-4, "fp16": 1e-2}
REPEATS = 8


def unlike_boxes(found: Any, expected: Any) -> float:
    """The share of the expected boxes that no box matches in place, label and score."""
    alike = box_iou(expected["boxes"], found["boxes"].float()) > 0.95
    alike &= expected["labels"][:, None] == found["labels"]
    alike &= (expected["scores"][:, None] - found["scores"]).abs() < 0.02
    return 1 - float(alike.any(1).sum() / max(alike.shape))


def unlike_rows(rows: Any, expected: Any, tolerance: float) -> float:
    errors = (rows.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    return 1 - float((errors <= tolerance).float().mean())


def judge(name: str, results: Any, expected: Any, precision: str) -> tuple[bool, str]:
    if name == "detector":
        share = unlike_boxes(results, expected)
        return share <= MOST_UNLIKE[precision], f"{share:.0%} of {len(expected['boxes'])} unlike"
    if name == "experts":
        share = unlike_rows(results[0], expected[0], TOLERANCES[precision])
        return share <= MOST_UNLIKE[precision], f"{share:.0%} of the tokens unlike"
    error = error_of(results, expected)
    return error <= TOLERANCES[precision], f"error {error:.1e}"


def in_eager(module: Any, dtype: torch.dtype) -> Callable[..., Any]:
    module = copy.deepcopy(module).to(PEER, dtype)
    return lambda *inputs: tree_map(torch.Tensor.cpu, module(*(x.to(PEER) for x in inputs)))


def time_of(model: Callable[..., Any], inputs: tuple[Any, ...], seconds: float) -> float:
    """Inputs change from call to call, so that sizes from data do too."""
    calls = [[x.roll(7 * shift, -1) for x in inputs] for shift in range(50)]
    for call in calls:
        model(*call)
    turns = itertools.cycle(calls)
    return median_ms(lambda: model(*next(turns)), seconds)


def measure(name: str, settings: argparse.Namespace) -> bool:
    torch.manual_seed(0)
    module, inputs = PIPELINES[name]()
    # The peer is timed with TF32 convolutions, as by default, but the reference must do without.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = in_eager(module, torch.float32)(*inputs)
    correct = True
    for precision in settings.precisions:
        options = {"precision": precision, "compute_units": "gpu_only", "device": settings.device}
        model = pumice.compile(module, inputs, **options)
        calls: dict[str, Callable[..., Any]] = {"Pumice": model}
        for dtype in [torch.float16, torch.bfloat16] if precision == "fp16" else [torch.float32]:
            if dtype != torch.bfloat16 or name == "experts":  # whose fast kernels need it
                calls[f"eager, {dtype}"] = in_eager(module, dtype)
        print(f"{name}, {precision}, on {model.device}")
        times = {label: time_of(call, inputs, settings.seconds) for label, call in calls.items()}
        for label, call in calls.items():
            is_right, verdict = judge(name, call(*inputs), expected, precision)
            if label != "Pumice":
                verdict += f"  ours/theirs {times['Pumice'] / times[label]:.2f}"
            elif not is_right:
                correct, verdict = False, verdict + "  WRONG"
            print(f"  {label:24}{times[label]:8.3f} ms  {verdict}", flush=True)
    return correct


class Repeated(torch.nn.Module):  # type: ignore[misc]
    """A layer several times over, as in a model, so that the cost of a call is shared."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Any) -> Any:
        result = self.layer(x)
        for _ in range(REPEATS - 1):
            result = self.layer(x + result / 1000)
        return result


def measure_sparsity(settings: argparse.Namespace) -> bool:
    """A layer with 4 of its 64 experts, over the same with all, on tensors that stay there."""
    torch.manual_seed(0)
    module, example = Repeated(expert_layer()), torch.randn(1, 128, 2048)
    times: dict[int, list[float]] = {1: [], 16: [], 128: [], 512: [], 2048: []}
    options = {"precision": "fp16", "compute_units": "gpu_only", "device": settings.device}
    correct = True
    for module.layer.gate.top_k in (4, 64):
        shapes = ({1: torch.export.Dim.DYNAMIC},)
        model = pumice.compile(module, (example,), dynamic_shapes=shapes, **options)
        peer = copy.deepcopy(module).to(PEER)
        for tokens, both in times.items():
            x = torch.randn(1, tokens, 2048)
            correct &= unlike_rows(model(x), peer(x.to(PEER)).cpu(), 1e-2) <= MOST_UNLIKE["fp16"]
            call = functools.partial(model.on_device, model.to_device(x))
            both.append(median_ms(call, settings.seconds / 4) / REPEATS)
    print(f"a layer of 64 experts, fp16, on {model.device}{'' if correct else '  WRONG'}")
    for tokens, (few, every) in times.items():
        print(f"  {tokens:5} tokens {few:8.3f} ms with 4 {every:8.3f} with all  {few / every:.2f}")
    return correct


def main() -> int:
    parts = [*PIPELINES, "sparsity"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--precisions", nargs="+", choices=TOLERANCES, default=[*TOLERANCES])
    parser.add_argument("--device", help="a Vulkan device's index or name")
    parser.add_argument("--seconds", type=float, default=1.0, help="of timing, for each figure")
    settings = parser.parse_args()
    with torch.no_grad():
        results = [
            measure_sparsity(settings) if part == "sparsity" else measure(part, settings)
            for part in settings.parts
        ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
