"""A model of each class, at the sizes of real use, with random weights."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
import transformers
from models import Example, randomized
from torch import nn


class Residual(nn.Module):  # type: ignore[misc]
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.GroupNorm(32, before), nn.SiLU(), nn.Conv2d(before, after, 3, padding=1)),
            *(nn.GroupNorm(32, after), nn.SiLU(), nn.Conv2d(after, after, 3, padding=1)),
        )
        self.shortcut = nn.Identity() if before == after else nn.Conv2d(before, after, 1)

    def forward(self, x: Any) -> Any:
        return self.shortcut(x) + self.layers(x)


class PixelAttention(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(32, width)
        self.project = nn.Linear(width, 3 * width)
        self.join = nn.Linear(width, width)

    def forward(self, x: Any) -> Any:
        pixels = self.norm(x).flatten(2).transpose(1, 2).unsqueeze(1)
        mixed = F.scaled_dot_product_attention(*self.project(pixels).chunk(3, -1))
        return x + self.join(mixed.squeeze(1)).transpose(1, 2).reshape(x.shape)


def diffusion_decoder() -> Any:
    """Stable Diffusion's, from a latent to a picture of eight times its side."""
    layers = [nn.Conv2d(4, 512, 3, padding=1), Residual(512, 512), PixelAttention(512)]
    layers.append(Residual(512, 512))
    for before, after in [(512, 512), (512, 512), (512, 256), (256, 128)]:
        layers += [Residual(before, after), Residual(after, after), Residual(after, after)]
        if after > 128:
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(after, after, 3, padding=1)]
    return nn.Sequential(*layers, nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 3, 3, padding=1))


class EncoderLayer(nn.Module):  # type: ignore[misc]
    def __init__(self, heads: int, head: int, window: int | None = None) -> None:
        super().__init__()
        width = heads * head
        self.heads, self.window = heads, window
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.join = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Any) -> Any:
        q, k, v = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        positions = torch.arange(x.shape[1], device=x.device)
        mask = self.window and (positions[:, None] - positions).abs() <= self.window
        mixed = F.scaled_dot_product_attention(q, k, v, mask)
        x = x + self.join(mixed.transpose(1, 2).flatten(2))
        return x + self.feed(x)


def encoder(heads: int, head: int, window: int | None = None) -> Any:
    return nn.Sequential(*(EncoderLayer(heads, head, window) for _ in range(4)))


def super_resolution() -> Any:
    """Sixteen convolutions at the input's size, and then a picture of twice its side."""
    layers = [nn.Conv2d(3, 64, 3, padding=1), nn.PReLU(64)]
    for _ in range(16):
        layers += [nn.Conv2d(64, 64, 3, padding=1), nn.PReLU(64)]
    return nn.Sequential(*layers, nn.Conv2d(64, 12, 3, padding=1), nn.PixelShuffle(2))


class First(nn.Module):  # type: ignore[misc]
    """The first of a model's results."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Any) -> Any:
        results = self.model(x)
        return next(iter(results.values())) if isinstance(results, dict) else results[0]


def _model(make: Callable[[], Any], *shape: int) -> Callable[[int], Example]:
    return lambda batch: (randomized(make()), (torch.randn(batch, *shape),))


def _deeplab() -> Any:
    return First(torchvision.models.segmentation.deeplabv3_resnet50(weights_backbone=None))


def _segformer() -> Any:
    config = transformers.SegformerConfig(num_labels=19)
    return First(transformers.SegformerForSemanticSegmentation(config))


def _depth_anything() -> Any:
    return First(transformers.DepthAnythingForDepthEstimation(transformers.DepthAnythingConfig()))


def _wav2vec2() -> Any:
    return First(transformers.Wav2Vec2Model(transformers.Wav2Vec2Config()))


def _recurrent(kind: Any, width: int, **options: Any) -> Callable[[], Any]:
    return lambda: kind(width, width, 2, batch_first=True, **options)


ZOO: dict[str, Callable[[int], Example]] = {
    "diffusion_decoder": _model(diffusion_decoder, 4, 64, 64),
    "lstm": _model(_recurrent(nn.LSTM, 512), 200, 512),
    "small_gru": _model(_recurrent(nn.GRU, 128, bidirectional=True), 500, 128),
    "long_encoder": _model(lambda: encoder(8, 128), 4096, 1024),
    "windowed_encoder": _model(lambda: encoder(12, 64, window=128), 4096, 768),
    "super_resolution": _model(super_resolution, 3, 360, 640),
    "deeplabv3": _model(_deeplab, 3, 512, 512),
    "segformer": _model(_segformer, 3, 512, 512),
    "depth_anything": _model(_depth_anything, 3, 518, 518),
    "wav2vec2": _model(_wav2vec2, 160_000),
    "r3d_18": _model(torchvision.models.video.r3d_18, 3, 16, 112, 112),
}
