"""Attention over many keys: shared among workgroups, and skipped where a mask hides them."""

import json

import pytest
import torch
import torch.nn.functional as F
from support import (
    DEVICE,
    FRAGMENTS,
    GPU,
    STAGED,
    assert_matches,
    check,
    kernels_of,
    new_path,
    save,
    tolerance_for,
)

import pumice

attention = F.scaled_dot_product_attention
TIERS = {"shared": GPU, "staged": STAGED, "fragments": FRAGMENTS}
each_tier = pytest.mark.parametrize("options", TIERS.values(), ids=TIERS)


def splits_keys(path, options):
    return any("keys split" in kernel["variant"] for kernel in kernels_of(path, **options))


@each_tier
def test_few_queries_share_their_keys_among_workgroups(options):
    def twice(q, k, v):  # The second finds the counters as the first has left them.
        return attention(attention(q, k, k) * 4, k, v)

    inputs = torch.randn(1, 2, 3, 16) * 3, torch.randn(1, 2, 2101, 16), torch.randn(1, 2, 2101, 10)
    assert splits_keys(check(twice, *inputs, units=[options]), options)


def test_keys_are_not_shared_without_the_tier():
    target = new_path(".json")
    target.write_text(
        json.dumps(DEVICE | {"features": DEVICE["features"] | {"workgroup_handoff": False}})
    )
    options = GPU | {"target": target}
    inputs = [torch.randn(1, 1, length, 16) for length in (1, 2101, 2101)]
    assert not splits_keys(check(attention, *inputs, units=[options]), options)


@each_tier
def test_shares_follow_the_sizes_and_the_mask_of_each_call(options):
    def inputs(queries, keys, first, end):
        visible = (torch.arange(keys) >= first) & (torch.arange(keys) < end)
        return *(torch.randn(1, 2, n, 16) for n in (queries, keys, keys)), visible.expand(
            1, keys
        ).clone()

    queries, keys = torch.export.Dim("queries"), torch.export.Dim("keys")
    path = save(
        attention,
        inputs(2, 1100, 0, 9),
        dynamic_shapes=[{2: queries}, {2: keys}, {2: keys}, {1: keys}],
    )
    assert splits_keys(path, options)
    model = pumice.load(path, **options)
    for sizes in [
        (2, 2500, 0, 2500),
        (3, 2500, 700, 2400),
        (2, 2500, 2490, 2499),
        (2, 1100, 0, 9),
        (2, 1100, 0, 0),
        (40, 600, 100, 600),
    ]:
        given = inputs(*sizes)
        assert_matches(model(*given), attention(*given), tolerance_for(options))


@pytest.mark.parametrize("options", [GPU, STAGED], ids=["shared", "staged"])
def test_tiles_outside_a_window_are_skipped(options):
    length, window = 1100, 50
    q, k, v = (torch.randn(1, 2, length, 8) for _ in range(3))
    mask = (torch.arange(length)[:, None] - torch.arange(length)).abs() <= window
    model = pumice.load(check(attention, q, k, v, mask, units=[options]), **options)
    # Only a query that reads one of these would see it.
    expected = attention(q, k, v, mask)[..., 400:700, :]
    v[..., [0, -1], :] = torch.nan
    assert_matches(model(q, k, v, mask)[..., 400:700, :], expected, tolerance_for(options))
