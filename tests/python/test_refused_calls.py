"""A call that is refused after its kernels have run leaves the state as it was."""

import copy
import json

import pytest
import torch
from support import BASE_TIER, CPU, DEVICE, GPU, MIXED, assert_matches, save
from torch import nn

import pumice


class Cached(nn.Module):
    """Writes every kind of state, and only then looks up an index that may be bad."""

    def __init__(self, dtype):
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("total", torch.randn(3, 5))
        self.register_buffer("cache", torch.randn(2, 1000, 5).to(dtype))
        self.register_buffer("tally", torch.randn(5000))

    def forward(self, x, positions, lookup):
        self.count.add_(1)
        self.total.add_(x)
        self.cache.index_copy_(1, (positions[0] + torch.arange(3)) % 1000, self.rows(x))
        # Positions may repeat, and the second write covers the first in part.
        self.tally.index_add_(0, positions, x[:, 0])
        self.tally.index_add_(0, positions + 1, x[:, 1])
        found = self.tally.sin()[(lookup + 0 * self.cache[0, 0, 0]).long()]
        return found, self.count.clone(), self.total.clone(), self.cache.clone(), self.tally.clone()

    def rows(self, x):
        return x.expand(2, 3, 5).to(self.cache.dtype)


def impatient(folder):
    """Each kernel is a submission of its own."""
    path = folder / "impatient.json"
    path.write_text(
        json.dumps({**DEVICE, "tuning": {**DEVICE["tuning"], "flops_per_submission": 1e3}})
    )
    return {**GPU, "target": path}


PLACEMENTS = {
    "gpu": lambda _: GPU,
    "base tier": lambda _: BASE_TIER,
    "partitions": lambda _: {**MIXED, "operator_blocklist": "aten.sin"},
    "failing on the cpu": lambda _: {**MIXED, "operator_blocklist": "aten.index"},
    "submissions": impatient,
    "cpu": lambda _: CPU,
}


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_counters_accumulators_and_caches_are_put_back(placement, tmp_path):
    module = Cached(torch.float16 if placement == "base tier" else torch.float32)
    example = torch.randn(3, 5), torch.tensor([0, 1, 2]), torch.zeros(1)
    model = pumice.load(save(copy.deepcopy(module), example), **PLACEMENTS[placement](tmp_path))
    if placement != "cpu":
        variants = [kernel["variant"] for kernel in model.plan().to_dict()["kernels"]]
        assert variants.count("undo log") == 3
    for positions in ([7, 8, 7], [999, 0, 999], [8, 8, 8]):
        x, positions = torch.randn(3, 5), torch.tensor(positions)
        with pytest.raises(pumice.Error, match="index 9000 is out of range"):
            model(x, positions, torch.tensor([9000.0]))
        with pytest.raises(pumice.Error, match="out of range"):
            model(x, torch.tensor([3, 6000, 4]), torch.zeros(1))
        assert_matches(model(x, positions, example[2]), module(x, positions, example[2]))


def test_a_cache_is_not_copied_to_make_that_possible():
    class Ring(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(4096, 256))

        def forward(self, x, position):
            self.cache.index_copy_(0, position.long(), x)
            return self.cache[:2] + 1

    path = save(Ring(), (torch.randn(1, 256), torch.zeros(1)))
    summary = pumice.plan(path, **GPU).to_dict()["summary"]
    assert summary["peak_bytes"] < 1.01 * Ring().cache.nbytes
