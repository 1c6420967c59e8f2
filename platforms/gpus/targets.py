"""The built-in targets that are captured from Mesa's drivers."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import debian
from .chips import ARM_PROGRAMS, CHIPS, MALI, Chip

# The last two follow from the architecture at each load. The rest mean nothing on a fake device.
LEFT_OUT = ["index", "uuid", "memory_bytes", "core", "costs"]

Profile = dict[str, Any]


def _sources() -> dict[str, Chip]:
    names = {"adreno": "turnip-a750", "amd-rdna3": "radv-navi31", "intel-xe": "anv-dg2"}
    sources = {target: CHIPS[name] for target, name in names.items()}
    if (ARM_PROGRAMS / "pumice").exists():
        return sources | {"mali": MALI}
    print("The target mali is left out: its driver needs platforms/arm run first", file=sys.stderr)
    return sources


def _file(target: str) -> Path:
    return debian.ROOT / "src/device/targets" / f"{target}.json"


def _from_driver(chip: Chip) -> Profile:
    profile = {field: value for field, value in chip.profile().items() if field not in LEFT_OUT}
    # The Arm build's glslang has no matrices, which says nothing of the device.
    return profile | {"notes": [note for note in profile["notes"] if "this build" not in note]}


def capture() -> None:
    for target, chip in _sources().items():
        _file(target).write_text(json.dumps(_from_driver(chip), indent=2, sort_keys=True) + "\n")
        print(f"Wrote {_file(target)} from {chip.name}")


def _overstated(stored: Profile, live: Profile) -> Iterator[str]:
    """What a plan for the target may rely on, and the driver does not give."""
    for field in ("architecture", "subgroup_size"):
        if stored[field] != live[field]:
            yield field
    for name, value in stored["limits"].items():
        own = live["limits"][name]
        if value < own if name == "binding_alignment" else value > own:
            yield name
    yield from (name for name, on in stored["features"].items() if on > live["features"][name])
    if any(shape not in live["matrix_shapes"] for shape in stored["matrix_shapes"]):
        yield "matrix_shapes"


def differences(stored: Profile, live: Profile) -> list[str]:
    """With the same driver any difference is Pumice's. Another driver may offer more."""
    if stored.get("driver_version") != live["driver_version"]:
        return list(_overstated(stored, live))
    return [field for field in live if stored.get(field) != live[field]]


def faults() -> Iterator[str]:
    for target, chip in _sources().items():
        if fields := differences(json.loads(_file(target).read_text()), _from_driver(chip)):
            yield (
                f"the target {target} differs from {chip.name} in {', '.join(fields)}. "
                "`platforms/drivers capture` rewrites it"
            )
