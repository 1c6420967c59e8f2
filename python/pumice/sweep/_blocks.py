"""From a seed to a block: a small model, its weights and the inputs of its calls."""

import itertools
import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from pumice.sweep import (
    _attention,
    _choosing,
    _convolutions,
    _products,
    _quantized,
    _reductions,
    _resampling,
    _sequences,
    _solving,
)
from pumice.sweep._draw import Call, Draw, Recipe

# Seeds take these in turn. Those with the most kernels to choose from come more than once.
FAMILIES: list[Callable[[Draw], Recipe]] = [
    *(_products.like_layers, _convolutions.convolution, _attention.attention),
    *(_reductions.norm, _products.linear, _convolutions.bottleneck),
    *(_attention.cached_attention, _reductions.reduction, _products.feed_forward),
    *(_convolutions.depthwise, _products.like_branches, _reductions.softmax_or_scan),
    *(_products.batched_product, _convolutions.transposed, _attention.self_attention),
    *(_products.deep_product, _convolutions.stem, _reductions.picture_norm),
    *(_products.like_layers, _convolutions.like_convolutions, _products.projections),
    *(_attention.attention, _products.few_rows, _reductions.pool),
    *(_products.linear, _convolutions.convolution, _products.embedding),
    *(_products.like_layers, _attention.attention, _reductions.softmax_or_scan),
    *(_reductions.long_rows, _attention.long_attention, _sequences.recurrent),
    *(_resampling.resampling, _attention.long_attention, _sequences.filling),
    *(_reductions.binning, _reductions.long_rows, _choosing.experts),
    *(_choosing.selection, _solving.fourier, _choosing.detection),
    *(_solving.elimination, _choosing.experts, _quantized.ggml_blocks),
    *(_quantized.integer_weights, _quantized.ggml_blocks, _quantized.byte_products),
    *(_attention.slotted_attention, _attention.decoder_layer, _products.normed_stream),
    *(_convolutions.widened_window, _products.few_rows),
]
# The most elements in a tensor, and operations in a block. The first keeps every tensor within the
# least binding range, and the second keeps a reference on one core to about a second.
_LIMITS = 6_500_000, 3e10
_SMALL_LIMITS = 60_000, 2e7
# The norm of fewer results may be near 0 by chance, and then any rounding is a large error.
_FEWEST_RESULTS = 32


@dataclass(frozen=True)
class Block:
    description: str
    module: nn.Module
    calls: list[Call]


class _Cost(TorchFunctionMode):  # type: ignore[misc]
    """Finds the largest tensor that a module reads or makes, and counts its products' work."""

    elements = flops = 0

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        tensors = [x for x in (*args, result) if isinstance(x, Tensor)]
        self.elements = max([self.elements, *(x.numel() for x in tensors)])
        if function in (F.linear, Tensor.matmul, Tensor.__matmul__):
            self.flops += 2 * result.numel() * args[0].shape[-1]
        elif function in (F.conv1d, F.conv2d, F.conv3d):
            self.flops += 2 * result.numel() * math.prod(args[1].shape[1:])
        elif function in (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d):
            self.flops += 2 * args[0].numel() * math.prod(args[1].shape[1:])
        elif function is F.scaled_dot_product_attention:
            self.flops += 2 * (args[0].numel() + result.numel()) * args[1].shape[-2]
            # A quarter of the scores, which only the reference stores.
            scores = math.prod(result.shape[:-1]) * args[1].shape[-2]
            self.elements = max(self.elements, scores // 4)
        return result


@torch.no_grad()  # type: ignore[untyped-decorator]
def _is_usable(recipe: Recipe, is_small: bool) -> bool:
    if recipe.is_checked:
        return True
    most_elements, most_flops = _SMALL_LIMITS if is_small else _LIMITS
    if any(x.numel() > most_elements for call in recipe.calls for x in call):
        return False
    cost = _Cost()
    for call in recipe.calls:
        with cost:
            results = tree_leaves(recipe.module.eval()(*call))
        fewest = min(y.numel() for y in results)
        if cost.elements > most_elements or cost.flops > most_flops or fewest < _FEWEST_RESULTS:
            return False
    return True


def randomize(module: nn.Module) -> None:
    """Weights that keep values near 1, and statistics that are not trivial."""
    for layer in module.modules():
        for name, tensor in [*layer.named_parameters("", False), *layer.named_buffers("", False)]:
            if not tensor.is_floating_point():
                continue
            if tensor.dim() == 1 and name in ("weight", "running_var"):
                tensor.data.uniform_(0.6, 1.4)
            elif tensor.dim() == 1:
                tensor.data.normal_(0, 0.2)
            elif isinstance(layer, nn.RNNBase):  # Small, so that errors fade from step to step.
                tensor.data.normal_(0, 0.5 * tensor.shape[1] ** -0.5)
            elif not name.endswith("weight") or isinstance(layer, nn.Embedding):
                tensor.data.normal_()
            else:
                results = getattr(layer, "out_channels", tensor.shape[0])
                tensor.data.normal_(0, (tensor.numel() / results) ** -0.5)


def _describe(family: str, recipe: Recipe) -> str:
    text = re.sub(r"\(\w+\): ", "", repr(recipe.module))
    text = re.sub(r"(?<=\()\n *|\n *(?=\))", "", text)
    text = re.sub(r"\n *", ", ", text)
    text = re.sub(r"\w+_features=|, (eps|momentum|track_running_stats)=[^,)]+|\(\)", "", text)
    calls = (", ".join(str(list(x.shape)) for x in call) for call in recipe.calls)
    return f"{family.replace('_', ' ')}: {text} on {' then '.join(calls)}"


def make_block(seed: int, is_small: bool) -> Block:
    family = FAMILIES[seed % len(FAMILIES)]
    is_dynamic = random.Random(f"dynamic {seed}").random() < 0.25

    def build(attempt: int, device: str) -> Recipe:
        with torch.device(device):
            return family(Draw(f"{seed} {attempt}", is_small=is_small, is_dynamic=is_dynamic))

    attempt = next(n for n in itertools.count() if _is_usable(build(n, "meta"), is_small))
    torch.manual_seed(seed)
    recipe = build(attempt, "cpu")
    randomize(recipe.module)
    module = recipe.module.eval().requires_grad_(False)
    return Block(_describe(family.__name__, recipe), module, recipe.calls)
