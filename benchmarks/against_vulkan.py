"""Times Pumice, ncnn and IREE at batch 1, from host input to host output, and checks each.

    pip install ncnn pnnx iree-base-compiler iree-base-runtime iree-turbine
    python benchmarks/against_vulkan.py convert FOLDER
    python benchmarks/against_vulkan.py time FOLDER

Converting needs no GPU, and timing needs neither PyTorch nor the converters. Weights repeat a
short pattern, so FOLDER compresses well. Exits with 1 if Pumice fails or is wrong.
"""

import argparse
import itertools
import math
import multiprocessing
import os
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from vulkan_engines import ENGINES

MODELS = ["mobilenet_v2", "resnet50", "vit_b_16", "bert_base"]
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}
# A peer's time counts unless its result is plainly wrong.
PEER_ALLOWANCE = 10
ROUNDS = 3
PATTERN_LENGTH = 1021  # a prime, so that no two rows of a matrix start alike


def convert(settings: argparse.Namespace) -> int:
    import models
    import torch

    torch.set_grad_enabled(False)
    for name in settings.models:
        torch.manual_seed(0)
        module, inputs = models.MODELS[name](1)
        for tensor in module.parameters():
            if tensor.dim() > 1 and tensor.numel() > PATTERN_LENGTH:
                pattern = tensor.flatten()[:PATTERN_LENGTH].numpy()
                tensor.copy_(torch.tensor(np.resize(pattern - pattern.mean(), tensor.shape)))
        for part in module.modules():
            if isinstance(part, torch.nn.BatchNorm2d):  # so that folding it keeps the pattern
                part.weight.fill_(0.9)
                part.running_var.fill_(0.8)
        expected = torch.utils._pytree.tree_leaves(module(*inputs))
        for engine in settings.engines:
            folder = settings.folder / name / engine
            folder.mkdir(parents=True, exist_ok=True)
            try:
                ENGINES[engine].convert(module, inputs, folder)
            except Exception as error:
                print(f"{name} does not convert for {engine}: {error}", file=sys.stderr)
            np.savez(folder / "inputs.npz", *inputs)
            np.savez(folder / "expected.npz", *expected)
    return 0


class Case(NamedTuple):
    model: str
    precision: str
    engine: str
    configuration: str


def serve(case: Case, settings: argparse.Namespace, pipe: Connection) -> None:
    """Loads one case and says so, then times and checks it whenever it is told to."""
    folder = settings.folder / case.model / case.engine
    log = os.open(
        folder / f"{case.precision}-{case.configuration}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    )
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    inputs, expected = (list(np.load(folder / f"{x}.npz").values()) for x in ("inputs", "expected"))
    try:
        call, about = ENGINES[case.engine].load(
            folder, case.precision, case.configuration, settings.device
        )
        call(*inputs)
        pipe.send([about])
        while pipe.recv():
            milliseconds = median_ms(lambda: call(*inputs), settings.seconds)
            errors = [
                np.linalg.norm(ours.reshape(theirs.shape) - theirs) / np.linalg.norm(theirs)
                for ours, theirs in zip(call(*inputs), expected, strict=True)
            ]
            pipe.send([milliseconds, float(np.max(errors))])
    except Exception as error:
        pipe.send(" ".join(str(error).split())[:160] or type(error).__name__)
        raise


def median_ms(call: Callable[[], Any], seconds: float) -> float:
    count = max(3, int(seconds / timeit.timeit(call, number=1)))
    return 1e3 * statistics.median(timeit.repeat(call, number=1, repeat=count))


class Worker:
    """A case in a process of its own, since an engine may crash or hang."""

    def __init__(self, case: Case, settings: argparse.Namespace) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(case, settings, theirs), daemon=True)
        self.process.start()
        self.failure: str | None = None

    def answer(self, deadline: float) -> Any:
        try:
            is_ready = self.pipe.poll(max(0, deadline - time.monotonic()))
            answer = self.pipe.recv() if is_ready else "out of time"
        except EOFError:
            answer = "crashed"
        if isinstance(answer, str):
            self.failure = answer
            self.process.kill()
            return None
        return answer


def measure(settings: argparse.Namespace) -> int:
    rows = list(itertools.product(settings.models, settings.precisions))
    cases = [
        Case(model, precision, engine, configuration)
        for (model, precision), engine in itertools.product(rows, settings.engines)
        for configuration in ENGINES[engine].configurations(precision)
    ]
    # All load at once. Then they are timed in turn, while the others sleep.
    workers = {case: Worker(case, settings) for case in cases}
    deadline = time.monotonic() + settings.load_limit
    loaded = {(case.engine, *(worker.answer(deadline) or ())) for case, worker in workers.items()}
    print(*sorted(" ".join(about) for about in loaded if len(about) > 1), sep="\n")

    # A card is slow for a while after idling, so each case gets the best of several rounds.
    rounds: dict[Case, list[Any]] = {case: [] for case in cases}
    for _, (case, worker) in itertools.product(range(ROUNDS), workers.items()):
        if not worker.failure:
            worker.pipe.send("time")
            rounds[case].append(worker.answer(time.monotonic() + settings.load_limit / 10))

    best: dict[tuple[str, ...], float] = {}
    for case, worker in workers.items():
        worker.process.kill()
        if worker.failure:
            print(f"{' '.join(case):46} failed: {worker.failure}")
            continue
        milliseconds, error = min(rounds[case])
        allowance = 1 if case.engine == "pumice" else PEER_ALLOWANCE
        is_right = error <= TOLERANCES[case.precision] * allowance
        verdict = "" if is_right else "  WRONG"
        print(f"{' '.join(case):46}{milliseconds:9.3f} ms  error {error:.1e}{verdict}")
        if is_right:
            best[case[:3]] = min(milliseconds, best.get(case[:3], math.inf))

    print(f"\n| Model | Precision | {' | '.join(ENGINES)} | Ours over the fastest |")
    print("|---" * (len(ENGINES) + 3) + "|")
    for row in rows:
        ours, *theirs = times = [best.get((*row, engine)) for engine in ENGINES]
        fastest = min(filter(None, theirs), default=None)
        figures = [*times, ours / fastest if ours and fastest else None]
        print(f"| {' | '.join([*row, *(f'{x:.2f}' if x else '-' for x in figures)])} |")
    return int("pumice" in settings.engines and any((*row, "pumice") not in best for row in rows))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("step", choices=["convert", "time"])
    add("folder", type=Path)
    add("--models", nargs="+", default=MODELS, help="names from models.py")
    add("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    add("--precisions", nargs="+", choices=TOLERANCES, default=list(TOLERANCES), help="to time")
    add("--device", type=int, default=0, help="an index in Vulkan's list of devices")
    add("--seconds", type=float, default=0.2, help="of timing, for each case in each round")
    add("--load-limit", type=float, default=300, help="seconds for all engines to load")
    settings = parser.parse_args()
    return convert(settings) if settings.step == "convert" else measure(settings)


if __name__ == "__main__":
    sys.exit(main())
