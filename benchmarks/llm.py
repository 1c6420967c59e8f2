"""Times a decoder of Llama-3.2-1B's shape in Pumice and under torch.compile, and checks both.

docs/llm.md describes the method. Exits with 1 if any result of Pumice is wrong.
"""

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from against_pytorch import error_of
from transformers.initialization import no_init_weights

import pumice
from pumice import llm
from pumice.llm._export import Decoder
from pumice.report.timing import median_ms
from pumice.sweep._packed import unpack_into

SHAPE: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
    "tie_word_embeddings": True,
}
TORCH_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = 1e-2


def random_rows() -> Any:
    """What every matrix is cut from: drawing a billion numbers would take longer than the rest."""
    torch.manual_seed(0)
    return (0.02 * torch.randn(2053, SHAPE["hidden_size"])).half()


def build(rows: Any, layers: int, dtype: Any, device: str) -> Any:
    config = transformers.LlamaConfig(**SHAPE, num_hidden_layers=layers)
    with no_init_weights(), torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.tie_weights()
    rows = rows.to(device, dtype)
    for index, weight in enumerate(model.requires_grad_(False).parameters()):
        if weight.dim() == 1:
            weight.fill_(1)
            continue
        shifted = rows.roll(97 * index, 0)
        for part in weight.view(-1, rows.shape[1]).split(len(rows)):
            part.copy_(shifted[: len(part)])
    return model.eval()


def calls_of(step: str, settings: argparse.Namespace) -> list[tuple[Any, Any]]:
    """The calls that fill the cache, and last the one that is timed."""
    ends = [0, settings.context, settings.context + 1] if step == "decode" else [0, settings.prompt]
    torch.manual_seed(1)
    tokens = torch.randint(SHAPE["vocab_size"], (1, ends[-1]))
    return [(tokens[:, a:b], torch.arange(a, b)) for a, b in itertools.pairwise(ends)]


def expected_logits(rows: Any, packed: Path | None, settings: argparse.Namespace) -> dict[str, Any]:
    """From eager PyTorch in float32, with no cache, and with the weights of `packed`."""
    model, logits = build(rows, settings.layers, torch.float32, TORCH_DEVICE), {}
    if packed:
        saved = [weight.clone() for weight in model.parameters()]
        with torch.device(TORCH_DEVICE):
            unpack_into(model, packed)
        pairs = zip(model.parameters(), saved, strict=True)
        if any((ours - old).norm() > 0.15 * old.norm() for ours, old in pairs):  # 4 bits lose 0.08.
            sys.exit(f"the weights of {packed.name} are far from those that were saved")
    for step in settings.steps:
        tokens = torch.cat([tokens for tokens, _ in calls_of(step, settings)], 1)
        logits[step] = model(tokens.to(TORCH_DEVICE), logits_to_keep=1).logits.cpu()
    return logits


class Peer:
    """One step under torch.compile, in a process of its own so that steps compile side by side."""

    call: Callable[[], Any]

    @classmethod
    @torch.no_grad()  # type: ignore[untyped-decorator]
    def compile(cls, step: str, settings: argparse.Namespace) -> None:
        model = build(random_rows(), settings.layers, torch.float16, "cuda")
        decoder = Decoder(model, settings.cache)
        *before, timed = calls_of(step, settings)
        for inputs in before:
            decoder(*(x.cuda() for x in inputs))
        compiled = torch.compile(decoder, dynamic=False, options={"freezing": True})
        pinned = [x.contiguous().pin_memory() for x in timed]
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(3):
                logits = compiled(*(x.cuda() for x in pinned)).cpu().pin_memory()
        with torch.cuda.graph(graph, stream=stream):
            logits.copy_(compiled(*(x.cuda(non_blocking=True) for x in pinned)), non_blocking=True)

        def call(keep_alive: Any = (compiled, pinned)) -> Any:
            graph.replay()
            torch.cuda.synchronize()
            return logits.numpy()

        cls.call = call

    @classmethod
    def measure(cls, seconds: float) -> tuple[float, Any]:
        return median_ms(cls.call, seconds), cls.call()


@contextlib.contextmanager
def host_memory() -> Iterator[list[int]]:
    """Gives a list of how many bytes the process has grown by, sampled each millisecond.

    Pages of mapped files do not count, since the system drops them when it needs to.
    """

    def private_bytes() -> int:
        _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
        return (resident - shared) * os.sysconf("SC_PAGE_SIZE")

    def watch() -> None:
        while not done.wait(1e-3):
            growth.append(private_bytes() - before)

    before, growth, done = private_bytes(), [0], threading.Event()
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield growth
    finally:
        done.set()
        watcher.join()


