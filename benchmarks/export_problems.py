"""Exports one model with the products of many, for fit_costs.py.

Its inputs and outputs are small, so that a call's time goes to the kernels.
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

SOURCE_WIDTH = 32
# Tokens, width, heads and a head's size: the layers of text, vision, speech and language models.
ENCODERS = [(64, 384, 12, 32), (197, 768, 12, 64), (1500, 384, 6, 64), (512, 1024, 8, 128)]
# The side of the image, and its channels: the stages of a ResNet.
STAGES = [(56, 64), (28, 128), (14, 256), (7, 512)]


class Encoder(nn.Module):  # type: ignore[misc]
    def __init__(self, tokens: int, width: int, heads: int, head: int) -> None:
        super().__init__()
        self.example = torch.randn(1, tokens, SOURCE_WIDTH)
        self.heads = heads
        self.embed = nn.Linear(SOURCE_WIDTH, width)
        self.project = nn.Linear(width, 3 * heads * head)
        self.join = nn.Linear(heads * head, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.embed(x)
        q, k, v = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v)
        x = x + self.join(mixed.transpose(1, 2).flatten(2))
        return (x + self.feed(x)).abs().mean(1)


class Bottleneck(nn.Module):  # type: ignore[misc]
    def __init__(self, side: int, channels: int) -> None:
        super().__init__()
        self.example = torch.randn(1, 3, side, side)
        self.embed = nn.Conv2d(3, 4 * channels, 3, padding=1)
        self.narrow = nn.Conv2d(4 * channels, channels, 1)
        self.mix = nn.Conv2d(channels, channels, 3, padding=1)
        self.widen = nn.Conv2d(channels, 4 * channels, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.embed(x).relu()
        return (x + self.widen(self.mix(self.narrow(x).relu()).relu())).relu().mean((2, 3))


class InTurn(nn.ModuleList):  # type: ignore[misc]
    """Each block waits for the one before it, so that kernels do not share the cores."""

    def forward(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        results: list[torch.Tensor] = []
        for block, x in zip(self, inputs, strict=True):
            results.append(block(x + results[-1][0, 0] if results else x))
        return results


def export(path: Path) -> None:
    torch.manual_seed(0)
    model = InTurn(
        [*(Encoder(*each) for each in ENCODERS), *(Bottleneck(*each) for each in STAGES)]
    )
    inputs = [block.example for block in model]
    torch.export.save(torch.export.export(model.eval(), (inputs,)), path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    export(parser.parse_args().output)
