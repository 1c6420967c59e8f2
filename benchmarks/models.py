"""The models that are benchmarked, at full size, with random weights."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torchvision
import transformers

Example = tuple[Any, tuple[Any, ...]]


def randomized(model: Any) -> Any:
    """A fresh model has zeroed layers and trivial statistics, which would hide a wrong result."""
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if not tensor.is_floating_point():
                continue
            if name.endswith("running_var") or (tensor.dim() == 1 and name.endswith("weight")):
                tensor.uniform_(0.6, 1.2)
            else:
                tensor.normal_(0, 0.1 if tensor.dim() == 1 else tensor[0].numel() ** -0.5)
    return model.eval()


def _image_model(make: Callable[[], Any]) -> Callable[[int], Example]:
    return lambda batch: (randomized(make()), (torch.randn(batch, 3, 224, 224),))


def _bert_base(batch: int) -> Example:
    config = transformers.BertConfig(return_dict=False)
    tokens = torch.randint(0, config.vocab_size, (batch, 128))
    return randomized(transformers.BertModel(config)), (tokens,)


def _whisper_encoder(batch: int) -> Example:
    config = transformers.WhisperConfig(return_dict=False)
    return randomized(transformers.WhisperModel(config).encoder), (torch.randn(batch, 80, 3000),)


class UNet(torch.nn.Module):  # type: ignore[misc]
    """Four levels of double convolutions, with transposed convolutions on the way up."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512)) -> None:
        super().__init__()
        nn = torch.nn

        def block(before: int, after: int) -> Any:
            first, second = (nn.Conv2d(n, after, 3, padding=1, bias=False) for n in (before, after))
            norms = nn.BatchNorm2d(after), nn.BatchNorm2d(after)
            return nn.Sequential(first, norms[0], nn.ReLU(), second, norms[1], nn.ReLU())

        self.down = nn.ModuleList(block(*pair) for pair in itertools.pairwise((3, *widths)))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.up = nn.ModuleList(block(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 1, 1)

    def forward(self, x: Any) -> Any:
        skips: list[Any] = []
        for level in self.down:
            x = level(torch.nn.functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for grow, level, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = level(torch.cat([grow(x), skip], 1))
        return self.head(x)


MODELS: dict[str, Callable[[int], Example]] = {
    "mobilenet_v2": _image_model(torchvision.models.mobilenet_v2),
    "resnet18": _image_model(torchvision.models.resnet18),
    "resnet50": _image_model(torchvision.models.resnet50),
    "vit_b_16": _image_model(torchvision.models.vit_b_16),
    "bert_base": _bert_base,
    "convnext_tiny": _image_model(torchvision.models.convnext_tiny),
    "efficientnet_b0": _image_model(torchvision.models.efficientnet_b0),
    "swin_t": _image_model(torchvision.models.swin_t),
    "whisper_tiny_encoder": _whisper_encoder,
    "unet": lambda batch: (randomized(UNet()), (torch.randn(batch, 3, 256, 256),)),
}
REFERENCE_MODELS = ["mobilenet_v2", "resnet18", "resnet50", "vit_b_16", "bert_base"]
