"""In attention that is written out, a fill replaces a score and an added mask is added to it."""

import pytest
import torch
import torch.nn.functional as F
from support import BASE_TIER, FRAGMENTS, GPU, STAGED, assert_matches, check, save
from torch import nn

import pumice

INF, NAN, LOWEST = torch.inf, torch.nan, torch.finfo().min

# Each takes the products, two masks and a bias.
FILLS = {
    "-inf": lambda s, a, b, bias: (s / 4).masked_fill(a, -INF),
    "-1e9": lambda s, a, b, bias: s.masked_fill(a, -1e9),
    "-1e4 then a bias": lambda s, a, b, bias: (s / 4).masked_fill(a, -1e4) + bias,
    "a bias then the lowest": lambda s, a, b, bias: torch.where(~a, s / 4 + bias, LOWEST),
    "before the scale": lambda s, a, b, bias: s.masked_fill(a, -1e9) * 0.3 + 2 * bias,
    "several": lambda s, a, b, bias: (s.masked_fill(b, -INF) / 4 + bias).masked_fill(a, -1e4),
    "zero": lambda s, a, b, bias: (s / 4).masked_fill(a, 0),
}
ADDITIONS = {
    "-inf": lambda s, a, b, bias: s / 4 + torch.where(a, -INF, 0),
    "-1e4": lambda s, a, b, bias: s / 4 - 1e4 * a,
    "after a fill": lambda s, a, b, bias: s.masked_fill(b, -1e9) / 4 + torch.where(a, -1e4, 0),
}


def attention_with(masking):
    return lambda q, k, v, *masks: masking(q @ k.mT, *masks).softmax(-1) @ v


def inputs_with(padding, keys=37, depth=16):
    """The last keys hold `padding` and are masked, and so are the first two rows, wholly."""
    q, k, v = (2 * torch.randn(2, length, depth) for length in (6, keys, keys))
    k[0, -len(padding) :] = torch.tensor(padding)[:, None]
    a, b = torch.rand(2, 6, keys) < 0.3
    a[:2], a[:, -len(padding) :] = True, True
    return q, k, v, a, b, torch.randn(2, 1, keys)


def variants_of(path, options):
    return [kernel["variant"] for kernel in pumice.plan(path, **options).to_dict()["kernels"]]


def assert_fused(path, options):
    kinds = [variant.split()[0] for variant in variants_of(path, options)]
    assert kinds.count("attention") == 1 and "matmul" not in kinds


@pytest.mark.parametrize("name", FILLS)
def test_a_fill_replaces_the_score(name):
    inputs = inputs_with([NAN, INF, -INF, 1e12])
    assert_fused(check(attention_with(FILLS[name]), *inputs, units=[GPU]), GPU)


@pytest.mark.parametrize(
    "options", [BASE_TIER, STAGED, FRAGMENTS], ids=["base tier", "staged", "fragments"]
)
def test_fills_on_each_tier(options):
    inputs = inputs_with([NAN, INF, 6e4])
    assert_fused(check(attention_with(FILLS["several"]), *inputs, units=[options]), options)


@pytest.mark.parametrize("name", ADDITIONS)
def test_an_added_mask_is_added(name):
    attend = attention_with(ADDITIONS[name])
    path = save(attend, inputs_with([0.0]))
    model = pumice.load(path, **GPU)
    for padding in (NAN, 1e12):
        inputs = inputs_with([padding])
        # Next to -1e4, a float32 score has steps of 1e-3.
        assert_matches(model(*inputs), attend(*inputs), 1e-3)


def test_fills_with_a_head_too_wide_for_the_template():
    q, *rest = inputs_with([NAN, 1e12], depth=264)
    check(attention_with(FILLS["several"]), q / 8, *rest, units=[GPU])


def test_fills_of_one_key_and_of_dynamic_lengths():
    attend = attention_with(FILLS["-1e4 then a bias"])
    keys = torch.export.Dim("keys", min=1, max=500)
    shapes = [None, {1: keys}, {1: keys}, {1: keys}, {1: keys}, {2: keys}]
    path = save(attend, inputs_with([NAN]), dynamic_shapes=shapes)
    model = pumice.load(path, **GPU)
    for length in (1, 5, 131):
        inputs = inputs_with([NAN], keys=length)
        assert_matches(model(*inputs), attend(*inputs))
    assert_fused(path, GPU)


def test_fills_of_constants_are_folded_alike():
    q, k, v, *masks = (each.clone() for each in inputs_with([NAN, 1e12]))
    attend = attention_with(FILLS["several"])
    check(lambda x: x + attend(q, k, v, *masks), torch.randn(2, 6, 16), units=[GPU])


class OverCache(nn.Module):
    """The last key of the cache is masked, and holds `stale`."""

    def __init__(self, attend, stale):
        super().__init__()
        self.attend = attend
        self.register_buffer("keys", torch.randn(2, 300, 8))
        self.register_buffer("values", torch.randn(2, 300, 8))
        self.keys[:, -1] = stale

    def forward(self, x, positions):
        self.keys.index_copy_(1, positions, x)
        return self.attend(x, self.keys, self.values, torch.arange(300) > positions[:, None])


@pytest.mark.parametrize(
    ("attend", "stale"),
    [
        (attention_with(lambda s, hidden: s.masked_fill(hidden, -INF)), NAN),
        (attention_with(lambda s, hidden: (s - 1e12).masked_fill(hidden, -1e9)), 1e12),
        (lambda q, k, v, hidden: F.scaled_dot_product_attention(q, k, v, -1e9 * hidden), 1e12),
    ],
    ids=["filled", "below the fill", "outweighed"],
)
def test_keys_of_a_cache_are_skipped_only_if_they_cannot_count(attend, stale):
    module = OverCache(attend, stale)
    inputs = torch.rand(2, 3, 8), torch.tensor([4, 5, 6])
    model = pumice.load(save(module, inputs), **GPU)
    assert_matches(model(*inputs), module(*inputs))
