"""Runs PyTorch models on any GPU with a Vulkan driver.

pumice.accelerate(module)  # in place: its own calls now run on the GPU

model = pumice.load("model.pt2", precision="fp16")
y = model(x)

model = pumice.compile(module, (x,))  # exports and loads in one step
model = torch.compile(module, backend="pumice")
"""

from pumice._accelerate import accelerate, restore
from pumice._arrays import DeviceArray
from pumice._compile import compile
from pumice._core import DeviceError, Error, __version__
from pumice._model import Model, TensorInfo, devices, load, pack, plan
from pumice._plan import Plan

Model.__module__ = __name__  # the name that pickles hold

__all__ = [
    "DeviceArray",
    "DeviceError",
    "Error",
    "Model",
    "Plan",
    "TensorInfo",
    "__version__",
    "accelerate",
    "compile",
    "devices",
    "load",
    "pack",
    "plan",
    "restore",
]
