"""The built-in targets that are captured from Mesa's drivers."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import debian
from .chips import CHIPS

CHIP_OF_TARGET = {"adreno": "turnip-a750", "amd-rdna3": "radv-navi31", "intel-xe": "anv-dg2"}
# The last two follow from the architecture at each load. The rest mean nothing on a fake device.
LEFT_OUT = ["index", "uuid", "memory_bytes", "core", "costs"]

Profile = dict[str, Any]


def _file(target: str) -> Path:
    return debian.ROOT / "src/device/targets" / f"{target}.json"


def _from_driver(target: str) -> Profile:
    profile = CHIPS[CHIP_OF_TARGET[target]].profile()
    return {field: value for field, value in profile.items() if field not in LEFT_OUT}


def capture() -> None:
    for target in CHIP_OF_TARGET:
        _file(target).write_text(json.dumps(_from_driver(target), indent=2, sort_keys=True) + "\n")
        print(f"Wrote {_file(target)} from {CHIP_OF_TARGET[target]}")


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
    for target, chip in CHIP_OF_TARGET.items():
        if fields := differences(json.loads(_file(target).read_text()), _from_driver(target)):
            yield (
                f"the target {target} differs from {chip} in {', '.join(fields)}. "
                "`platforms/drivers capture` rewrites it"
            )
