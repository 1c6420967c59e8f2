"""`scan`, `map`, `associative_scan` and `vmap`."""

import pytest
import torch
import torch.nn.functional as F
from support import CPU, GPU, assert_matches, check, kernels_of, randomize, save
from torch import nn
from torch._higher_order_ops import scan
from torch._higher_order_ops.associative_scan import associative_scan, associative_scan_op
from torch._higher_order_ops.map import map as map_slices

import pumice

DYNAMIC = torch.export.Dim.DYNAMIC


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        def step(carried, inputs):
            state = torch.tanh(self.layer(carried[0]) + inputs[0] * x[0])
            return (state, carried[1] + 1), (state * inputs[1], state.sum())

        start = torch.zeros(8), torch.zeros((), dtype=torch.long)
        return scan(step, start, (x, x.exp()), reverse=True)


class Mapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.filter = nn.Linear(8, 8), nn.Conv1d(2, 3, 2)

    def forward(self, x):
        def each(row, whole):
            y = self.layer(row).softmax(0)
            marked = torch.zeros(8).index_add(0, row.argsort()[:3], whole[0, :3])
            return self.filter(y.view(2, 4)), torch.cat([y.cumsum(0), marked]), whole.sum()

        return map_slices(each, x, x + 1)


def affine_steps(x):
    def combine(a0, b0, a1, b1):
        return [a0 * a1, b0 * a1 + b1]

    return associative_scan_op(combine, [x.sigmoid(), x], ())


@pytest.mark.parametrize("make", [Recurrent, Mapped, lambda: affine_steps])
@torch.no_grad()
def test_one_export_serves_every_length_with_few_kernels(make):
    function = randomize(made) if isinstance(made := make(), nn.Module) else made
    path = save(function, (torch.randn(6, 8),), dynamic_shapes=({0: DYNAMIC},))
    for options in (GPU, CPU):
        model = pumice.load(path, **options)
        for x in (torch.randn(6, 8), torch.randn(2, 8), torch.randn(131, 8)):
            assert_matches(model(x), function(x))
    assert len(kernels_of(save(function, (torch.randn(500, 8),)), **GPU)) < 30


def test_a_map_is_one_submission_unless_its_slices_need_a_loop():
    def with_loop(x):
        return map_slices(lambda row: scan(lambda s, v: (s + v, s * v), row[0].clone(), row)[1], x)

    check(with_loop, torch.randn(3, 4), units=(GPU, CPU))
    plan = pumice.plan(save(randomize(Mapped()), (torch.randn(6, 8),)), **GPU).to_dict()
    assert plan["summary"]["partitions"] == 1


def test_an_assertion_in_a_map_holds_for_each_slice():
    path = save(lambda n: map_slices(lambda row: 12 // row, n), (torch.ones(3, 2).long(),))
    with pytest.raises(pumice.Error, match="by zero"):
        pumice.load(path, **GPU)(torch.tensor([[1, 2], [3, 0], [4, 6]]))


def test_the_generic_associative_scan_and_vmap():
    def batched(x, filters):
        running = associative_scan(torch.matmul, x, 0, combine_mode="generic")
        outer = torch.vmap(torch.vmap(torch.dot, (0, None)), (None, 1), 1)(x[0], x[1])
        return running, outer, torch.vmap(F.conv1d)(x, filters)

    check(batched, torch.randn(7, 3, 3), torch.randn(7, 2, 3, 2), units=(GPU, CPU))


def test_vmap_draws_for_each_slice_if_asked():
    def noise(x):
        return [torch.vmap(torch.rand_like, randomness=kind)(x) for kind in ("different", "same")]

    different, same = pumice.load(save(noise, (torch.ones(4, 9),)), **GPU)(torch.ones(4, 9))
    assert (len(different.unique()), len(same.unique())) == (36, 9)
