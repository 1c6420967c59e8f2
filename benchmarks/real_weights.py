"""Compares pretrained models from Hugging Face, at full size, with eager PyTorch."""

import argparse
import itertools
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import pumice
from pumice.sweep.comparison import MODEL_ELEMENT_FACTOR, compare


def sentence_encoder() -> tuple[Any, tuple[Any, ...]]:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    sentences = ["Pumice floats on water.", "It is a light and porous volcanic rock, often pale."]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        sentences, padding=True, return_tensors="pt"
    )
    return transformers.AutoModel.from_pretrained(name), (tokens.input_ids, tokens.attention_mask)


def detector() -> tuple[Any, tuple[Any, ...]]:
    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    return model, (torch.randn(1, 3, 224, 256),)


def classifier() -> tuple[Any, tuple[Any, ...]]:
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return model, (torch.randn(1, 3, 224, 224),)


class Logits(torch.nn.Module):  # type: ignore[misc]
    """An encoder and a decoder in one call, with no cache."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, source: Any, target: Any) -> dict[str, Any]:
        result = self.model(source, decoder_input_ids=target, use_cache=False)
        return {"logits": result.logits, "encoded": result.encoder_last_hidden_state}


def transcriber() -> tuple[Any, tuple[Any, ...]]:
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    prompt = torch.tensor([[50258, 50259, 50359, 50363, 440, 3727, 37878]])
    # A buzz whose pitch glides, in bursts like syllables.
    time = torch.arange(30 * 16000) / 16000
    phase = 2 * torch.pi * (120 * time + 8 * (2 * time).sin())
    voice = sum((harmonic * phase).sin() / harmonic for harmonic in range(1, 12))
    sound = 0.1 * voice * ((9 * time).sin() > 0) + 0.003 * torch.randn_like(time)
    features = transformers.WhisperFeatureExtractor()(sound.numpy(), sampling_rate=16000)
    return Logits(model), (torch.from_numpy(features.input_features[0])[None], prompt)


def translator() -> tuple[Any, tuple[Any, ...]]:
    name = "google/flan-t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = "Translate to German: Pumice floats on water.", "<pad>Bimsstein schwimmt auf Wasser."
    tokens = tuple(tokenizer(text, return_tensors="pt").input_ids for text in texts)
    return Logits(transformers.AutoModelForSeq2SeqLM.from_pretrained(name)), tokens


MODELS = {
    "resnet50": classifier,
    "minilm": sentence_encoder,
    "flan_t5": translator,
    "whisper": transcriber,
    "detr": detector,
}
TOLERANCES = {"model": 1e-4, "fp16": 1e-2}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--devices", nargs="+", default=["cpu", "0"], help="cpu, or an index or name"
    )
    parser.add_argument("--precisions", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    settings = parser.parse_args()
    torch.manual_seed(0)
    wrong = 0
    for name in settings.models:
        module, inputs = MODELS[name]()
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            path = Path(folder) / "model.pt2"
            torch.export.save(torch.export.export(module.eval(), inputs), path)
            expected = list(module(*inputs).values())
            for device, precision in itertools.product(settings.devices, settings.precisions):
                if (device, precision) == ("cpu", "fp16"):
                    continue  # The CPU back end rounds nothing.
                units = "cpu_only" if device == "cpu" else "gpu_only"
                model = pumice.load(path, device=device, compute_units=units, precision=precision)
                pairs = zip(model(*inputs).values(), expected, strict=True)
                tolerance = TOLERANCES[precision]
                found = [compare(y, wanted, math.inf) for y, wanted in pairs]
                error = max(each.error for each in found)
                element = max(each.element_error for each in found)
                is_wrong = error > tolerance or element > MODEL_ELEMENT_FACTOR * tolerance
                is_wrong |= any(each.fault for each in found)
                wrong += is_wrong
                print(
                    f"{name}, {precision}, on {model.device}: error {error:.1e}, of one element "
                    f"{element:.1e}{'  WRONG' if is_wrong else ''}",
                    flush=True,
                )
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
