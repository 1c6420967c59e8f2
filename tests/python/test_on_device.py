"""Results that stay on the GPU."""

import numpy as np
import pytest
import torch
from support import CPU, FP16, GPU, MIXED, assert_matches, save, tolerance_for
from torch.export import Dim

import pumice

WEIGHT = torch.randn(8, 8)


def step(x, state):
    y = (state + x @ WEIGHT).tanh()
    return y, y, y.t(), y[0].expand(3, 8), y > 0, x, x.shape[0]


def downloaded(results):
    return [np.asarray(y) if isinstance(y, pumice.DeviceArray) else y for y in results]


@pytest.fixture(scope="module")
def path():
    rows = {0: Dim("rows", max=99)}
    return save(step, (torch.randn(4, 8), torch.randn(4, 8)), dynamic_shapes=(rows, rows))


@pytest.mark.parametrize("options", [GPU, FP16, {**MIXED, "operator_blocklist": "aten.gt"}, CPU])
def test_results_feed_later_calls_and_never_change(path, options):
    model, tolerance = pumice.load(path, **options), tolerance_for(options)
    for rows in (4, 7):
        x, state = torch.randn(2, rows, 8)
        first = model.on_device(x, state)
        second = model.on_device(first[0], first[1])
        expected = step(x, state)
        assert (first[2].shape, first[4].dtype) == ((8, rows), "bool")
        assert_matches(model(second[0], state), model(np.asarray(second[0]), state))
        assert_matches(downloaded(first), expected, tolerance)
        assert_matches(downloaded(second)[:4], step(expected[0], expected[0])[:4], tolerance)


def test_any_model_takes_them_after_their_own_is_gone(path):
    x = torch.randn(4, 8)
    kept, expected = pumice.load(path, **GPU).on_device(x, x)[0], step(x, x)[0]
    for options in (GPU, CPU):
        assert_matches(pumice.load(save(torch.sin, (x,)), **options)(kept), expected.sin())
    with pytest.warns(UserWarning, match="converted to float16"):
        assert_matches(pumice.load(save(torch.neg, (x.half(),)), **GPU)(kept), -expected.half())
    with pytest.raises(pumice.Error, match="dimension 0 must be 2"):
        pumice.load(save(torch.sin, (x[:2],)), **GPU)(kept)
    for options, example in [(CPU, x), (GPU, x.half())]:
        with pytest.raises(pumice.Error, match="must be on the host, or be float"):
            pumice.load(save(lambda x: x.add_(1), (example,)), **options)(kept)


def append(cache, at, x):
    cache.index_copy_(0, at, x @ WEIGHT)
    return cache.sum(0)


@pytest.mark.parametrize("options", [GPU, FP16, {**MIXED, "operator_blocklist": "aten.sum"}, CPU])
def test_a_call_writes_them_in_place_wholly_or_not_at_all(options):
    expected, at, x = torch.zeros(4, 8), torch.tensor([0]), torch.randn(1, 8)
    model, tolerance = (
        pumice.load(save(append, (expected, at, x)), **options),
        tolerance_for(options),
    )
    cache = model.to_device(expected)
    for row in (2, 0, 3):
        at[0], x = row, torch.randn(1, 8)
        assert_matches(model(cache, at, model.to_device(x)), append(expected, at, x), tolerance)
        with pytest.raises(pumice.Error, match="out of range"):
            model(cache, at + 4, x)
        assert_matches(np.asarray(cache), expected, tolerance)