def load(path: Path, weights: str, settings: argparse.Namespace) -> pumice.Model:
    options = {"device": settings.device, "compute_units": "gpu_only"}
    if settings.device == "cpu":
        options = {"compute_units": "cpu_only"}
    start = time.perf_counter()
    with host_memory() as growth:
        model = pumice.load(path, precision="fp16", **options)
    seconds, summary = time.perf_counter() - start, model.plan().to_dict()["summary"]
    print(
        f"{weights} on {model.device}: load {seconds:.1f} s, with {max(growth) / 1e6:.0f} MB of "
        f"host memory at most; on the device, weights {summary['weight_bytes'] / 1e6:.0f} MB and "
        f"cache {summary['state_bytes'] / 1e6:.0f} MB; {summary['dispatches']} dispatches",
        flush=True,
    )
    return model


def measure(settings: argparse.Namespace, folder: Path, peers: dict[str, Any]) -> bool:
    compiling = [peer.submit(Peer.compile, step, settings) for step, peer in peers.items()]
    rows, path = random_rows(), settings.keep or folder / "model.pt2"
    if not path.exists():
        module = build(rows, settings.layers, torch.float16, "cpu")
        llm.export(module, path, context_length=settings.cache)
        del module
    print(f"{settings.layers} layers, {path.stat().st_size / 1e6:.0f} MB as a file", flush=True)
    packed = {weights: folder / f"{weights}.pumice" for weights in {*settings.weights} - {"fp16"}}
    for weights, output in packed.items():
        start = time.perf_counter()
        pumice.pack(path, output, weights=weights)
        seconds = time.perf_counter() - start
        print(f"{weights}: packed in {seconds:.1f} s, as {output.stat().st_size / 1e6:.0f} MB")
    models = {own: load(packed.get(own, path), own, settings) for own in settings.weights}
    for weights, output in packed.items():
        load(output, f"{weights} again, with warm caches,", settings)
    expected = {
        weights: expected_logits(rows, packed.get(weights), settings)
        for weights in {*models, *(["fp16"] if peers else [])}
    }
    calls = {
        step: [[x.numpy() for x in inputs] for inputs in calls_of(step, settings)]
        for step in settings.steps
    }
    for model, step in itertools.product(models.values(), calls):
        model(*calls[step][-1])  # Its kernels compile while the peers' do.
    for job in compiling:
        job.result()

    correct = True
    for step, (*before, timed) in calls.items():
        print(f"{step} of {timed[1].size} at position {timed[1][0]}, cache of {settings.cache}")
        theirs = None
        if peers:
            theirs, logits = peers[step].submit(Peer.measure, settings.seconds).result()
            error = error_of(logits, expected["fp16"][step])
            print(f"  {'PyTorch compiled fp16':24}{theirs:8.3f} ms  error {error:.1e}")
        for weights, model in models.items():
            model.reset()
            for inputs in before:
                model(*inputs)
            ours = median_ms(functools.partial(model, *timed), settings.seconds)
            error = error_of(model(*timed), expected[weights][step])
            correct &= error <= TOLERANCE
            print(
                f"  {'Pumice ' + weights:24}{ours:8.3f} ms  error {error:.1e}"
                + ("" if error <= TOLERANCE else "  WRONG")
                + (f"  ours/theirs {ours / theirs:.2f}" if theirs else ""),
                flush=True,
            )
    return correct


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add, steps = parser.add_argument, ["decode", "prefill"]
    add("--weights", nargs="+", choices=["fp16", "int8", "int4"], default=["fp16", "int4"])
    add("--steps", nargs="+", choices=steps, default=steps)
    add("--layers", type=int, default=16)
    add("--context", type=int, default=128, help="tokens before the one that is decoded")
    add("--prompt", type=int, default=512, help="tokens of the prefill")
    add("--cache", type=int, default=1024, help="tokens that the cache holds, on both sides")
    add("--device", help="a Vulkan device's index or name, or cpu")
    add("--no-peer", action="store_true", help="leave out torch.compile, as without CUDA")
    add("--seconds", type=float, default=0.5, help="of timing, for each figure")
    add("--keep", type=Path, help="a file to export to, or to use again if it exists")
    settings = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        peers = {
            step: stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            for step in settings.steps
            if TORCH_DEVICE == "cuda" and not settings.no_peer
        }
        return 0 if measure(settings, folder, peers) else 1


if __name__ == "__main__":
    sys.exit(main())
