"""Finds the views that PyTorch must make itself.

Pumice's results are dense copies. That shows where a result of the graph shares its memory, has
gaps or repeats, and where an op reaches into the memory around its input. AOTAutograd also builds
a view of an input again from the strides and offset of the result that it is given.
"""

import operator
from collections import Counter
from typing import Any

import torch

from pumice.backend._description import hint_of, target_of

# These show each element of their input once, whatever the sizes.
_REARRANGEMENTS = {
    "alias", "detach", "permute", "squeeze", "t", "transpose", "unsqueeze", "view", "_unsafe_view",
}  # fmt: skip


def is_view(node: Any) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return getattr(node.target, "is_view", False) or target_of(node) == "aten._unsafe_view.default"


def _reads_by_strides(node: Any) -> bool:
    return node.op == "call_function" and "as_strided" in target_of(node)


def _keeps_layout(node: Any) -> bool:
    """A write to an input that has gaps gives a tensor with the same gaps."""
    value = node.meta.get("val")
    if node.op != "call_function" or not isinstance(value, torch.Tensor):
        return False
    if value.layout != torch.strided or not (node.args and isinstance(node.args[0], torch.fx.Node)):
        return False
    own = hint_of(value.numel() * value.element_size())
    return bool(own != hint_of(value.untyped_storage().nbytes()))


def _lineage(node: Any) -> list[Any]:
    """`node`, what its layout comes from, and so on. The last has a layout of its own."""
    nodes = [node]
    while is_view(nodes[-1]) or _keeps_layout(nodes[-1]):
        nodes.append(nodes[-1].args[0])
    return nodes


def _is_whole(lineage: list[Any]) -> bool:
    """Whether it is all of something that the graph computes, so that a copy is laid out alike."""
    *views, base = lineage
    names = {target_of(view).split(".")[1] for view in views}
    return base.op == "call_function" and names <= _REARRANGEMENTS


def views_that_must_alias(graph: Any) -> set[Any]:
    *_, output = graph.nodes
    results = [_lineage(node) for node in output.all_input_nodes]
    sharers = Counter(lineage[-1] for lineage in results)
    views = set()
    for lineage in results:
        if sharers[lineage[-1]] > 1 or not _is_whole(lineage):
            views.update(lineage[:-1])
    for node in filter(_reads_by_strides, graph.nodes):
        if not _is_whole(lineage := _lineage(node.args[0])):
            views.update([node, *lineage[:-1]])
    return views


def postpone(graph: Any, views: set[Any]) -> None:
    """Moves those that only the results need to the end, where they break no run of ops in two."""
    *nodes, first = graph.nodes
    last = {first}
    for node in reversed(nodes):
        if node in views and last.issuperset(node.users):
            first.prepend(node)
            last.add(first := node)
