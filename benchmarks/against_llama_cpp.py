"""Times one GGUF file in Pumice and in llama.cpp, whose commands must be on the path.

With no file, it makes one of Llama-3.2-1B's shape, with random weights, and has `llama-quantize`
round it. Exits with 1 if the two disagree on the logits.
"""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from against_pytorch import error_of
from llm import SHAPE, random_rows

from pumice import llm
from pumice.report.timing import median_ms

PROMPT = "Pumice is a volcanic rock, so full of bubbles that it floats."
# llama.cpp rounds its activations to 8 bits. Unrelated logits would differ by 1.4.
TOLERANCE = 0.1


def write_random_model(path: Path, layers: int) -> None:
    width, inner, words = (SHAPE[f"{key}_size"] for key in ("hidden", "intermediate", "vocab"))
    heads, shared = SHAPE["num_attention_heads"], SHAPE["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(SHAPE["max_position_embeddings"])
    writer.add_embedding_length(width)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(shared)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_token_list([*tokens, *(f"[{i}]" for i in range(words - len(tokens)))])

    keys = width // heads * shared
    layer = {"attn_q": (width, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    layer |= {"attn_output": (width, width), "ffn_down": (width, inner)}
    layer |= {"ffn_gate": (inner, width), "ffn_up": (inner, width)}
    shapes = {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    rows = random_rows().numpy()
    # Tokens whose rows were alike would tie for every choice.
    signs = np.random.default_rng(0).choice([False, True], (-(-words // len(rows)), 1, width))
    writer.add_tensor("token_embd.weight", np.where(signs, rows, -rows).reshape(-1, width)[:words])
    for index, (name, shape) in enumerate(shapes.items(), 1):
        writer.add_tensor(f"{name}.weight", np.resize(np.roll(rows, 97 * index, 0), shape))
    norms = [f"blk.{i}.{part}_norm" for i in range(layers) for part in ("attn", "ffn")]
    for name in [*norms, "output_norm"]:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(*command: object) -> str:
    return subprocess.run([*map(str, command)], check=True, capture_output=True, text=True).stdout


def rounded_random_model(folder: Path, kind: str, layers: int) -> Path:
    write_random_model(halves := folder / "halves.gguf", layers)
    run("llama-quantize", halves, path := folder / f"random-{kind}.gguf", kind)
    return path


def their_times(path: Path, placement: list[str], settings: argparse.Namespace) -> list[float]:
    """For a token and for a prompt, in milliseconds: the better of with and without `-fa`."""
    times = []
    for prompt, tokens, depth in [(0, 32, settings.context), (settings.prompt, 0, 0)]:
        sizes = "-p", prompt, "-n", tokens, "-d", depth
        options = *placement, "-fa", "0,1", "-r", settings.repeats, "-o", "json"
        results = json.loads(run("llama-bench", "-m", path, *sizes, *options))
        times.append(min(np.median(own["samples_ns"]) for own in results) / 1e6 / max(tokens, 1))
    print(f"llama.cpp {results[0]['build_commit']} on {results[0]['gpu_info'] or 'the CPU'}")
    return times


def our_times(model: Any, settings: argparse.Namespace) -> list[float]:
    tokens = np.arange(max(settings.context + 1, settings.prompt))

    def call(start: int, end: int) -> Any:
        return functools.partial(model, tokens[None, start:end], tokens[start:end])

    call(0, settings.context)()
    calls = call(settings.context, settings.context + 1), call(0, settings.prompt)
    return [median_ms(own, settings.seconds) for own in calls]


def compare(path: Path, folder: Path, settings: argparse.Namespace) -> bool:
    on_cpu = settings.device == "cpu"
    placement = ["-ngl", "0", "-dev", "none"] if on_cpu else ["-ngl", "99"]
    run("llama-debug", "-m", path, "-p", PROMPT, "-c", 256, "--save-logits", *placement,
        "--logits-output-dir", folder)  # fmt: skip
    expected = torch.from_numpy(np.fromfile(folder / f"llamacpp-{path.stem}.bin", np.float32))
    theirs = their_times(path, placement, settings)

    options = {"device": settings.device, "precision": "model" if on_cpu else "fp16"}
    loaded = llm.load(path, context_length=settings.cache, dtype=settings.dtype, **options)
    tokens = np.array(loaded.tokenizer.encode(PROMPT))
    loaded.model(tokens[None, :-1], np.arange(len(tokens) - 1))
    logits = loaded.model(tokens[None, -1:], np.array([len(tokens) - 1]))
    error = error_of(logits.ravel(), expected)
    weights = loaded.model.plan().to_dict()["summary"]["weight_bytes"]
    print(
        f"{path.name} of {path.stat().st_size / 1e6:.0f} MB, as {weights / 1e6:.0f} MB of weights "
        f"on {loaded.model.device}; the logits differ by {error:.1e}"
    )
    steps = f"a token after {settings.context}", f"a prompt of {settings.prompt}"
    for step, ours, other in zip(steps, our_times(loaded.model, settings), theirs, strict=True):
        print(f"  {step:20} Pumice {ours:8.3f} ms  llama.cpp {other:8.3f} ms  {ours / other:.2f}")
    return error <= TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", nargs="?", type=Path, help="a .gguf file")
    add("--type", default="Q4_K_M", help="of the file that is made. Default: %(default)s")
    add("--layers", type=int, default=16, help="of that file")
    add("--device", help="a Vulkan device's index or name, or cpu")
    add("--dtype", default="float16", help="of the cache, as in llama.cpp. Default: %(default)s")
    add("--context", type=int, default=128, help="tokens before the one that is decoded")
    add("--prompt", type=int, default=512)
    add("--cache", type=int, default=1024, help="tokens that Pumice's cache holds")
    add("--seconds", type=float, default=0.5, help="of timing, for each of Pumice's figures")
    add("--repeats", type=int, default=5, help="for each of llama.cpp's")
    settings = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        path = settings.file or rounded_random_model(folder, settings.type, settings.layers)
        return 0 if compare(path, folder, settings) else 1


if __name__ == "__main__":
    sys.exit(main())
