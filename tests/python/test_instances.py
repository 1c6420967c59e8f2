"""`model.instance()` shares the weights and pipelines, and has state of its own."""

import copy
import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    BASE_TIER,
    CPU,
    DEVICE,
    FP16,
    GPU,
    MIXED,
    assert_matches,
    memory_growth,
    randomize,
    save,
)
from torch import nn

import pumice

SPLIT = {**MIXED, "operator_blocklist": "aten.tanh"}
UNITS = {"gpu": GPU, "base": BASE_TIER, "split": SPLIT, "cpu": CPU}
everywhere = pytest.mark.parametrize("options", UNITS.values(), ids=UNITS)
MEGABYTE = 1 << 20


class Recurrent(nn.Module):
    """Has small state, and large state that is written in part. Neither is saved as zeros."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)
        self.register_buffer("count", torch.tensor(3))
        self.register_buffer("total", torch.empty(16))
        self.register_buffer("ring", torch.empty(512, 16))

    def forward(self, x):
        self.count.add_(1)
        self.total.add_(x.tanh().mean(0))
        self.ring.index_copy_(0, self.count[None], self.total[None])
        return self.layer(x * self.total), self.count.clone(), self.ring.sum(0)


@pytest.fixture(scope="module")
def recurrent():
    torch.manual_seed(0)
    module = randomize(Recurrent()).requires_grad_(False)
    rows = {0: torch.export.Dim("rows", max=512)}
    return module, save(module, (torch.randn(8, 16),), dynamic_shapes=(rows,))


class Twins:
    """A model, and a copy of the module that has had the same calls."""

    def __init__(self, model, module):
        self.model, self.module = model, copy.deepcopy(module)

    def call(self, rows=8, scale=1, tolerance=None):
        x = torch.randn(rows, 16) * scale
        ours, theirs = self.model(x), self.module(x)
        assert_matches(ours[0], theirs[0], tolerance)
        assert_matches(ours[1:], theirs[1:])
        return self


def at_once(work, items):
    start = threading.Barrier(len(items))

    def run(item):
        start.wait()
        return work(item)

    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(run, items))


@everywhere
def test_state_starts_from_the_saved_values_and_stays_apart(options, recurrent):
    module, path = recurrent
    first = Twins(pumice.load(path, **options), module).call().call()
    second = Twins(first.model.instance(), module).call()
    third = Twins(second.model.instance(), module)
    for twins in (first, third, second, second, first, third):
        twins.call()

    second.model.reset()
    for twins in (first, Twins(second.model, module), third):
        twins.call()
    assert (third.model.device, third.model.inputs) == (first.model.device, first.model.inputs)


@everywhere
def test_an_instance_outlives_the_model_that_made_it(options, recurrent):
    module, path = recurrent
    Twins(pumice.load(path, **options).instance(), module).call().call(rows=2)


@everywhere
def test_a_result_on_the_device_goes_into_another_instance(options, recurrent):
    module, path = recurrent
    model, x = pumice.load(path, **options), torch.randn(8, 16)
    expected = copy.deepcopy(module)(copy.deepcopy(module)(x)[0])
    assert_matches(model.instance()(model.on_device(x)[0]), expected)


@pytest.mark.parametrize("options", [GPU, CPU], ids=["gpu", "cpu"])
def test_eight_instances_of_64_megabytes_add_less_than_the_first(options):
    module = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(4)))
    path = save(module, (torch.randn(1, 2048),))
    loading, adding, _ = memory_growth(
        f"model = pumice.load({str(path)!r}, **{options}); x = numpy.ones((1, 2048), 'f');"
        "y = model(x)",
        "others = [model.instance() for _ in range(8)]; results = [other(x) for other in others]",
        "assert all((result == y).all() for result in results)",
    )
    path.unlink()
    assert adding < 64 * MEGABYTE
    assert loading >= 64 * MEGABYTE or (options is GPU and DEVICE["type"] != "software")


@everywhere
def test_threads_make_and_call_instances_at_once(options, recurrent):
    module, path = recurrent
    model = pumice.load(path, **options)

    def converse(first_size):
        twins = Twins(model.instance(), module)
        # Several threads come to each bucket of sizes before it has its pipelines.
        for rows in (first_size, 8, 100, 1, 8) * 3:
            twins.call(rows)
        return int(twins.module.count)

    assert at_once(converse, [1, 1, 100, 100]) == [18] * 4
    Twins(model, module).call()


def test_kernels_leave_room_for_other_instances():
    path = save(nn.Linear(768, 3072), (torch.empty(128, 768),))
    options = {"target": "nvidia-hopper", "precision": "fp16"}
    plans = [pumice.plan(path, concurrency=n, **options).to_dict() for n in (1, 4)]
    alone, shared = (plan["kernels"][0]["workgroups"] for plan in plans)
    assert shared <= 66 < alone
    with pytest.raises(pumice.Error, match="concurrency must be at least 1; it got 0"):
        pumice.plan(path, concurrency=0, **options)


def product_of(model):
    (kernel,) = [k for k in model.plan().to_dict()["kernels"] if k["variant"].startswith("matmul")]
    return kernel["variant"]


def test_an_overflow_in_one_instance_promotes_all_and_each_keeps_its_state(recurrent):
    module, path = recurrent
    first = Twins(pumice.load(path, **FP16), module).call(tolerance=1e-2)
    second = Twins(first.model.instance(), module).call(tolerance=1e-2).call(tolerance=1e-2)
    uncalled = Twins(first.model.instance(), module)
    assert ("cooperative" in product_of(second.model)) == DEVICE["features"]["cooperative_matrix"]
    with pytest.warns(match="beyond the range of float16"):
        first.call(scale=1e7)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for twins in (second, uncalled, Twins(second.model.instance(), module), first):
            twins.call().call(scale=1e7)  # within the tolerance of float32
            assert "cooperative" not in product_of(twins.model)


def test_instances_that_overflow_at_once_each_advance_once(recurrent):
    module, path = recurrent
    model = pumice.load(path, **FP16)
    everyone = [Twins(model.instance(), module).call(tolerance=1e-2) for _ in range(4)]
    with pytest.warns(match="beyond the range of float16") as caught:
        at_once(lambda twins: twins.call(scale=1e7).call(), everyone)
    assert len(caught) == 1


@pytest.mark.parametrize("options", [GPU, CPU], ids=["gpu", "cpu"])
@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))],
    ids=["copy", "deepcopy", "pickle"],
)
def test_a_duplicate_has_the_state_of_its_own_instance(duplicate, options, recurrent):
    module, path = recurrent
    first = Twins(pumice.load(path, **options), module).call()
    second = Twins(first.model.instance(), module).call().call()
    duplicated = Twins(duplicate(second.model), second.module)
    # A duplicate that is not loaded yet gives an instance too, from the file's values.
    fresh = Twins(duplicate(second.model).instance(), module)
    for twins in (second, duplicated, fresh, first, duplicated):
        twins.call()
