"""The Arm build under qemu. platforms/arm runs this."""

import os
import subprocess
from pathlib import Path

import pytest

TREE = Path(os.environ["PUMICE_ARM_TREE"])
GPU = ("--device", "llvmpipe", "--compute-units", "gpu_only")


@pytest.mark.parametrize("device", [GPU, ("--device", "cpu")], ids=["vulkan", "cpu"])
@pytest.mark.parametrize("name", ["resnet", "bert"])
def test_the_command_matches_pytorch(cases, name, device, tmp_path):
    (driver,) = TREE.glob("usr/share/vulkan/icd.d/lvp_icd*.json")
    environment = {"PATH": os.environ["PATH"], "VK_DRIVER_FILES": driver, "HOME": tmp_path}
    emulated = ["qemu-aarch64", "-cpu", "cortex-a72", "-L", TREE, os.environ["PUMICE_ARM_COMMAND"]]
    case = cases[name]
    run = ["run", case.model, "-i", case.input, "-o", tmp_path / "out", *device]
    subprocess.run([*emulated, *run], env=environment, check=True)
    (output,) = (tmp_path / "out").iterdir()
    case.assert_gave(output)
