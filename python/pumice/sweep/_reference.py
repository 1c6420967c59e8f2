"""What eager PyTorch gives for a block."""

import copy
import functools
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from pumice.sweep._blocks import Block
from pumice.sweep._choosing import Experts
from pumice.sweep._packed import round_weights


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


def has_layer_weights(module: nn.Module) -> bool:
    """Whether it has any that the option `weights` quantises."""
    return any(isinstance(m, nn.Linear | nn.Embedding | Experts) for m in module.modules())


def expected_results(
    block: Block, path: Path, bits: int | None, group_size: int | None
) -> list[list[Tensor]]:
    """The results of each call. A float16 block runs in float32, so that it adds no error."""
    module = copy.deepcopy(block.module).float()
    if bits:
        round_weights(module, path, weights=f"int{bits}", weight_group_size=group_size)
    device = reference_device()
    module.to(device)
    results = []
    with sdpa_kernel(SDPBackend.MATH):
        for call in block.calls:
            inputs = [(x.float() if x.is_floating_point() else x).to(device) for x in call]
            results.append([y.cpu() for y in tree_leaves(module(*inputs))])
    return results
