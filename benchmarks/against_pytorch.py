"""Times Pumice and PyTorch side by side, from host input to host output, and checks both.

docs/performance.md describes the method. Exits with 1 if any result of Pumice is wrong.
"""

import argparse
import functools
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from models import MODELS, REFERENCE_MODELS
from torch.utils._pytree import tree_leaves
from zoo import ZOO

import pumice
from pumice.report.timing import in_cuda_graph, median_ms


def error_of(results: Any, expected: Any) -> float:
    pairs = zip(tree_leaves(results), tree_leaves(expected), strict=True)
    errors = [(torch.as_tensor(a).float() - b).norm() / b.norm().clamp(min=1e-6) for a, b in pairs]
    return float(torch.stack(errors).max())


def profile_without(feature: str, device: str, folder: Path) -> Path:
    profile = next(entry for entry in pumice.devices() if entry["name"] == device)
    profile["features"][feature] = False
    path = folder / "target.json"
    path.write_text(json.dumps(profile))
    return path


def measure(name: str, settings: argparse.Namespace, folder: Path) -> bool:
    torch.manual_seed(0)
    module, inputs = (MODELS | ZOO)[name](settings.batch)
    expected = module(*inputs)
    path = folder / f"{name}_b{settings.batch}.pt2"
    torch.export.save(torch.export.export(module, inputs), path)
    arrays = [x.numpy() for x in inputs]

    correct = True
    for precision in settings.precisions:
        half = precision == "fp16"
        units = "cpu_only" if settings.device == "cpu" else "gpu_only"
        start = time.perf_counter()
        model = pumice.load(path, precision=precision, compute_units=units, device=settings.device)
        load_seconds = time.perf_counter() - start
        peers: dict[str, Callable[[], Any]] = {}
        if settings.without:
            target = profile_without(settings.without, model.device, folder)
            plainer = pumice.load(path, precision=precision, device=settings.device, target=target)
            peers[f"without {settings.without}"] = functools.partial(plainer, *arrays)
        if settings.device == "cpu":
            peers["PyTorch eager"] = lambda: module(*inputs)
        elif torch.cuda.is_available():
            peers["PyTorch CUDA graph"] = in_cuda_graph(module, inputs, half, compiled=False)
            if settings.compile and half:
                peers["PyTorch compiled"] = in_cuda_graph(module, inputs, half, compiled=True)

        ours = median_ms(functools.partial(model, *arrays), settings.seconds)
        error = error_of(model(*arrays), expected)
        is_right = error <= (1e-2 if half else 1e-4)
        correct &= is_right
        summary = model.plan().to_dict()["summary"]
        print(
            f"{name}, batch {settings.batch}, {precision}, on {model.device}\n"
            f"  {'Pumice':24}{ours:8.3f} ms  error {error:.1e}{'' if is_right else '  WRONG'}  "
            f"({summary['dispatches']} dispatches, load {load_seconds:.2f} s, "
            f"weights {summary['weight_bytes'] / 1e6:.1f} MB, "
            f"activations {summary['activation_bytes'] / 1e6:.2f} MB "
            f"for {summary['live_activation_bytes'] / 1e6:.2f} MB live)"
        )
        for label, peer in peers.items():
            theirs = median_ms(peer, settings.seconds)
            error = error_of(peer(), expected)
            print(
                f"  {label:24}{theirs:8.3f} ms  error {error:.1e}  ours/theirs {ours / theirs:.2f}"
            )
        sys.stdout.flush()
    return correct


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS | ZOO, default=REFERENCE_MODELS)
    parser.add_argument(
        "--zoo", dest="models", action="store_const", const=[*ZOO], help="a model of each class"
    )
    parser.add_argument("--precisions", nargs="+", choices=["fp16", "model"], default=["fp16"])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--device", help="a Vulkan device's index or name, or cpu")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile in fp16")
    parser.add_argument("--without", metavar="FEATURE", help="also time Pumice with a tier off")
    parser.add_argument("--seconds", type=float, default=1.0, help="of timing, for each figure")
    parser.add_argument("--keep", type=Path, help="a folder to leave the exported models in")
    settings = parser.parse_args()
    # TF32 would not meet the tolerance that Pumice is held to in float32.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        results = [
            measure(name, settings, settings.keep or Path(scratch)) for name in settings.models
        ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
