"""Inputs and results that cross in pieces, and the memory that results use again."""

import numpy as np
import pytest
import torch
from support import FP16, GPU, MIXED, assert_matches, check, randomize, save
from torch import nn

import pumice

SHAPE = 1201, 1003  # three pieces, of which the last is ragged


def address_of(array):
    return array.__array_interface__["data"][0]


def test_late_inputs_and_early_results():
    def staggered(early, late, small):
        first = early.relu()
        return first, first.sum(0).softmax(0) * late + small, first, first[5:].T

    inputs = torch.randn(SHAPE), torch.randn(SHAPE), torch.randn(SHAPE[1])
    path = check(staggered, *inputs, units=[GPU, {**MIXED, "operator_blocklist": ["aten.softmax"]}])
    first, _, again, _ = pumice.load(path, **GPU)(*(x.numpy() for x in inputs))
    assert not np.shares_memory(first, again)


def test_inputs_of_other_layouts_and_dtypes():
    model = pumice.load(save(lambda x: x + 1, (torch.empty(SHAPE),)), **GPU)
    for x in (torch.randn(SHAPE[::-1]).T, torch.randn(SHAPE[1]).expand(SHAPE)):
        assert_matches(model(x), x + 1)


def test_memory_is_used_again_only_once_nobody_has_it():
    model = pumice.load(save(lambda x: x + 1, (torch.empty(SHAPE),)), **GPU)
    results = [model(np.full(SHAPE, n, np.float32))[7:] for n in range(5)]
    assert [set(np.unique(result)) for result in results] == [{n + 1} for n in range(5)]
    last = address_of(results.pop())
    obstacle = np.ones(SHAPE, np.float32)  # It would take the memory, had that been freed.
    assert address_of(model(obstacle)[7:]) == last
    del model
    assert (results[-1] == 4).all()


@pytest.mark.parametrize("held", [0, 1, 2, 5])
def test_results_stay_as_they_were_however_many_are_held(held):
    shapes = [{0: torch.export.Dim("rows")}]
    path = save(lambda x: (x + 1, x[0] * 2), (torch.empty(50, 1000),), dynamic_shapes=shapes)
    model, results = pumice.load(path, **GPU), []
    for n, rows in enumerate([50] * 12 + [3, 40, 300] * 2 + [301] * 20):
        results.append((n, *model(np.full((rows, 1000), n, np.float32))))
        assert all((a == own + 1).all() and (b == 2 * own).all() for own, a, b in results)
        del results[: max(len(results) - held, 0)]


def test_an_overflow_in_the_last_piece_takes_back_what_has_run():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(SHAPE[1], 8)
            self.register_buffer("calls", torch.zeros(8))

        def forward(self, step, x):
            return self.linear(x).amax(0) * self.calls.add_(step).softmax(0), self.calls.clone()

    module, inputs = randomize(Counting()), (torch.arange(8.0), torch.randn(SHAPE))
    model = pumice.load(save(module, inputs), **FP16)
    inputs[1][-1, -1] = 1e6
    with pytest.warns(UserWarning, match="float32"), torch.no_grad():
        assert_matches(model(*inputs), module(*inputs))
