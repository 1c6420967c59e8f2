"""What eager PyTorch gives for a block."""

import copy
import functools

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from pumice.sweep._blocks import Block


@functools.cache
def reference_device() -> str:
    """CUDA if it works, set to plain float32: no TF32, and none of cuDNN's transforms."""
    if not torch.cuda.is_available():
        return "cpu"
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.enabled = False
    try:
        x = torch.full((256, 256), 1 + 2**-14, device="cuda")
        return "cuda" if torch.equal(x @ torch.eye(256, device="cuda"), x) else "cpu"
    except RuntimeError:  # This build of PyTorch has no kernels for the card.
        return "cpu"


def layer_weights(module: nn.Module) -> list[Tensor]:
    """Those that the option `weights` quantises."""
    return [m.weight for m in module.modules() if isinstance(m, nn.Linear | nn.Embedding)]


def dequantised(weight: Tensor, bits: int, group_size: int) -> Tensor:
    """The format that docs/llm.md gives."""
    rows, length = weight.shape
    filled = torch.cat([weight, weight[:, -1:].expand(rows, -length % group_size)], 1)
    groups = filled.view(rows, -1, group_size)
    base = groups.amin(2, keepdim=True).bfloat16().float()
    step = ((groups.amax(2, keepdim=True) - base).abs() / (2**bits - 1)).bfloat16().float()
    codes = ((groups - base) / step.clamp(min=1e-38)).round().clamp(0, 2**bits - 1)
    return (codes * step + base).view(rows, -1)[:, :length]


def expected_results(block: Block, bits: int | None, group_size: int | None) -> list[list[Tensor]]:
    """The results of each call. A float16 block runs in float32, so that it adds no error."""
    module = copy.deepcopy(block.module).float()
    if bits and group_size:
        for weight in layer_weights(module):
            weight.copy_(dequantised(weight, bits, group_size))
    device = reference_device()
    module.to(device)
    results = []
    with sdpa_kernel(SDPBackend.MATH):
        for call in block.calls:
            inputs = [(x.float() if x.is_floating_point() else x).to(device) for x in call]
            results.append([y.cpu() for y in tree_leaves(module(*inputs))])
    return results
