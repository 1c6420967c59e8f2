"""Branches, loops, and sizes that depend on data."""

import pytest
import torch
from support import CPU, GPU, MIXED, as_module, assert_matches, command, save
from torch import nn
from torch._higher_order_ops import while_loop
from torch.export import Dim

import pumice


def check_all(function, calls, gpu=GPU, **export_options):
    with torch.no_grad():
        path = save(function, calls[0], **export_options)
        for options in (gpu, CPU):
            model = pumice.load(path, **options)
            for inputs in calls:
                assert_matches(model(*inputs), as_module(function)(*inputs))
    return path


@pytest.mark.parametrize("decompose", [False, True])
def test_cond_does_not_report_a_bad_index_from_the_other_branch(decompose):
    def function(x, i):
        return torch.cond(i.max() < 4, lambda x, i: x[i].sin(), lambda x, i: x[i - 4] * 2, (x, i))

    x = torch.randn(4, 3)
    calls = [(x, torch.tensor([0, 3])), (x, torch.tensor([7, 5]))]
    path = check_all(function, calls, decompose=decompose)
    with pytest.raises(pumice.Error, match="index 5 is out of range"):
        pumice.load(path, **GPU)(x, torch.tensor([9, 5]))


def test_cond_on_a_size():
    def function(x):
        return torch.cond(x.shape[0] > 4, torch.exp, torch.cos, (x,))

    check_all(function, [(torch.randn(n),) for n in (6, 3)], dynamic_shapes=({0: Dim("n", max=9)},))


class Refine(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x, steps):
        def body(i, y):
            return i + 1, self.layer(y).tanh() + x

        count, y = while_loop(lambda i, y: i < steps, body, (torch.tensor(0), x.exp()))
        return y.cos(), count


def test_the_body_of_a_loop_runs_on_the_gpu():
    calls = [
        (torch.randn(rows, 8), torch.tensor(steps)) for rows, steps in [(3, 4), (5, 0), (4, 2)]
    ]
    path = check_all(Refine(), calls, dynamic_shapes=({0: Dim("rows", max=9)}, None))
    plan = pumice.plan(path, target="nvidia-hopper").to_dict()
    assert plan["summary"]["cpu"] == 0
    assert [op["unit"] for op in plan["ops"] if op["op"] == "aten.linear.default"] == ["gpu"]
    assert plan["summary"]["dispatches"] == len(plan["kernels"])
    command("check", path, **GPU)


def test_a_loop_that_indexes_with_its_counter():
    def function(x):
        def body(i, total):
            row = i.item()
            torch._check(row >= 0)
            torch._check(row < 4)
            return i + 1, total * 2 + x[row]

        return while_loop(lambda i, total: i < 4, body, (torch.tensor(0), torch.zeros(3)))[1]

    check_all(function, [(torch.randn(4, 3),)], gpu=MIXED)


def test_masks_and_nonzero():
    def function(x):
        y = x.exp()
        rows = y[y[:, 0] > 1]
        chosen = y.masked_select(x > 0) + x[x > 0]
        return (x > 0.5).nonzero(), rows * 2, chosen, torch.where(x < 0), (rows.sum(0) + y).sin()

    calls = [
        (torch.randn(6, 3),),
        (-torch.ones(6, 3),),
        (torch.ones(6, 3),),
        (torch.eye(6, 3) - 0.1,),
    ]
    check_all(function, calls, gpu=GPU)


def test_item_as_a_size_and_as_a_number():
    def function(x, n):
        count = n.item()
        torch._check(count >= 0)
        torch._check(count <= 5)
        y = x.exp()
        return y[:count], y.narrow(0, 1, count).sum() * count, x * y.max().item(), count

    path = check_all(function, [(torch.randn(6), torch.tensor(n)) for n in (3, 0, 5)], gpu=MIXED)
    for bad in (-1, 6):
        with pytest.raises(pumice.Error, match="break a condition"):
            pumice.load(path, **CPU)(torch.randn(6), torch.tensor(bad))
