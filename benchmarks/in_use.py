"""Times BERT-base as it is served: with changing shapes, in bfloat16, and on several threads.

docs/performance.md describes the method. Exits with 1 if any result is wrong.
"""

import argparse
import copy
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from against_pytorch import error_of
from models import MODELS

import pumice
from pumice.report.timing import median_ms
from pumice.sweep.comparison import HALF_TOLERANCE

Row = tuple[str, float, float]


class Bench:
    def __init__(self, settings: argparse.Namespace) -> None:
        torch.manual_seed(0)
        self.module, _ = MODELS["bert_base"](1)
        self.seconds = settings.seconds
        self.options = {"device": settings.device, "compute_units": "gpu_only"}
        self.is_right = True
        shapes = ({0: torch.export.Dim("batch", max=64), 1: torch.export.Dim("length", max=512)},)
        self.dynamic = self.load(2, 16, dynamic_shapes=shapes, precision="fp16", buckets="ahead")

    def tokens(self, batch: int, length: int) -> Any:
        return torch.randint(0, self.module.config.vocab_size, (batch, length))

    def load(self, batch: int, length: int, dtype: Any = torch.float32, **options: Any) -> Any:
        module = copy.deepcopy(self.module).to(dtype)
        return pumice.compile(module, (self.tokens(batch, length),), **self.options, **options)

    def check(self, results: Any, tokens: Any, dtype: Any = torch.float16) -> None:
        """In bfloat16, the error may be twice PyTorch's own."""
        expected = self.module(tokens)
        limit = HALF_TOLERANCE
        if dtype == torch.bfloat16:
            limit = 2 * error_of(copy.deepcopy(self.module).to(dtype)(tokens), expected)
        if not (error := error_of(results, expected)) <= limit:
            print(f"WRONG: an error of {error:.1e} at {list(tokens.shape)}", file=sys.stderr)
            self.is_right = False

    def time(self, model: Any, tokens: Any, dtype: Any = torch.float16) -> float:
        self.check(model(tokens), tokens, dtype)
        return median_ms(lambda: model(tokens), self.seconds)

    def new_shapes(self) -> list[Row]:
        shapes = [(batch, length) for batch in range(1, 5) for length in range(8, 129)]
        random.Random(0).shuffle(shapes)
        first, again = [], []
        for number, shape in enumerate(shapes):
            tokens = self.tokens(*shape)
            samples = []
            for _ in range(4):
                start = time.perf_counter()
                results = self.dynamic(tokens)
                samples.append(1e3 * (time.perf_counter() - start))
            first.append(samples[0])
            again.append(statistics.median(samples[1:]))
            if number % 100 == 99:
                self.check(results, tokens)
        return [
            (
                "A new shape, over the same one again",
                statistics.median(first),
                statistics.median(again),
            ),
            ("The slowest of those", max(first), max(again)),
        ]

    def dynamic_sizes(self) -> list[Row]:
        rows = []
        for batch in (1, 32):
            tokens = self.tokens(batch, 128)
            times = (
                self.time(m, tokens)
                for m in (self.dynamic, self.load(batch, 128, precision="fp16"))
            )
            rows.append((f"Exported dynamic, over static, {batch} x 128", next(times), next(times)))
        return rows

    def bfloat16(self) -> list[Row]:
        tokens = self.tokens(32, 128)
        saved = [
            self.time(self.load(32, 128, d), tokens, d) for d in (torch.bfloat16, torch.float16)
        ]
        bf16 = self.time(self.load(32, 128, precision="bf16"), tokens, torch.bfloat16)
        fp16 = self.time(self.load(32, 128, precision="fp16"), tokens)
        return [
            ("Saved in bfloat16, over float16, 32 x 128", saved[0], saved[1]),
            ("`bf16`, over `fp16`, 32 x 128", bf16, fp16),
        ]

    def threads(self) -> list[Row]:
        tokens = self.tokens(1, 128)
        array = tokens.numpy()

        def serve(instance: Any) -> tuple[float, Any]:
            calls, start = 0, time.perf_counter()
            while calls == 0 or time.perf_counter() < start + self.seconds / 4:
                results, calls = instance(array), calls + 1
            return calls / (time.perf_counter() - start), results

        def rate(count: int, concurrency: int = 1) -> float:
            model = self.load(1, 128, precision="fp16", concurrency=concurrency)
            instances = [model.instance() for _ in range(count)]
            with ThreadPoolExecutor(count) as pool:
                windows = [list(pool.map(serve, instances)) for _ in range(4)]
            for _, results in windows[-1]:
                self.check(results, tokens)
            return max(sum(each for each, _ in served) for served in windows)

        alone = rate(1)
        return [
            ("Calls a second on four threads, over one", rate(4), alone),
            ("The same with `concurrency=4`", rate(4, 4), alone),
        ]


def main() -> int:
    parts = ["new_shapes", "dynamic_sizes", "bfloat16", "threads"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--device", help="a Vulkan device's index or name")
    parser.add_argument("--seconds", type=float, default=1.0, help="of timing, for each figure")
    settings = parser.parse_args()
    with torch.no_grad():
        bench = Bench(settings)
        print("| Case | Measured | Beside | Ratio |\n|---|--:|--:|--:|")
        for part in settings.parts:
            for name, ours, beside in getattr(bench, part)():
                print(f"| {name} | {ours:.3f} | {beside:.3f} | {ours / beside:.2f} |", flush=True)
    return 0 if bench.is_right else 1


if __name__ == "__main__":
    sys.exit(main())
