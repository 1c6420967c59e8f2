"""Runs PyTorch models on any GPU with a Vulkan driver.

model = pumice.load("model.pt2", precision="fp16")
y = model(x)
"""

from pumice._core import DeviceError, Error, __version__
from pumice._model import Model, TensorInfo, devices, load, plan
from pumice._plan import Plan

Error.__module__ = DeviceError.__module__ = __name__

__all__ = [
    "DeviceError",
    "Error",
    "Model",
    "Plan",
    "TensorInfo",
    "__version__",
    "devices",
    "load",
    "plan",
]
