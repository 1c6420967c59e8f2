"""pumice._unchanged, with real calls. test_rule_as_pytorch.py tries it with tracing."""

import collections
import functools
import random

import numpy as np
import pytest
import torch
from torch import nn

from pumice._unchanged import unchanged

CALLS = 0


@functools.cache
def memoized(n):
    return [n]


class Slotted:
    __slots__ = ("count", "later")


class Restless(nn.Module):
    made = 0

    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.BatchNorm1d(2))
        self.log, self.queue, self.seen = [], collections.deque([1], 3), {1}
        self.table = {"a": [1], "b": 2}
        self.array, self.tensor, self.moved = np.zeros(2), torch.zeros(2), torch.zeros(2)
        self.slotted, self.generator = Slotted(), np.random.default_rng(0)
        self.slotted.count, self.own = 0, random.Random(0)

    def forward(self, x):
        global CALLS
        CALLS += 1
        Restless.made += 1
        self.inner(x)
        self.inner.eval().requires_grad_(False).register_forward_hook(print)
        self.inner.append(nn.ReLU())
        self.log.append(memoized(1))
        self.queue.append(2)
        self.seen.add(2)
        self.table["a"].append(2)
        self.table["a"] = self.table.pop("a")
        self.array += self.own.random() + self.generator.random()
        self.tensor.data += 1
        self.moved.data = torch.ones(3)
        self.slotted.count = self.slotted.later = self.added = 1
        raise ZeroDivisionError

    def describe(self):
        norm = self.inner[0]
        generators = self.own.getstate(), self.generator.bit_generator.state
        flags = norm.training, norm.weight.requires_grad, self.inner._forward_hooks
        slots = self.slotted.count, hasattr(self.slotted, "later")
        shared = CALLS, Restless.made, memoized.cache_info().currsize
        return repr([vars(self), self.state_dict(), generators, flags, slots, shared])


def test_everything_is_put_back():
    module = Restless()
    before, log = module.describe(), module.log
    with pytest.raises(ZeroDivisionError), unchanged(module):
        module(torch.randn(3, 2))
    assert module.describe() == before
    assert module.log is log
