"""Compiles a model's pipelines on a chip, under the validation layer, and reads the statistics."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .chips import Chip, ChipError
from .models import Case

Fields = Mapping[str, Any]

# At this level the layer announces itself, which shows that its silence means something.
LAYER_SETTINGS = """
khronos_validation.debug_action = VK_DBG_LAYER_ACTION_LOG_MSG
khronos_validation.report_flags = error,warn,info
khronos_validation.log_filename = {log}
"""


@dataclass(frozen=True)
class Pipeline:
    """The tile that the compiler chose first."""

    problem: str
    variant: str
    multiplies_per_load: float
    spills: float
    kept_spills: float  # after any replacement
    subgroups: float  # that can be resident at once, in a unit of the driver's
    statistics: str  # which tell apart the kernels of one problem


def _intel_subgroups(first: Fields, profile: Fields) -> float:
    """Each hardware thread has its own registers, so only shared memory can leave some idle."""
    statistics, core = first["statistics"], profile["core"]
    each = math.ceil(first["tile"]["threads"] / statistics["Max dispatch width"])
    by_threads = core["threads"] // profile["subgroup_size"] // each
    by_memory = core["shared_memory_bytes"] // max(statistics["Workgroup Memory Size"], 1)
    return float(each * max(min(by_threads, by_memory), 1))


def _statistic(name: str) -> Callable[[Fields, Fields], float]:
    return lambda first, _: float(first["statistics"][name])


# For each driver: its word for spills, and how many subgroups can be resident.
READERS = {
    "radeon": ("Spilled VGPRs", _statistic("Subgroups per SIMD")),
    "intel": ("Spills", _intel_subgroups),
    "nouveau": ("Spills to memory", _statistic("Max warps/SM")),
    "freedreno": ("STP Count", _statistic("Max Waves Per Core")),
    "asahi": ("Spills", _statistic("Threads")),
}


def _read(line: Fields, chip: Chip, profile: Fields) -> Pipeline:
    first = line["first"]
    word, subgroups = READERS[chip.manifest]
    try:
        # Were the word to change, Pumice would see no spills, and the check would pass.
        if first["statistics"][word] != first["spills"]:
            raise ChipError(f"Pumice does not count the driver's '{word}' as spills")
        return Pipeline(
            line["problem"],
            first["variant"],
            first["multiplies_per_load"],
            first["spills"],
            line["kept"]["spills"],
            subgroups(first, profile),
            str(first["statistics"]),
        )
    except KeyError as error:
        raise ChipError(f"{error} is not among the statistics {first['statistics']}") from error


def compile_pipelines(case: Case, chip: Chip, profile: Fields, scratch: Path) -> list[Pipeline]:
    """Raises `ChipError` if one does not compile, or the layer has anything to say."""
    settings, log = scratch / "vk_layer_settings.txt", scratch / "validation.log"
    settings.write_text(LAYER_SETTINGS.format(log=log))
    log.write_text("")
    options = [word for pair in case.options.items() for word in pair]
    printed = chip.output(
        *["pumice_print_pipelines", str(case.file), *options],
        VK_INSTANCE_LAYERS="VK_LAYER_KHRONOS_validation",
        VK_LAYER_SETTINGS_PATH=str(settings),
        XDG_CACHE_HOME=str(scratch),  # The layer does not check a shader that is in its cache.
        PUMICE_CACHE_DIR=str(scratch / "pumice"),
    )
    said = log.read_text()
    if complaint := re.search(r"(?s)Validation (Error|Warning).{0,2000}", said):
        raise ChipError(complaint[0])
    if "Validation Layer Active" not in said:
        raise ChipError("the validation layer did not start")
    # The layer prints a line of its own.
    return [_read(json.loads(line), chip, profile) for line in re.findall(r"(?m)^{.*", printed)]
