"""Every test runs under the validation layers, and fails if they report anything."""

import ctypes
import os
import tempfile
from pathlib import Path

import pytest

# Before the loader starts. The last is how layers before 1.3.250 check synchronisation.
os.environ["VK_INSTANCE_LAYERS"] = "VK_LAYER_KHRONOS_validation"
os.environ["VK_LAYER_SETTINGS_PATH"] = str(Path(__file__).parents[1] / "vk_layer_settings.txt")
os.environ["VK_LAYER_ENABLES"] = "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT"
CACHE = tempfile.TemporaryDirectory(prefix="pumice-tests-")
os.environ["PUMICE_CACHE_DIR"] = CACHE.name


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    slow = [item for item in items if item.get_closest_marker("slow")]
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


@pytest.fixture(scope="session", autouse=True)
def layers_are_loaded():
    import pumice

    assert pumice.devices(), "the tests need a Vulkan device; lavapipe will do"
    assert "khronos_validation" in Path("/proc/self/maps").read_text()


@pytest.fixture(autouse=True)
def no_validation_errors(capfd):
    import torch

    torch.manual_seed(0)
    yield
    ctypes.CDLL(None).fflush(None)
    printed = "".join(capfd.readouterr())
    assert "Validation Error" not in printed, printed[:4000]
