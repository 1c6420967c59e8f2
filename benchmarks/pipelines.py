"""Models that do their own signal processing, post-processing or routing, with random weights."""

from collections.abc import Callable
from typing import Any

import torch
import torchvision
import transformers
from models import Example, randomized
from torch import nn


class Transcriber(nn.Module):  # type: ignore[misc]
    """Whisper-base's shape, from 30 s of waveform and a prompt to the next token's logits."""

    def __init__(self) -> None:
        super().__init__()
        parts = {"layers": 6, "attention_heads": 8, "ffn_dim": 2048}
        sizes = {
            f"{half}_{n}": size for half in ("encoder", "decoder") for n, size in parts.items()
        }
        config = transformers.WhisperConfig(d_model=512, use_cache=False, **sizes)
        self.model = randomized(transformers.WhisperForConditionalGeneration(config))
        filters = transformers.WhisperFeatureExtractor().mel_filters
        self.filters: Any
        self.register_buffer("filters", torch.tensor(filters.T, dtype=torch.float32))

    def forward(self, wave: Any, prompt: Any) -> Any:
        window = torch.hann_window(400, device=wave.device)
        spectrum = torch.stft(wave, 400, 160, window=window, return_complex=True)
        mel = (self.filters.float() @ spectrum[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        features = ((torch.maximum(mel, mel.max() - 8) + 4) / 4).to(self.model.dtype)
        return self.model(features, decoder_input_ids=prompt).logits[:, -1]


class ConvNeXtBlock(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.filter = nn.Conv1d(width, width, 7, padding=3, groups=width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.GELU(), nn.Linear(3 * width, width)
        )

    def forward(self, x: Any) -> Any:
        return x + self.feed(self.filter(x).mT).mT / 8


class Vocoder(nn.Module):  # type: ignore[misc]
    """Vocos's shape: it predicts a magnitude and a phase for each frequency."""

    def __init__(self) -> None:
        super().__init__()
        blocks = (ConvNeXtBlock(512) for _ in range(8))
        self.body = nn.Sequential(nn.Conv1d(100, 512, 7, padding=3), *blocks)
        self.head = nn.Sequential(nn.LayerNorm(512), nn.Linear(512, 1026))

    def forward(self, mel: Any) -> Any:
        predicted = self.head(self.body(mel.to(self.body[0].weight.dtype)).mT).mT
        magnitude, phase = predicted.float().chunk(2, 1)
        spectrum = magnitude.exp().clamp(max=100) * (phase.cos() + 1j * phase.sin())
        return torch.istft(spectrum, 1024, 256, window=torch.hann_window(1024, device=mel.device))


class Detector(nn.Module):  # type: ignore[misc]
    """Faster R-CNN on ResNet-50, for 91 classes, from a picture to its boxes."""

    def __init__(self) -> None:
        super().__init__()
        make = torchvision.models.detection.fasterrcnn_resnet50_fpn
        self.model = randomized(make(weights_backbone=None))
        # As in a trained model, boxes are near their anchors, and few scores are high.
        for layer in (self.model.rpn.head.bbox_pred, self.model.roi_heads.box_predictor.bbox_pred):
            layer.weight.data /= 30

    def forward(self, picture: Any) -> Any:
        return self.model([picture.to(self.model.rpn.head.cls_logits.weight.dtype)])[0]


def _experts_config(active: int, width: int = 1024, inner: int = 384) -> Any:
    return transformers.Qwen3MoeConfig(
        vocab_size=32_000,
        hidden_size=width,
        num_hidden_layers=3,
        num_attention_heads=16,
        moe_intermediate_size=inner,
        num_experts=64,
        num_experts_per_tok=active,
        norm_topk_prob=True,
        experts_implementation="grouped_mm",
    )


def _with_experts(module: Any) -> Any:
    randomized(module)
    for weight in module.parameters():
        if weight.dim() == 3:
            weight.data.normal_(0, weight.shape[2] ** -0.5)
    return module


class Mixture(nn.Module):  # type: ignore[misc]
    """A Qwen3-MoE with 4 of 64 experts, from tokens to their last states and the next logits."""

    def __init__(self) -> None:
        super().__init__()
        self.model = _with_experts(transformers.Qwen3MoeForCausalLM(_experts_config(4)))
        self.model.model.embed_tokens.weight.data.normal_()

    def forward(self, tokens: Any) -> Any:
        states = self.model.model(tokens, use_cache=False).last_hidden_state[0]
        return states, self.model.lm_head(states[-1:])


def expert_layer() -> Any:
    """Of OLMoE's shape. Its `top_k` says how many of the 64 are active."""
    layer = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeSparseMoeBlock
    return _with_experts(layer(_experts_config(4, 2048, 1024)))


def _tokens(count: int) -> Any:
    return torch.randint(32_000, (1, count))


PIPELINES: dict[str, Callable[[], Example]] = {
    "whisper": lambda: (Transcriber().eval(), (torch.randn(1, 480_000) / 10, _tokens(4))),
    "vocoder": lambda: (randomized(Vocoder()), (torch.randn(1, 100, 938),)),
    "detector": lambda: (Detector().eval(), (torch.rand(3, 480, 640),)),
    "experts": lambda: (Mixture().eval(), (_tokens(128),)),
}
