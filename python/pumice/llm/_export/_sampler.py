"""Sampling as programs, so that logits need not leave the GPU. `Sampler` is their definition."""

import functools
from typing import Any

import torch

from pumice.llm._device_sampling import FEW, NO_TOKEN, NOT_FINITE
from pumice.llm._export._tracing import trace


def _edit(logits: Any, tokens: Any, terms: Any, allowed: Any) -> Any:
    """Applies each row's `Edits`. Rows are padded with the token after the last."""
    rows, count = torch.nn.functional.pad(logits[:, 0], (0, 1)), logits.shape[2]
    before, if_negative, if_positive, after = terms.unbind(2)
    old = rows.gather(1, tokens) + before
    rows = rows.scatter(1, tokens, old * torch.where(old < 0, if_negative, if_positive) + after)
    bits = (allowed[:, :, None] >> torch.arange(32, dtype=torch.int32)) & 1
    # A sum keeps NaN, which must not be hidden.
    return (rows[:, :count] + torch.where(bits.flatten(1)[:, :count] == 1, 0, -torch.inf))[:, None]


def _or_fault(tokens: Any, best: Any) -> Any:
    fault = torch.where(best == -torch.inf, NO_TOKEN, NOT_FINITE)
    return torch.where(best.isfinite(), tokens, fault)


def _likeliest(logits: Any) -> Any:
    best, tokens = logits[:, 0].max(1)
    return _or_fault(tokens, best)


def _draw(ranked: int, logits: Any, settings: Any) -> Any:
    """Top-k and top-p give a least logit, from among the `ranked` greatest. The draw then goes
    through the tokens in their own order, so it does not depend on how many were ranked."""
    logits, count = logits[:, 0], logits.shape[2]
    temperature, top_k, top_p, min_p, chance = settings[:, :, None].unbind(1)
    best, likeliest = logits.max(1, keepdim=True)
    weights = ((logits - best) / temperature).exp()
    is_kept = weights >= min_p
    if ranked:
        greatest = logits.topk(ranked).values
        is_in_k = torch.arange(ranked) < top_k
        shares = torch.where(is_in_k, ((greatest - best) / temperature).exp(), 0)
        totals = shares.cumsum(1)
        is_in = is_in_k & ((totals - shares < top_p * totals[:, -1:]) | (top_p >= 1))
        least = torch.where(is_in, greatest, best).amin(1, keepdim=True)
        is_kept = is_kept & ((logits >= least) | ((top_k >= count) & (top_p >= 1)))
    weights = torch.where(is_kept, weights, 0)
    totals = weights.cumsum(1)
    # Sums that are rounded apart need not ascend, so a search could end on a token of no weight.
    is_past = (totals > chance * totals[:, -1:]) & (weights > 0)
    drawn = torch.where(is_past, torch.arange(count, dtype=torch.int32), count).amin(
        1, keepdim=True
    )
    return _or_fault(torch.where((drawn < count) & (temperature > 0), drawn, likeliest), best)[:, 0]


class _Function(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, function: Any) -> None:
        super().__init__()
        self._function = function

    def forward(self, *inputs: Any) -> Any:
        return self._function(*inputs)


def trace_sampler(vocabulary: int, slots: int) -> dict[str, Any]:
    rows = min(slots, 2)
    texts = {0: torch.export.Dim("texts", min=1, max=slots)} if slots > 1 else {}
    listed = {**texts, 1: torch.export.Dim("edited", min=1, max=vocabulary + 1)}
    logits = torch.zeros(rows, 1, vocabulary), texts
    settings = torch.zeros(rows, 5), texts
    edits = [
        (torch.zeros(rows, 2, dtype=torch.int64), listed),
        (torch.zeros(rows, 2, 4), listed),
        (torch.zeros(rows, -(-vocabulary // 32), dtype=torch.int32), texts),
    ]
    methods = {
        "likeliest": (_likeliest, [logits]),
        "edit": (_edit, [logits, *edits]),
        "draw": (functools.partial(_draw, 0), [logits, settings]),
        "draw_from_few": (functools.partial(_draw, min(FEW, vocabulary)), [logits, settings]),
        "draw_from_ranked": (functools.partial(_draw, vocabulary), [logits, settings]),
    }
    return {
        name: trace(_Function(function), (*(x for x, _ in inputs),), ((*(s for _, s in inputs),),))
        for name, (function, inputs) in methods.items()
    }
