"""Exports the models of suite.toml that are too large to keep in the repository."""

import argparse
from pathlib import Path

import tomllib
import torch
from models import MODELS

SUITE = Path(__file__).with_name("suite.toml")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path, nargs="?", default=SUITE)
    suite = parser.parse_args().suite
    for model in tomllib.loads(suite.read_text())["models"].values():
        path = suite.parent / model["file"]
        if path.exists():
            continue
        torch.manual_seed(0)
        program = torch.export.export(*MODELS[path.stem](1))
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial.pt2")
        torch.export.save(program, partial)
        partial.rename(path)


if __name__ == "__main__":
    main()
