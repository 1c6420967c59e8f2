"""Writes the .pte files that only an earlier release makes. Run it with each of those installed."""

from importlib.metadata import version

import torch
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from modules import Clamped, Lookup
from torch import randn
from writing import case

if __name__ == "__main__":
    torch.manual_seed(0)
    name, module, inputs = {
        "0.7.0": ("lookup", Lookup(), (randn(4, 4),)),
        "1.0.0": ("clamped", Clamped(), (randn(1, 2, 4, 4), randn(1, 2, 4, 4))),
    }[version("executorch")]
    case(name, module, [inputs], {"old": {"partitioners": [VulkanPartitioner()]}})
