"""Writes the models that the checks compile into a folder, which is the one argument.

They have the widths of real models, which decide the tiles, but few layers, since layers repeat.
"""

import sys
from pathlib import Path
from typing import Any

import torch
import torchvision
import transformers

from pumice.llm._export import Decoder

LAYERS = 2
CONTEXT = 1024


class Selection(torch.nn.Module):  # type: ignore[misc]
    """Sampling and counting, for the templates that the networks do not use."""

    def forward(self, logits: Any) -> Any:
        chances, tokens = logits.softmax(-1).sort(descending=True)
        kept = torch.where(chances.cumsum(-1) < 0.9, chances, 0)
        counts = torch.zeros_like(logits).scatter_add(-1, tokens, kept)
        best = logits.topk(2000).values
        return counts, best, kept.sqrt() / kept.sum(), torch.searchsorted(-chances, -kept)


class Heads(torch.nn.Module):  # type: ignore[misc]
    """Attention with the wide and uneven heads of diffusion models, SigLIP, Phi and Gemma."""

    def forward(self, *heads: Any) -> Any:
        attention = torch.nn.functional.scaled_dot_product_attention
        return [attention(*x, is_causal=x.shape[-1] in (96, 256)) for x in heads]


class Sequences(torch.nn.Module):  # type: ignore[misc]
    """Recurrent layers, small and large, and attention over thousands of keys."""

    def __init__(self) -> None:
        super().__init__()
        kinds = torch.nn.LSTM, torch.nn.GRU
        self.layers = torch.nn.ModuleList(k(64, units) for k in kinds for units in (48, 128, 512))

    def forward(self, steps: Any, *heads: Any) -> Any:
        attention = torch.nn.functional.scaled_dot_product_attention
        results = [layer(steps)[0] for layer in self.layers]
        for q, k, v in heads:
            positions = torch.arange(k.shape[-2])
            window = (positions[:, None] - positions).abs() <= 128
            results += attention(q, k, v), attention(q, k, v, window), attention(q[:, :, :1], k, v)
        return results


def main(folder: Path) -> None:
    def save(name: str, model: Any, *inputs: Any, sizes: Any = None) -> None:
        with torch.no_grad():
            program = torch.export.export(model.eval(), inputs, dynamic_shapes=sizes)
        torch.export.save(program, folder / f"{name}.pt2")

    torch.manual_seed(0)
    image = torch.randn(1, 3, 224, 224)
    save("resnet18", torchvision.models.resnet18(), image)
    save("mobilenet_v3", torchvision.models.mobilenet_v3_small(), image)
    save("selection", Selection(), torch.randn(4, 32000))

    sizes = (1024, 80), (256, 160), (729, 72), (512, 96), (512, 256)
    save("heads", Heads(), *(torch.empty(3, 2, 8, length, width) for length, width in sizes))
    heads = (torch.empty(3, 1, 8, 2048, width) for width in (64, 128))
    save("sequences", Sequences(), torch.randn(3, 1, 64), *heads)
    save("swin", torchvision.models.SwinTransformer([4, 4], 96, [2, 2], [3, 6], [7, 7]), image)

    nn = torch.nn
    feed_forward = nn.Linear(2048, 5632), nn.SiLU(), nn.Linear(5632, 2048)
    save("feed_forward", nn.Sequential(*feed_forward), torch.randn(512, 2048))
    widen = nn.Upsample(1024), nn.Conv2d(64, 128, 3, padding=1), nn.GroupNorm(32, 128), nn.SiLU()
    save("upscaler", nn.Sequential(*widen, nn.Conv2d(128, 3, 1)), torch.randn(1, 64, 32, 32))

    vit = torchvision.models.VisionTransformer(224, 16, LAYERS, 12, 768, 3072)
    save("vit", vit, image)
    bert = transformers.BertConfig(
        num_hidden_layers=LAYERS,
        hidden_size=384,
        intermediate_size=1536,
        num_attention_heads=12,
        return_dict=False,
    )
    save("bert", transformers.BertModel(bert), torch.zeros(1, 128, dtype=torch.int64))
    # The three attend with heads of 64, 32 and 128.
    llama = transformers.LlamaConfig(
        num_hidden_layers=LAYERS,
        hidden_size=1024,
        intermediate_size=3072,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=True,
    )
    decoder = Decoder(transformers.LlamaForCausalLM(llama).eval(), CONTEXT)
    length = torch.export.Dim("length", min=1, max=CONTEXT)
    # One program, with two examples. PyTorch would take one token to mean a fixed length.
    for name, tokens in {"llama_prompt": 256, "llama_decode": 2}.items():
        positions = torch.arange(tokens)
        inputs = torch.zeros_like(positions)[None], positions
        save(name, decoder, *inputs, sizes=({1: length}, {0: length}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
