"""Compares pretrained models from Hugging Face, at full size, with eager PyTorch."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from against_pytorch import error_of

import pumice


def sentence_encoder() -> tuple[Any, tuple[Any, ...]]:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    sentences = ["Pumice floats on water.", "It is a light and porous volcanic rock, often pale."]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        sentences, padding=True, return_tensors="pt"
    )
    return transformers.AutoModel.from_pretrained(name), (tokens.input_ids, tokens.attention_mask)


def speech_encoder() -> tuple[Any, tuple[Any, ...]]:
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny")
    return model.encoder, (0.3 * torch.randn(1, 80, 3000),)


def detector() -> tuple[Any, tuple[Any, ...]]:
    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    return model, (torch.randn(1, 3, 224, 256),)


MODELS = {"minilm": sentence_encoder, "whisper": speech_encoder, "detr": detector}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--devices", nargs="+", default=["cpu", "0"], help="cpu, or an index or name"
    )
    settings = parser.parse_args()
    torch.manual_seed(0)
    errors = []
    for name in settings.models:
        module, inputs = MODELS[name]()
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            path = Path(folder) / "model.pt2"
            torch.export.save(torch.export.export(module.eval(), inputs), path)
            expected = list(module(*inputs).values())
            for device in settings.devices:
                units = "cpu_only" if device == "cpu" else "gpu_only"
                model = pumice.load(path, device=device, compute_units=units)
                errors.append(error_of(list(model(*inputs).values()), expected))
                print(f"{name} on {model.device}: error {errors[-1]:.1e}", flush=True)
    return 0 if all(error <= 1e-4 for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
