"""Trains the classifier in digits.pt2, and saves one unseen image as digit.npy.

The data is the UCI "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and
C. Kaynak (CC BY 4.0), as scikit-learn ships it: 8 by 8 images with 17 levels of grey.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

HERE = Path(__file__).parent
HELD_OUT = 360


def convolution(inputs: int, outputs: int) -> list[Any]:
    return [
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    ]


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images = torch.tensor(digits.images / 16, dtype=torch.float32)[order, None]
    labels = torch.tensor(digits.target)[order]

    model = nn.Sequential(
        *convolution(1, 16), *convolution(16, 32), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(512, 10)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(12):
        for batch in (HELD_OUT + torch.randperm(len(labels) - HELD_OUT)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()

    model.eval()
    accuracy = (model(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]).float().mean()
    print(f"{accuracy:.1%} of {HELD_OUT} unseen images are right; digit.npy is a {labels[0]}")

    batch = {0: torch.export.Dim("batch", max=1024)}
    program = torch.export.export(model, (images[:2].clone(),), dynamic_shapes=(batch,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of whoever ran this.
    torch.export.save(program, HERE / "digits.pt2")
    np.save(HERE / "digit.npy", images[:1].numpy())


if __name__ == "__main__":
    main()
