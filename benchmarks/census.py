"""Times and checks each family of ops at a large size, in wide, tall and square shapes.

The peer is eager PyTorch in a CUDA graph, and the slowest against it come first.
docs/performance.md describes the method. Exits with 1 if any result of Pumice is wrong.
"""

import argparse
import copy
import fnmatch
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import pumice
from pumice.report.timing import in_cuda_graph, median_ms
from pumice.sweep.comparison import compare, tolerance_of

Shape = tuple[int, ...]
Shapes = dict[str, Shape]


def shuffled(x: Any, count: int, below: int) -> Any:
    return torch.arange(count, device=x.device) * 7919 % below


def add_into_bins(x: Any) -> Any:
    return x.new_zeros(len(x), 8).index_add(1, shuffled(x, x.shape[1], 8), x.abs())


def warp(x: Any) -> Any:
    """Its positions are exact in any dtype."""
    steps = torch.arange(-64, 64, device=x.device, dtype=x.dtype) / 64
    grid = torch.stack(torch.meshgrid(steps, steps, indexing="ij"), -1)
    return F.grid_sample(x, grid[None], align_corners=False)


def many_small_products(x: Any) -> Any:
    blocks = x[:, : x.shape[1] // 16 * 16].reshape(-1, 4, 4)
    return blocks @ blocks.mT


MATRICES: Shapes = {"wide": (4, 1_000_003), "tall": (250_001, 16), "square": (2048, 2048)}
ON_MATRICES: dict[str, Callable[..., Any]] = {
    "gelu": F.gelu,
    "transpose": lambda x: x.t().contiguous(),
    "cat": lambda x: torch.cat([x, -x], 1),
    "sum of rows": lambda x: x.abs().sum(1),
    "sum of columns": lambda x: x.abs().sum(0),
    "std of all": torch.std,
    "argmax": lambda x: x.argmax(1),
    "softmax": lambda x: x.softmax(1),
    "softmax of columns": lambda x: x.softmax(0),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "cumsum": lambda x: x.cumsum(1),
    "cumsum of columns": lambda x: x.cumsum(0),
    "logcumsumexp": lambda x: x.logcumsumexp(1),
    "sort": lambda x: x.sort(1).values,
    "topk": lambda x: x.topk(10, 1).values,
    "median": lambda x: x.median(1).values,
    "bucketize": lambda x: torch.bucketize(x, torch.arange(-512, 512, device=x.device) / 128),
    "gram matrix": lambda x: x @ x.t() if len(x) <= x.shape[1] else x.t() @ x,
    "product with a vector": lambda x: x @ x[0],
    "a vector's product": lambda x: x[:, 0] @ x,
    "many small products": many_small_products,
    "distances": lambda x: torch.cdist(x, x[:4] + 1),
    "cummax": lambda x: x.cummax(1).values,
    "sort of columns": lambda x: x.sort(0).values,
    "flip and roll": lambda x: x.flip(1).roll(3, 0),
    "index_select": lambda x: x[shuffled(x, len(x), len(x))],
    "gather": lambda x: x.gather(1, shuffled(x, x.shape[1], x.shape[1]).expand_as(x)),
    "scatter": lambda x: x.index_copy(1, shuffled(x, x.shape[1], x.shape[1]), -x),
    "index_add": add_into_bins,
    "cross_entropy": lambda x: F.cross_entropy(x, shuffled(x, len(x), x.shape[1])),
}
PICTURES: Shapes = {
    "wide": (1, 3, 1024, 1280),
    "tall": (1, 1024, 64, 64),
    "square": (1, 64, 256, 256),
}
ON_PICTURES: dict[str, Callable[..., Any]] = {
    "instance_norm": F.instance_norm,
    "group_norm": lambda x: F.group_norm(x, min(x.shape[1], 32)),
    "global pool": lambda x: F.adaptive_avg_pool2d(x.abs(), 1),
    "max_pool2d": lambda x: F.max_pool2d(x, 3, 2, 1),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "reflection pad": lambda x: F.pad(x, (3, 3, 3, 3), "reflect"),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    "bicubic": lambda x: F.interpolate(x, scale_factor=0.75, mode="bicubic"),
    "antialiasing": lambda x: F.interpolate(x, scale_factor=0.125, mode="bilinear", antialias=True),
    "grid_sample": warp,
    "uneven pool": lambda x: F.adaptive_avg_pool2d(x.abs(), 7),
    "wide pool": lambda x: F.avg_pool2d(x.abs(), 15, 1, 7),
    "unfold and fold": lambda x: F.fold(F.unfold(x, 3, stride=2), x.shape[2:], 3, stride=2),
    "softmax of channels": lambda x: x.softmax(1),
}
# By the number of channels.
LAYERS: dict[str, Callable[[int], Any]] = {
    "convolution": lambda n: torch.nn.Conv2d(n, 8, 3, padding=1),
    "depthwise convolution": lambda n: torch.nn.Conv2d(n, n, 7, padding=3, groups=n),
    "transposed convolution": lambda n: torch.nn.ConvTranspose2d(n, min(n, 16), 4, 2, 1),
}


class Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    inputs: Callable[[], tuple[Any, ...]]


class Function(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Any) -> Any:
        return self.function(*inputs)


def random(shape: Shape) -> Callable[[], tuple[Any, ...]]:
    return lambda: (torch.randn(shape),)


def cases() -> Iterator[Case]:
    for shapes, functions in [(MATRICES, ON_MATRICES), (PICTURES, ON_PICTURES)]:
        for name, function in functions.items():
            for form, shape in shapes.items():
                yield Case(f"{name}, {form}", function, random(shape))
    for name, layer in LAYERS.items():
        for form, shape in PICTURES.items():
            yield Case(f"{name}, {form}", layer(shape[1]), random(shape))
    yield Case(
        "nucleus of a vocabulary",
        lambda x: x.sort(descending=True).values.softmax(-1).cumsum(-1),
        random((1, 151_936)),
    )
    yield Case("topk of a vocabulary", lambda x: x.topk(50).values, random((1, 151_936)))
    yield Case(
        "searchsorted",
        torch.searchsorted,
        lambda: (torch.randn(200_000).sort().values, torch.randn(200_000)),
    )
    yield Case("histc", lambda x: x.mul(128).floor().histc(1024, -512, 512), random((4_000_000,)))
    yield Case("cumsum of one row", lambda x: x.cumsum(0), random((4_000_000,)))
    yield Case("mean and std of a picture", lambda x: (x.mean(), x.std()), random((3, 2160, 3840)))


def measure(case: Case, settings: argparse.Namespace) -> tuple[float, str, bool]:
    """Our time over the peer's, a row of the table, and whether our results are right."""
    torch.manual_seed(0)
    module, inputs = Function(case.function).eval(), case.inputs()
    model = pumice.compile(module, inputs, compute_units="gpu_only", device=settings.device)
    call = functools.partial(model, *(x.numpy() for x in inputs))
    ours = median_ms(call, settings.seconds)
    # In float64, since PyTorch's own long sums would miss the tolerance.
    expected = copy.deepcopy(module).double()(*(x.double() for x in inputs))
    faults = []
    for result, reference in zip(tree_leaves(call()), tree_leaves(expected), strict=True):
        result = torch.as_tensor(result)
        faults.append(compare(result, reference.to(result.dtype), tolerance_of(result.dtype)).fault)
    if torch.cuda.is_available():
        peer = in_cuda_graph(module, inputs, half=False, compiled=False)
    else:
        peer = functools.partial(module, *inputs)
    theirs = median_ms(peer, settings.seconds)
    fault = "".join(f" WRONG: {fault}" for fault in faults if fault)
    dispatches = model.plan().to_dict()["summary"]["dispatches"]
    row = f"| {case.name} | {ours:.3f} | {theirs:.3f} | {ours / theirs:.2f} | {dispatches} |{fault}"
    return ours / theirs, row, not fault


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="globs on the cases' names")
    parser.add_argument("--device", help="a Vulkan device's index or name")
    parser.add_argument("--seconds", type=float, default=0.2, help="of timing, for each figure")
    settings = parser.parse_args()
    chosen = [c for c in cases() if any(fnmatch.fnmatch(c.name, p) for p in settings.patterns)]
    if not chosen:
        parser.error(f"no case matches. They are: {'; '.join(case.name for case in cases())}")
    torch.backends.cudnn.allow_tf32 = False  # It would miss the tolerance.
    results = []
    with torch.no_grad():
        for case in chosen:
            results.append(measure(case, settings))
            print(results[-1][1], file=sys.stderr)
    peer = "CUDA graph" if torch.cuda.is_available() else "PyTorch on the CPU"
    print(f"| Case | Pumice, ms | {peer} | Ratio | Dispatches |\n|---|--:|--:|--:|--:|")
    for _, row, _ in sorted(results, reverse=True):
        print(row)
    return 0 if all(is_right for _, _, is_right in results) else 1


if __name__ == "__main__":
    sys.exit(main())
