"""Weights and state that are given by name."""

import copy
import multiprocessing
import os
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from support import CPU, FP16, GPU, MIXED, assert_matches, save, tolerance_for
from torch import nn

import pumice


def randomized(module, seed):
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in module.state_dict().items():
        if name.endswith(("running_var", "norm.weight")):
            tensor.uniform_(0.6, 1.2, generator=generator)
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.2, generator=generator)
    return module.eval().requires_grad_(False)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        x = self.norm(self.conv(x)).relu().flatten(1)
        return self.first(x) * self.second(x)


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.25))

    def forward(self, x):
        return (x @ x.mT * self.scale).softmax(-1) @ x


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(10, 8), nn.Linear(8, 10, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids))


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = nn.Parameter(torch.ones(4))
        self.total = nn.Buffer(torch.zeros(4))

    def forward(self, x):
        return self.total.add_(x * self.step) + 0


X = torch.randn(2, 3, 4, 4)


@pytest.fixture(scope="module")
def path():
    return save(randomized(Net(), 0), (X,))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def dispatches(model):
    return model.plan().to_dict()["summary"]["dispatches"]


@pytest.mark.parametrize("options", [GPU, FP16, {**MIXED, "module_path_blocklist": "second"}, CPU])
def test_all_or_some_are_replaced_for_every_instance(path, options):
    model, tolerance = pumice.load(path, **options), tolerance_for(options)
    other, plan = model.instance(), model.plan().to_dict()
    module = randomized(Net(), 1)
    model.set_weights(module.state_dict())
    assert_matches(model(X), module(X), tolerance)
    for name in ["norm.running_var", "second.weight", "conv.bias"]:
        weight = module.state_dict()[name].mul_(1.5)
        given = weight.double().numpy().T.copy().T
        model.set_weights({name: given})
        given[...] = 0
        assert_matches(model(X), module(X), tolerance)
    assert_matches(other(X), module(X), tolerance)
    assert model.plan().to_dict() == plan
    for again in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_matches(again(X), module(X), tolerance)


def test_they_are_quantised_like_those_of_a_file(path):
    module, options = randomized(Net(), 1), {**GPU, "weights": "int4"}
    expected = pumice.load(save(module, (X,)), **options)(X)
    model = pumice.load(path, **options)
    model.set_weights(module.state_dict())
    assert_matches(model(X), expected)
    assert_matches(pumice.load(path, with_weights=module.state_dict(), **options)(X), expected)
    assert (expected - module(X)).norm() > 1e-2 * expected.norm()


def test_values_that_break_a_premise_of_the_plan_get_another(path):
    model, module = pumice.load(path, **FP16), randomized(Net(), 0)
    # Folded into the convolution, this scale would leave its weights no digits.
    module.norm.weight *= 1e-7
    module.norm.bias *= 1e-7
    module.norm.running_mean *= 0
    module.first.bias *= 0
    model.set_weights(module.state_dict())
    assert_matches(model(X), pumice.load(save(module, (X,)), **FP16)(X))

    x, attends = torch.randn(2, 16, 16), Attends().requires_grad_(False)
    model = pumice.load(save(attends, (x,)), **GPU)
    assert dispatches(model) == 1
    for scale in (0.25, 0.5, -1.0):
        model.set_weights({"scale": attends.scale.fill_(scale)})
        assert_matches(model(x), attends(x))
    assert dispatches(model) > 1


def test_one_too_large_for_half_precision_gets_float32(path):
    model, module = pumice.load(path, **FP16), randomized(Net(), 0)
    model.set_weights({"first.weight": module.first.weight.mul_(1e6)})
    with pytest.warns(UserWarning, match="float32"):
        assert_matches(model(X), module(X), 1e-2)


def test_an_overwritten_file_refuses_them_and_the_model_goes_on():
    module = randomized(Net(), 0)
    path = save(module, (X,))
    model = pumice.load(path, **GPU)
    path.write_bytes(save(randomized(Net(), 1), (X,)).read_bytes())
    with pytest.raises(pumice.Error, match="overwritten"):
        model.set_weights({"norm.weight": np.ones(8)})
    assert_matches(model(X), module(X))


