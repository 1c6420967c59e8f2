"""The models that the checks compile, and the kinds of kernel that those must reach."""

import functools
import importlib.metadata
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from . import debian

FOLDER = debian.ROOT / "build" / "platform-models"

# How the variants begin that any device can run, and those of the matrix units.
PLAIN_KERNELS = [
    *("elementwise", "rows", "scatter", "undo log", "scan", "sort", "merge", "search"),
    *("radix counting", "radix moving", "recurrence"),
    *("matmul shared", "matmul registers", "matmul vector", "attention shared"),
]
COOPERATIVE_KERNELS = ["matmul cooperative", "attention cooperative"]


def unreached(wanted: Iterable[str], variants: Iterable[str]) -> list[str]:
    found = set(variants)
    return [kind for kind in wanted if not any(variant.startswith(kind) for variant in found)]


@functools.cache
def export() -> None:
    """The files are kept between runs, since PyTorch is slow to start."""
    script, stamp = Path(__file__).with_name("export_models.py"), FOLDER / "exported"
    recipe = importlib.metadata.version("torch") + script.read_text()
    if stamp.exists() and stamp.read_text() == recipe:
        return
    print(f"Exporting the models into {FOLDER}", file=sys.stderr)
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    subprocess.run([sys.executable, script, FOLDER], check=True)
    stamp.write_text(recipe)


@dataclass(frozen=True)
class Case:
    """A model of export_models.py, with loading options."""

    model: str
    precision: str = "model"
    weights: str = "model"
    target: str = ""

    @property
    def file(self) -> Path:
        return FOLDER / f"{self.model}.pt2"

    @property
    def options(self) -> dict[str, str]:
        given = {"precision": self.precision, "weights": self.weights, "target": self.target}
        return {name: value for name, value in given.items() if value not in ("model", "")}

    def __str__(self) -> str:
        return " ".join([self.model, *self.options.values()])
