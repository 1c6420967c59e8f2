"""What a report says of the computer and its software."""

import importlib.metadata
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pumice
from pumice import _core

LIBRARIES = ("torch", "torchvision", "transformers")


def describe_system() -> dict[str, Any]:
    return {
        "os": platform.platform(),
        "processor": f"{_core.processor_name()} ({platform.machine()})",
        "cores": os.cpu_count(),
    }


def versions() -> dict[str, str]:
    return {
        "pumice": pumice.__version__,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in ("numpy", *LIBRARIES)},
    }


def profiles(folder: Path) -> Iterator[dict[str, Any]]:
    """A part that needs no PyTorch. A profile is a valid target without its UUID."""
    devices = pumice.devices()
    for device in devices:
        del device["uuid"]
    yield {"devices": devices}
