"""Exports the models of suite.toml that are too large to keep in the repository."""

from pathlib import Path

import tomllib
import torch
from models import MODELS


def export(suite: Path) -> None:
    for entry in tomllib.loads(suite.read_text())["models"].values():
        path = suite.parent / entry["file"]
        if path.exists():
            continue
        torch.manual_seed(0)
        model, inputs = MODELS[path.stem](1)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial.pt2")
        torch.export.save(torch.export.export(model, inputs), partial)
        partial.rename(path)


if __name__ == "__main__":
    export(Path(__file__).with_name("suite.toml"))
