import copy
import os
import random
from collections import OrderedDict

import pytest
import torch
from random_programs import LayerProgram
from support import GPU, MIXED, assert_matches, check, command, command_json, randomize, save
from torch import nn
from torch.export import Dim

import pumice


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)

    def forward(self, x):
        return self.norm(self.conv(x)) + x


@pytest.fixture(scope="module")
def network():
    stages = OrderedDict(first=nn.Sequential(Block(), Block()), second=Block(), head=nn.ReLU())
    module, x = randomize(nn.Sequential(stages)), torch.randn(1, 8, 4, 4)
    return module, x, save(module, (x,))


def plan_of(path, **options):
    return pumice.plan(path, target="nvidia-hopper", **options).to_dict()


def on_cpu(path, **options):
    return {op["module_path"] for op in plan_of(path, **options)["ops"] if op["unit"] == "cpu"}


NORMS = {"first.0.norm", "first.1.norm", "second.norm"}
SECOND = {"second", "second.conv", "second.norm"}
FIRST = {f"first.{i}{child}" for i in "01" for child in ("", ".conv", ".norm")}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, set()),
        ({"compute_units": "cpu_only"}, FIRST | SECOND | {"head"}),
        ({"nn_module_blocklist": ["BatchNorm"]}, NORMS),
        ({"nn_module_blocklist": ["Block"]}, FIRST | SECOND),
        ({"nn_module_allowlist": ["Block"]}, {"head"}),
        ({"module_path_blocklist": ["second"]}, SECOND),
        ({"module_path_blocklist": ["first.*.norm", "he?d"]}, NORMS - SECOND | {"head"}),
        ({"module_path_blocklist": ["*.norm"]}, {"second.norm"}),
        ({"module_path_allowlist": "first, head"}, SECOND),
        ({"operator_blocklist": ["aten.add"]}, {"first.0", "first.1", "second"}),
        ({"operator_blocklist": ["aten.batch_norm.default"]}, NORMS),
        ({"operator_allowlist": ["aten.conv2d", "aten.add.Tensor"]}, NORMS | {"head"}),
        (
            {"module_path_allowlist": ["first"], "nn_module_blocklist": ["Norm"]},
            NORMS | SECOND | {"head"},
        ),
        (
            {"module_path_allowlist": ["second", "head"], "nn_module_allowlist": ["Block"]},
            FIRST | {"head"},
        ),
    ],
)
def test_filters(network, options, expected):
    assert on_cpu(network[2], **options) == expected


def test_an_entry_that_matches_nothing_is_warned_of(network):
    for name, entry in [("module_path_blocklist", "firs"), ("operator_blocklist", "aten.ad")]:
        with pytest.warns(UserWarning, match=f'"{entry}" in {name} matches no op'):
            assert on_cpu(network[2], **{name: [entry]}) == set()


def test_the_command_takes_the_same_options(network):
    options = {"nn_module_blocklist": ["ReLU", "Conv2d"], "module_path_allowlist": ["second"]}
    document = command_json("plan", network[2], target="nvidia-hopper", **options)
    assert document == plan_of(network[2], **options)


def test_a_blocklisted_batch_norm_is_not_folded(network):
    module, x, path = network
    model = pumice.load(path, **MIXED, nn_module_blocklist=["BatchNorm2d"])
    assert_matches(model(x), module(x))
    plan = model.plan().to_dict()
    assert all(op["kernels"] == [] for op in plan["ops"] if op["module_path"] in NORMS)
    assert plan["summary"]["partitions"] == 4
    assert plan["summary"]["transfer_bytes"] == 6 * x.nbytes


def test_gpu_only_names_what_would_fall_back(network):
    with pytest.raises(pumice.Error, match=r"gpu_only.*\n.*aten.relu.*head.*nn_module_blocklist"):
        pumice.load(network[2], **GPU, nn_module_blocklist=["ReLU"])
    done = command("plan", network[2], status=2, **GPU, nn_module_blocklist=["ReLU"])
    assert "dispatches" in done.stdout


def test_independent_branches_share_partitions_and_a_tensor_crosses_once():
    def function(x):
        shared = x.exp()
        branches = [(shared[:, i:] * i).sin().cos() for i in range(1, 4)]
        return torch.cat([*branches, shared.t().sin().t()], 1).exp()

    x = torch.randn(4, 8)
    options = {**MIXED, "operator_blocklist": ["aten.mul", "aten.sin"]}
    summary = (
        pumice.load(check(function, x, units=[options]), **options).plan().to_dict()["summary"]
    )
    assert summary["partitions"] == 2
    assert summary["transfer_bytes"] == x.nbytes + 4 * 4 * (7 + 6 + 5 + 8)


def test_weights_live_only_where_they_are_used():
    path = save(
        nn.Sequential(nn.Linear(64, 64, False), nn.Linear(64, 32, False)), (torch.randn(4, 64),)
    )
    assert plan_of(path, module_path_blocklist=["0"])["summary"]["weight_bytes"] == 4 * 64 * 32


def test_float64_falls_back_with_its_reason():
    path = check(lambda x: (x.exp().double() / 3).float().sin(), torch.randn(9), units=[MIXED])
    ops = [op for op in plan_of(path)["ops"] if op["unit"] != "folded"]
    assert [op["unit"] for op in ops] == ["gpu", "cpu", "cpu", "cpu", "gpu"]
    assert "float64" in ops[2]["reason"]
    assert ops[2]["capable_units"] == ["cpu"]


@pytest.mark.parametrize("seed", range(200 if "PUMICE_TEST_FULL" in os.environ else 10))
def test_random_placements(seed):
    generator, module = random.Random(seed), randomize(LayerProgram(seed))
    example = (torch.randn(5, module.WIDTH),)
    path = save(copy.deepcopy(module), example, dynamic_shapes=({0: Dim("rows", max=40)},))
    ops = plan_of(path)["ops"]
    paths = sorted({op["module_path"] for op in ops} - {""})
    for _ in range(2):
        model = pumice.load(
            path,
            **MIXED,
            module_path_blocklist=generator.sample(paths, generator.randrange(len(paths))),
            operator_blocklist=generator.sample(sorted({op["op"] for op in ops}), 2),
        )
        eager = copy.deepcopy(module)
        for rows in (5, 37, 9):
            x = torch.randn(rows, module.WIDTH)
            with torch.no_grad():
                assert_matches(model(x), eager(x))
