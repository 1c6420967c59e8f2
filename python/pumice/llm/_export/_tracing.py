"""What the exports of all kinds of model share."""

import contextlib
import io
from typing import Any

import torch
from torch.export.graph_signature import InputKind


class Wrapper(torch.nn.Module):  # type: ignore[misc]
    """Adopting the children keeps module paths, such as `lm_head`, as the model has them."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        for name, child in model.named_children():
            self.add_module(name, child)
        self._forward = model.forward


def trace(module: Any, inputs: tuple[Any, ...], sizes: tuple[Any, ...]) -> Any:
    # PyTorch prints the whole graph when it fails.
    with torch.no_grad(), contextlib.redirect_stderr(io.StringIO()):
        try:
            return torch.export.export(module, inputs, dynamic_shapes=sizes, strict=False)
        except RuntimeError as error:  # The rest is advice for the model's author.
            gist = str(error).partition("\n\n")[0]
            raise RuntimeError(
                f"PyTorch cannot trace it with a length that varies: {gist}"
            ) from error


def _has_effect(node: Any) -> bool:
    """PyTorch would also keep attention, which could draw numbers, and its checks of dtypes."""
    if node.target is torch.ops.aten._assert_tensor_metadata.default:
        return False
    return bool(node.is_impure(impure_random=False))


def without_unused(program: Any) -> Any:
    """Each method of a file has its own copy of the weights, so it keeps only those it reads."""
    graph, specs = program.graph, program.graph_signature.input_specs
    graph.eliminate_dead_code(_has_effect)
    for node, spec in [*zip(graph.find_nodes(op="placeholder"), specs, strict=True)]:
        if not node.users and spec.kind != InputKind.USER_INPUT:
            graph.erase_node(node)
            specs.remove(spec)
            program.state_dict.pop(spec.target, None)
            program.constants.pop(spec.target, None)
    program.graph_module.recompile()
    return program


def is_close(ours: Any, expected: Any, dtype: Any) -> bool:
    """Over the finite values. Others are an error when the model runs."""
    expected = expected.float()
    is_finite = expected.isfinite()
    tolerance = 1e-3 if dtype.itemsize > 2 else 0.1
    return bool((ours - expected)[is_finite].norm() <= tolerance * expected[is_finite].norm())
