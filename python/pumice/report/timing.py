"""How Pumice and PyTorch are timed, from host input to host output: docs/performance.md."""

import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def median_ms(call: Callable[[], Any], seconds: float) -> float:
    """The best of four windows, since a card that has been idle is slow for a while."""
    medians = []
    for _ in range(4):
        samples: list[float] = []
        deadline = time.perf_counter() + seconds / 4
        while len(samples) < 3 or time.perf_counter() < deadline:
            start = time.perf_counter()
            call()
            samples.append(time.perf_counter() - start)
        medians.append(statistics.median(samples))
    return 1e3 * min(medians)


def in_eager(module: Any, inputs: tuple[Any, ...], half: bool, device: Any) -> Any:
    """As a user would first write it."""
    dtype = torch.float16 if half else torch.float32
    module = copy.deepcopy(module).to(device, dtype)

    def call() -> list[Any]:
        moved = [x.to(device, dtype if x.is_floating_point() else None) for x in inputs]
        return [y.float().cpu() for y in tree_leaves(module(*moved))]

    return call


def in_cuda_graph(module: Any, inputs: tuple[Any, ...], half: bool, compiled: bool) -> Any:
    """One CUDA graph, copies included, between pinned tensors of the host's dtypes."""
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    rank = max([4, *(x.dim() for x in inputs)])
    module = copy.deepcopy(module).cuda().to(memory_format=layouts[rank])
    module = module.half() if half else module

    def on_device(*tensors: Any) -> list[Any]:
        tensors = tuple(x.half() if half and x.is_floating_point() else x for x in tensors)
        layout = layouts[rank]
        tensors = tuple(
            x.contiguous(memory_format=layout) if x.dim() == rank else x for x in tensors
        )
        return [y.float() for y in tree_leaves(module(*tensors))]

    if compiled:
        torch._dynamo.reset()
        on_device = torch.compile(on_device, options={"freezing": True})
    pinned = [x.pin_memory() for x in inputs]
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        for _ in range(3):
            outputs = [y.cpu().pin_memory() for y in on_device(*(x.cuda() for x in pinned))]
    with torch.cuda.graph(graph, stream=stream):
        results = on_device(*(x.cuda(non_blocking=True) for x in pinned))
        for output, result in zip(outputs, results, strict=True):
            output.copy_(result, non_blocking=True)

    def call(keep_alive: Any = (on_device, pinned)) -> list[Any]:
        graph.replay()
        torch.cuda.synchronize()
        return outputs

    return call
