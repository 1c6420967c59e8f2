"""The parts that call a driver or PyTorch. Each runs in a worker, and yields what it learns."""

import functools
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import pumice
from pumice.report._models import MODELS
from pumice.report.timing import in_cuda_graph, in_eager, median_ms
from pumice.sweep._blocks import randomize
from pumice.sweep._runs import save
from pumice.sweep._worker import open_device
from pumice.sweep.comparison import FLOAT_TOLERANCE, HALF_TOLERANCE, MODEL_ELEMENT_FACTOR, compare

Fields = dict[str, Any]
_TIMING_SECONDS = 1.0
_TOLERANCES = {"fp16": HALF_TOLERANCE, "model": FLOAT_TOLERANCE}


def chosen_device(folder: Path, device: str | None) -> Iterator[Fields]:
    yield {"device": open_device(device, folder)}


def benchmark(folder: Path, device: str | None, name: str) -> Iterator[Fields]:
    """Yields each timing twice: when it starts, with no figures, and when it is done."""
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    module, inputs = MODELS[name]()
    randomize(module.eval())
    for key, tensor in module.state_dict().items():
        if key.endswith(("bias", "running_mean")):
            tensor *= 0.1  # Or a deep model's result would hardly depend on its first layers.
    expected = tree_leaves(module(*inputs))
    save(torch.export.export(module, inputs), folder / "model.pt2")
    # Pumice goes first, so that a crash of PyTorch costs none of its figures.
    for precision in _TOLERANCES:
        timing = {"engine": "pumice", "precision": precision}
        yield timing
        yield timing | _time_pumice(folder / "model.pt2", device, precision, inputs, expected)
    for engine, where, precision, make in _peers():
        timing = {"engine": engine, "precision": precision, "device": where}
        yield timing
        try:
            timing |= _checked_time(make(module, inputs, precision == "fp16"), precision, expected)
        except Exception as error:
            timing["failure"] = f"{type(error).__name__}: {error}"
        yield timing


def _checked_time(call: Callable[[], Any], precision: str, expected: list[Any]) -> Fields:
    """The results are checked before the timing and after it. Wrong ones are given no time."""

    def differences() -> list[Any]:
        pairs = zip(tree_leaves(call()), expected, strict=True)
        tolerance = _TOLERANCES[precision]
        return [compare(torch.as_tensor(a), b, tolerance, MODEL_ELEMENT_FACTOR) for a, b in pairs]

    found = differences()
    milliseconds = median_ms(call, _TIMING_SECONDS)
    found += differences()
    error = max(each.error for each in found)
    if fault := next((each.fault for each in found if each.fault), ""):
        return {"failure": f"wrong result: {fault}"}
    return {"median_ms": milliseconds, "error": error}


def _time_pumice(
    path: Path, device: str | None, precision: str, inputs: tuple[Any, ...], expected: list[Any]
) -> Fields:
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        start = time.perf_counter()
        try:
            model = pumice.load(path, device=device, precision=precision)
            fields: Fields = {
                "device": model.device,
                "load_ms": 1e3 * (time.perf_counter() - start),
            }
            call = functools.partial(model, *(x.numpy() for x in inputs))
            fields |= _checked_time(call, precision, expected)
        except pumice.DeviceError:
            raise
        except pumice.Error as error:
            return {"failure": str(error)}
    plan = model.plan().to_dict()
    fields |= {"plan": plan["summary"], "variants": sorted({k["variant"] for k in plan["kernels"]})}
    faults = [f"warning: {warning.message}" for warning in warned]
    faults += [f"{op['op']} ran on the CPU" for op in plan["ops"] if op["unit"] == "cpu"][:1]
    return {"failure": "\n".join(faults)} | fields if faults else fields


def _peers() -> Iterator[tuple[str, str, str, Callable[..., Any]]]:
    """The ways in which this machine's PyTorch runs a model: engine, device, precision, maker."""
    cores = f"cpu, {torch.get_num_threads()} threads"
    yield "pytorch eager", cores, "model", functools.partial(in_eager, device="cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return
    # TF32 would not meet the tolerance that Pumice is held to in float32.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    is_cuda = accelerator.type == "cuda"  # which ROCm is too
    where = torch.cuda.get_device_name() if is_cuda else accelerator.type
    for precision in _TOLERANCES:
        yield "pytorch eager", where, precision, functools.partial(in_eager, device=accelerator)
    for precision in _TOLERANCES if is_cuda else ():
        graph = functools.partial(in_cuda_graph, compiled=False)
        yield "pytorch cuda graph", where, precision, graph
