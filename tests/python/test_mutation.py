"""In-place writes, aliasing and state."""

import copy
import os

import numpy as np
import pytest
import torch
from random_programs import TensorProgram
from support import BASE_TIER, CPU, GPU, MIXED, assert_matches, check, save
from torch import nn

import pumice

FULL = "PUMICE_TEST_FULL" in os.environ


def check_calls(module, calls, units=(GPU, CPU), **export_options):
    """Several calls in a row, then the same again after a reset."""
    path = save(copy.deepcopy(module), calls[0], **export_options)
    for options in units:
        model = pumice.load(path, **options)
        for _ in range(2):
            eager = copy.deepcopy(module).eval()
            for inputs in calls:
                ours, theirs = copy.deepcopy(inputs), copy.deepcopy(inputs)
                with torch.no_grad():
                    assert_matches(model(*ours), eager(*theirs))
                assert_matches(ours, theirs)
            model.reset()
    return path


@pytest.mark.parametrize("first_seed", range(0, 400 if FULL else 60, 10))
def test_random_programs(first_seed):
    for seed in range(first_seed, first_seed + 10):
        calls = [(torch.randn(2, 4, 6),) for _ in range(2)]
        on_gpu = (GPU, BASE_TIER) if FULL else (GPU,) if seed % 3 == 0 else ()
        print("seed", seed)
        check_calls(TensorProgram(seed), calls, (CPU, *on_gpu), decompose=seed % 10 == 9)


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(2, 64, 8))

    def forward(self, key, position):
        before = self.keys.sum(1)
        self.keys.index_copy_(1, position, key.tanh())
        return before, (self.keys * key[:, :1]).sum(2)


@pytest.mark.parametrize("decompose", [False, True])
def test_a_cache_is_written_in_place(decompose):
    calls = [(torch.randn(2, 2, 8), torch.tensor(at)) for at in ([0, 1], [5, 2], [1, 63])]
    path = check_calls(Cache(), calls, decompose=decompose)
    plan = pumice.plan(path, target="nvidia-hopper").to_dict()
    assert sorted(kernel["variant"].split()[0] for kernel in plan["kernels"]) == [
        "rows",
        "rows",
        "scatter",
    ]
    assert plan["summary"]["activation_bytes"] < plan["summary"]["state_bytes"]


class Swap(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("a", torch.randn(3, 3))
        self.register_buffer("b", torch.randn(3, 3))

    def forward(self, x):
        old = self.a.clone()
        self.a.copy_(self.b.t() + self.a.t())
        self.b.copy_(old)
        return x + self.a, old


def test_states_that_read_each_other():
    check_calls(Swap(), [(torch.randn(3, 3),)] * 3)


def test_a_mutated_numpy_input():
    model = pumice.load(save(lambda x: x[1].add_(1) * 2, (torch.zeros(2, 3),)), **GPU)
    x = np.zeros((3, 2), np.float32).T
    model(x)
    np.testing.assert_array_equal(x, [[0, 0, 0], [1, 1, 1]])


def test_reshape_aliases_only_where_strides_allow():
    def function(x):
        y = x * 1
        y.t().reshape(-1).add_(1)
        y.reshape(-1)[::2].add_(10)
        y.to(torch.float32).mul_(2)
        return y

    check(function, torch.randn(3, 4), units=(GPU, CPU))


def test_grad_mode_and_autocast_wrappers():
    def function(x, w):
        with torch.no_grad():
            x = x.sin()
        with torch.autocast("cpu", torch.bfloat16):
            y = x @ w
        return x, y

    check(function, torch.randn(4, 8), torch.randn(8, 8), units=(GPU, CPU))


def test_training_mode_and_meta_weights_say_how_to_export():
    for layer in (nn.BatchNorm1d(3), nn.GRU(3, 3, 2, dropout=0.5)):
        path = save(lambda x: x, (torch.randn(2, 3),))
        torch.export.save(torch.export.export(layer.train(), (torch.randn(2, 3),)), path)
        with pytest.raises(pumice.Error, match=r"training mode. Call model.eval\(\)"):
            pumice.load(path, **CPU)
    with torch.device("meta"):
        path = save(nn.Linear(3, 3), (torch.randn(2, 3),))
    with pytest.raises(pumice.Error, match="meta device"):
        pumice.load(path, **CPU)


class Decoder(nn.Module):
    """Each layer has a cache and a counter of its own, which start equal."""

    def __init__(self, steps, choose):
        super().__init__()
        self.table, self.steps, self.choose = nn.Embedding(10, 4), steps, choose
        for layer in range(len(steps)):
            self.register_buffer(f"cache{layer}", torch.zeros(6, 4))
            self.register_buffer(f"length{layer}", torch.tensor(0))

    def forward(self, ids):
        x, seen = self.table(self.choose(ids)), []
        for layer, step in enumerate(self.steps):
            cache, length = self.get_buffer(f"cache{layer}"), self.get_buffer(f"length{layer}")
            cache.index_add_(0, length + torch.arange(ids.shape[0]), x + 1)
            length.add_(step)
            seen += [cache.clone(), length.clone()]
        return seen


@pytest.mark.parametrize("options", [GPU, {**MIXED, "operator_blocklist": "aten.clone"}, CPU])
@pytest.mark.parametrize("choose", [lambda ids: ids, lambda ids: (ids + 0.25).long()])
def test_a_refused_call_leaves_the_state_as_it_was(options, choose):
    eager = Decoder((1, 1, 2), choose).requires_grad_(False)
    shapes = ({0: torch.export.Dim("n", max=6)},)
    model = pumice.load(save(eager, (torch.tensor([1, 2]),), dynamic_shapes=shapes), **options)
    for refused, accepted in [([3, 10], [4, 5]), ([1] * 5, [6]), ([1] * 3, [7, 8])]:
        with pytest.raises(pumice.Error, match="out of range"):
            model(torch.tensor(refused))
        assert_matches(model(torch.tensor(accepted)), eager(torch.tensor(accepted)))


def test_a_buffer_that_is_never_used_may_be_of_any_dtype():
    module = nn.Linear(3, 2)
    module.register_buffer("rotations", torch.ones(4, dtype=torch.complex64))
    check(module, torch.randn(1, 3), units=(CPU,))
