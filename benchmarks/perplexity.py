"""Measures the perplexity of pretrained decoders in each weight format, beside their size.

The default text is the Python Language Reference (Python Software Foundation), as Python ships it.
Exits with 1 if float32 differs from PyTorch, or int8 is more than 1% worse, or int4 10%.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from llm_real_weights import MODELS

import pumice
from pumice.llm._gguf import GgufModel

LIMITS = {"model": 1e-3, "int8": 1e-2, "int4": 0.1}


def perplexity(model: Any, windows: Any) -> float:
    """Each window is read from its start, with nothing before it."""
    losses = []
    for window in windows:
        logits = model(input_ids=window[None])[0]
        losses.append(torch.nn.functional.cross_entropy(logits[0, :-1], window[1:]))
    return float(torch.stack(losses).mean().exp())


def report(label: str, ours: float, expected: float, path: Path, **options: Any) -> None:
    size = pumice.plan(path, **options, target="nvidia-hopper").to_dict()["summary"]["weight_bytes"]
    print(f"  {label:8}{ours:8.3f}  {ours / expected - 1:+7.2%}  {size / 1e6:6.1f} MB", flush=True)


def measure(name: str, text: str, settings: argparse.Namespace, path: Path) -> bool:
    tokens = transformers.AutoTokenizer.from_pretrained(name).encode(text, verbose=False)
    count = settings.windows * settings.window
    if len(tokens) < count:
        sys.exit(f"the text has {len(tokens)} tokens, and {count} are needed")
    windows = torch.tensor(tokens[:count]).view(settings.windows, -1)
    module = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype="float32", use_cache=False
    )
    torch.export.save(torch.export.export(module, (), {"input_ids": windows[:1]}), path)
    expected = perplexity(module, windows)
    print(f"{name}, {count} tokens\n  {'PyTorch':8}{expected:8.3f}", flush=True)

    placement = {"device": settings.device} if settings.device else {"compute_units": "cpu_only"}
    is_close = True
    for weights in settings.weights:
        options = {
            "weights": weights,
            "weight_group_size": settings.weight_group_size,
            "weights_exempt_paths": settings.weights_exempt_paths,
        }
        ours = perplexity(pumice.load(path, **options, **placement), windows)
        is_close &= abs(ours / expected - 1) <= LIMITS[weights]
        report(weights, ours, expected, path, **options)
    if settings.gguf:
        file = settings.gguf[settings.models.index(name)]
        module = GgufModel(str(file)).module("float32").eval()
        example = {"input_ids": windows[:1]}
        module.config.use_cache = False
        torch.export.save(torch.export.export(module, (), example), path)
        report("GGUF", perplexity(pumice.load(path, **placement), windows), expected, path)
    return is_close


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", default=MODELS)
    add("--weights", nargs="+", choices=LIMITS, default=list(LIMITS))
    add("--weight-group-size", type=int, default=32)
    add("--weights-exempt-paths", help="separated by commas")
    add("--gguf", nargs="+", type=Path, help="a file of each model, to compare with")
    add("--text", type=Path, help="a UTF-8 file")
    add("--window", type=int, default=512, help="tokens that are read together")
    add("--windows", type=int, default=4)
    add("--device", help="a Vulkan device's index or name. Default: the CPU back end")
    settings = parser.parse_args()
    text = "\n".join(topics[topic] for topic in sorted(topics))
    text = settings.text.read_text("utf-8-sig") if settings.text else text
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        results = [
            measure(name, text, settings, Path(folder) / f"{index}.pt2")
            for index, name in enumerate(settings.models)
        ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