def test_idle_instances_keep_no_old_weights():
    x, bias = torch.ones(1, 2048), torch.zeros(2048)
    model = pumice.load(save(nn.Linear(2048, 2048).requires_grad_(False), (x,)), **GPU)
    idle = []

    def replace():
        idle.append(model.instance())
        model.set_weights({"bias": bias})
        model(x)

    replace()
    before = resident_bytes()
    for _ in range(6):
        replace()
    assert resident_bytes() - before < 2 * 2048 * 2048 * 4


def test_instances_in_a_fork_go_on_sharing_them(path):
    model, module = pumice.load(path, **MIXED), randomized(Net(), 1)
    other, weights = model.instance(), {k: v.numpy() for k, v in module.state_dict().items()}
    x, expected = X.numpy(), module(X).numpy()

    def work():
        warnings.simplefilter("ignore")
        model.set_weights(weights)
        os._exit(int(not np.allclose(other(x), expected, atol=1e-4)))

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_those_in_the_body_of_a_loop():
    class Loops(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def forward(self, x):
            def step(count, x):
                return count + 1, self.layer(x).tanh()

            return torch.while_loop(lambda count, x: count < 3, step, (torch.tensor(0), x))[1]

    x, module = torch.randn(2, 4), randomized(Loops(), 1)
    model = pumice.load(save(randomized(Loops(), 0), (x,)), **MIXED)
    model.set_weights(module.state_dict())
    expected = x
    for _ in range(3):
        expected = module.layer(expected).tanh()
    assert_matches(model(x), expected)


@pytest.mark.parametrize("name", ["table.weight", "head.weight"])
def test_tied_weights_change_together(name):
    ids, module = torch.tensor([[1, 7, 3]]), randomized(Tied(), 1)
    model = pumice.load(save(randomized(Tied(), 0), (ids,)), **GPU)
    model.set_weights({name: module.table.weight})
    assert_matches(pickle.loads(pickle.dumps(model))(ids), module(ids))
    with pytest.raises(pumice.Error, match="tied to another weight"):
        model.set_weights({"table.weight": torch.ones(10, 8), "head.weight": torch.zeros(10, 8)})
    assert_matches(model(ids), module(ids))
    model.set_weights(randomized(module, 2).state_dict())
    assert_matches(model(ids), module(ids))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("frist.bias", np.zeros(32), "no weight frist.bias.*such as"),
        ("second.bias", np.zeros(31), r"second.bias must be float32\[32\]; it got float64\[31\]"),
        ("second.bias", np.zeros(32, int), "it got int64"),
        ("second.bias", np.full(32, 1e300), "cannot hold its value"),
        ("second.bias", "text", "array of numbers"),
        (0, np.zeros(32), "by name"),
    ],
)
def test_a_refusal_replaces_none(path, name, value, message):
    model, weights = pumice.load(path, **CPU), {"first.bias": np.ones(32), name: value}
    with pytest.raises(pumice.Error, match=message):
        model.set_weights(weights)
    assert_matches(model(X), randomized(Net(), 0)(X))
    with pytest.raises(pumice.Error, match=message):
        pumice.load(path, with_weights=weights, **CPU)


@pytest.mark.parametrize("options", [GPU, CPU])
def test_state_outlasts_new_weights_and_is_set_apart_from_them(options):
    x = torch.ones(4)
    model = pumice.load(save(Counts().requires_grad_(False), (x,)), **options)
    assert model.weights == (("step", "float32", (4,)),)
    model(x)
    model.set_weights({"step": 2 * x})
    assert_matches(model(x), 3 * x)
    saved = model.state()
    saved["total"] += 1
    assert_matches(model(x), 5 * x)
    model.set_state(saved)
    saved["total"] += 100
    assert_matches(model(x), 6 * x)
    with pytest.raises(pumice.Error, match="Set it as state"):
        model.set_weights({"total": x})
    with pytest.raises(pumice.Error, match="no state step"):
        model.set_state({"total": x, "step": x})
    assert_matches(model(x), 8 * x)
    model.reset()
    assert_matches(model(x), 2 * x)
