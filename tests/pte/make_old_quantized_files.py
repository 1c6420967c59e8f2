"""Writes the files of quantized/ whose Vulkan operators only ExecuTorch 1.0 or 1.1 has.

Run it with each of those installed. The results are PyTorch's, from the quantised module.
"""

from importlib.metadata import version

import torch
import torch.nn.functional as F
from quantized_modules import INT8, codes, scales
from recording import calibrated, runtime_case
from torch import nn, randn
from writing import vulkan


class FloatsInAndOut(nn.Module):
    """1.0 fuses the quantising of the input into a layer, and leaves its result in floats."""

    def __init__(self):
        super().__init__()
        self.kernel, self.matrix, self.scales = codes(4, 8, 3, 2), codes(4, 8), scales(4)
        self.zeros = nn.Buffer(torch.zeros(4).long())

    def forward(self, x, rows):
        ops = torch.ops.quantized_decomposed

        def operands(x, weight):
            grid = (0.021, 3, *INT8)
            x = ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *grid), *grid)
            return x, ops.dequantize_per_channel(weight, self.scales, self.zeros, 0, *INT8)

        return F.conv2d(*operands(x, self.kernel)), F.linear(*operands(rows, self.matrix))


class CodesInAndOut(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.depthwise = nn.Conv2d(8, 4, (3, 2), (2, 1)), nn.Conv2d(8, 8, 3, groups=8)

    def forward(self, x, y):
        return self.dense(x), self.depthwise(y), x + y


if __name__ == "__main__":
    torch.manual_seed(0)
    release = {"1.0.0": "1_0", "1.1.0": "1_1"}[version("executorch")]
    calls = [(randn(1, 8, 5, 4), randn(3, 8) if release == "1_0" else randn(1, 8, 5, 4))]
    if release == "1_0":
        module = FloatsInAndOut()
    else:
        module = calibrated(CodesInAndOut(), calls, is_per_channel=True)
    runtime_case(f"quantized/static-vulkan_{release}", module, calls, vulkan(), eager=True)
