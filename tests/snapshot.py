"""Writes down the plans and shaders of many models, to show that a change leaves them as they are.

Run it before the change and after, each time with a folder of its own, and compare the two with
`diff -r`. The models are exported once, into --models.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BLOCKS = 60
WHOLE_MODELS = ["bert_base", "mobilenet_v2", "resnet18"]


def export_models(folder):
    import torch

    from pumice.sweep._blocks import make_block
    from pumice.sweep._runs import Saved

    sys.path.append(str(ROOT / "benchmarks"))
    from models import MODELS

    for name in WHOLE_MODELS:
        torch.manual_seed(0)
        torch.export.save(torch.export.export(*MODELS[name](1)), folder / f"{name}.pt2")
    for seed in range(BLOCKS):
        dtype = torch.float16 if seed % 4 == 3 else torch.float32
        with tempfile.TemporaryDirectory() as scratch:
            saved = Saved(make_block(seed, False), dtype, Path(scratch))
            shutil.move(saved.path, folder / f"block{seed}.pt2")
    for path in (ROOT / "tests/pte").glob("*.pt[ed]"):
        shutil.copy(path, folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", type=Path, default=ROOT / "build/snapshot-models")
    arguments = parser.parse_args()
    if not arguments.models.exists():
        unfinished = arguments.models.with_suffix(".partial")
        unfinished.mkdir(parents=True, exist_ok=True)
        export_models(unfinished)
        unfinished.rename(arguments.models)
    arguments.folder.mkdir(parents=True, exist_ok=True)

    def describe(model):
        with (arguments.folder / f"{model.name}.txt").open("w") as file:
            command = ["pumice_print_plans", model.name]
            subprocess.run(command, cwd=model.parent, stdout=file, check=True)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(describe, sorted(arguments.models.glob("*.pt[2e]"))))


if __name__ == "__main__":
    main()
