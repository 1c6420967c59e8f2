"""The check under Mesa's compilers, and its table."""

import os
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from . import chips, models, targets
from .chips import Chip, ChipError
from .models import Case
from .pipelines import Pipeline, compile_pipelines

MOST_SPILLING = 0.1


def _both_precisions(*names: str) -> list[Case]:
    return [Case(name, precision) for name in names for precision in ("model", "fp16")]


KINDS = {
    "convolutional": _both_precisions("resnet18", "mobilenet_v3"),
    "attention": _both_precisions("bert", "vit", "swin", "heads", "llama_prompt", "llama_decode"),
    "low-bit": [
        Case(name, precision, weights)
        for name in ("llama_prompt", "llama_decode", "feed_forward")
        for precision, weights in [("model", "int8"), ("fp16", "int8"), ("fp16", "int4")]
    ],
    "sequence": _both_precisions("sequences", "selection"),
}
# These need only compile. Most are kept within another device's target, to reach its kernels.
OTHERS = [
    Case("bert", "bf16"),
    Case("upscaler", "fp16", target="adreno"),  # whose tensors are above the binding range
    Case("bert", "fp16", target="android-baseline"),
    Case("bert", target="mali"),
]

HEAD = """\
| Chip | Models | Pipelines | Spill | After replacement | Multiplies per load | Occupancy |
|---|---|--:|--:|--:|--:|--:|"""
LEGEND = """
The last two columns are medians over the first tiles of attention and of products of two matrices.
Multiplies are for each element that is loaded into a register. Occupancy is the subgroups that can
be resident, as a share of the most that any pipeline reaches on that chip."""


@dataclass
class Outcome:
    chip: Chip
    driver: str = ""
    # The distinct pipelines of each kind of model, each with a case that has it.
    pipelines: dict[str, dict[Pipeline, Case]] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)

    def all_pipelines(self) -> list[Pipeline]:
        return [pipeline for group in self.pipelines.values() for pipeline in group]

    def rows(self) -> Iterator[str]:
        most = max((pipeline.subgroups for pipeline in self.all_pipelines()), default=1)
        for kind in KINDS:
            group = self.pipelines.get(kind, {})
            tiled = [p for p in group if p.multiplies_per_load and "vector" not in p.variant]
            if not tiled:
                continue
            cells = [
                *(self.chip.name, kind, len(group)),
                sum(pipeline.spills > 0 for pipeline in group),
                sum(pipeline.kept_spills > 0 for pipeline in group),
                f"{statistics.median(pipeline.multiplies_per_load for pipeline in tiled):.1f}",
                f"{statistics.median(pipeline.subgroups for pipeline in tiled) / most:.0%}",
            ]
            yield f"| {' | '.join(map(str, cells))} |"

    def spills(self) -> Iterator[str]:
        for group in self.pipelines.values():
            for pipeline, case in group.items():
                if pipeline.spills:
                    yield (
                        f"{self.chip.name}, {case}: {pipeline.variant} spills "
                        f"{pipeline.spills:.0f} ({pipeline.problem})"
                    )


def examine(chip: Chip) -> Outcome:
    try:
        profile = chip.profile()
    except ChipError as error:
        return Outcome(chip, faults=[str(error)])
    outcome = Outcome(chip, profile["driver_version"])
    with tempfile.TemporaryDirectory() as scratch:
        for kind, cases in {**KINDS, "other": OTHERS}.items():
            group = outcome.pipelines[kind] = {}
            for case in cases:
                try:
                    for pipeline in compile_pipelines(case, chip, profile, Path(scratch)):
                        group.setdefault(pipeline, case)
                except ChipError as error:
                    outcome.faults.append(f"{case}: {error}")
            spilling = sum(pipeline.spills > 0 for pipeline in group)
            if kind in KINDS and spilling > MOST_SPILLING * len(group):
                outcome.faults.append(
                    f"{spilling} of {len(group)} pipelines of {kind} models spill, "
                    f"and at most {MOST_SPILLING:.0%} may. --spills lists them"
                )
    has_matrices = profile["features"]["cooperative_matrix"]
    wanted = models.PLAIN_KERNELS + (models.COOPERATIVE_KERNELS if has_matrices else [])
    variants = [pipeline.variant for pipeline in outcome.all_pipelines()]
    outcome.faults += [f"no {kind} kernel compiled" for kind in models.unreached(wanted, variants)]
    return outcome


def check(chosen: Sequence[Chip], lists_spills: bool) -> int:
    """Prints the table, and gives the exit status."""
    chips.mesa()
    models.export()
    faults, outcomes = list(targets.faults()), []
    print(HEAD, flush=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for outcome in pool.map(examine, chosen):
            outcomes.append(outcome)
            faults += [f"{outcome.chip.name}: {fault}" for fault in outcome.faults]
            for row in outcome.rows():
                print(row, flush=True)
    print(LEGEND)
    print(f"The drivers are Mesa {', '.join(sorted({o.driver for o in outcomes if o.driver}))}.")
    for outcome in outcomes if lists_spills else []:
        for line in outcome.spills():
            print(f"- {line}")
    for fault in faults:
        print(f"FAILED: {fault}", file=sys.stderr)
    return 1 if faults else 0
