import collections
import dataclasses
import os
import subprocess
import sys

import pytest
import torch
from support import BASE_TIER, CPU, GPU, assert_matches, randomize, save
from torch import nn
from torch.export import Dim

import pumice


def test_dynamic_height_and_width():
    layers = [
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 8, 3, padding=1),
    ]
    module = randomize(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten()))
    path = save(module, (torch.randn(1, 3, 32, 40),), dynamic_shapes=({2: Dim.AUTO, 3: Dim.AUTO},))
    for options in (GPU, CPU):
        model = pumice.load(path, **options)
        for size in [(32, 40), (35, 23), (64, 27)]:
            x = torch.randn(1, 3, *size)
            assert_matches(model(x), module(x))


def test_arithmetic_on_sizes():
    def function(x):
        n = x.shape[0]
        return x[n // 2 :] * n**-0.5 + torch.arange(n // 2, n)[:, None], n * 3 + 1

    path = save(function, (torch.randn(10, 4),), dynamic_shapes=({0: Dim.AUTO},))
    for options in (GPU, CPU):
        model = pumice.load(path, **options)
        for rows in (10, 7, 100):
            x = torch.randn(rows, 4)
            assert_matches(model(x), function(x))


def test_sizes_outside_what_was_exported_are_refused():
    n = Dim("n", min=4, max=16)
    shapes = ({0: n}, {0: 2 * n})
    path = save(lambda a, b: a.sum() + b, (torch.ones(5), torch.ones(10)), dynamic_shapes=shapes)
    model = pumice.load(path, **CPU)
    assert model(torch.ones(4), torch.ones(8)).tolist() == [5] * 8
    with pytest.raises(pumice.Error, match="dimension 0 must be between 4 and 16"):
        model(torch.ones(17), torch.ones(34))
    with pytest.raises(pumice.Error, match="must be 12, to agree with dimension 0 of"):
        model(torch.ones(6), torch.ones(13))


def test_a_branch_taken_at_export_is_guarded():
    class Branch(nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] % 4 == 0 else x - 1

    model = pumice.load(save(Branch(), (torch.zeros(8),), dynamic_shapes=({0: Dim.AUTO},)), **CPU)
    assert model(torch.zeros(12)).tolist() == [1] * 12
    with pytest.raises(pumice.Error, match=r"% 4.*does not hold.*9 \(dimension 0 of x\)"):
        model(torch.zeros(9))


@pytest.mark.parametrize("options", [GPU, BASE_TIER, CPU])
def test_an_index_out_of_range_is_an_error(options):
    module = nn.Sequential(nn.Embedding(10, 4), nn.Tanh())
    model = pumice.load(save(module, (torch.tensor([1, 2]),)), **options)
    for bad in (10, -1, 2**32 + 1):
        with pytest.raises(pumice.Error, match=f"aten.embedding.*index {bad} is out of range.* 10"):
            model(torch.tensor([3, bad]))
    assert_matches(model(torch.tensor([9, 0])), module(torch.tensor([9, 0])))


@pytest.mark.parametrize("options", [GPU, CPU])
def test_an_integer_input(options):
    def function(x, start, shift):
        return x[start:] * start + shift

    shapes = ({0: Dim.AUTO}, Dim.DYNAMIC, Dim.DYNAMIC)
    model = pumice.load(save(function, (torch.ones(9, 2), 3, -2), dynamic_shapes=shapes), **options)
    for rows, start, shift in [(9, 3, -2), (20, 0, 7), (6, 4, 0)]:
        x = torch.randn(rows, 2)
        assert_matches(model(x, start, shift), function(x, start, shift))
    with pytest.raises(pumice.Error, match="is -1, but must be between 0 and"):
        model(x, -1, 0)
    with pytest.raises(pumice.Error, match="must be int64"):
        model(x, 1.5, 0)


@pytest.mark.parametrize("options", [GPU, CPU])
def test_an_empty_batch(options):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Conv1d(2, 3, 3), nn.Flatten(), nn.Linear(6, 2))
            self.register_buffer("total", torch.zeros(2))

        def forward(self, x):
            y = self.layers(x)
            return y, self.total.add_(y.sum(0) + 1).clone()

    module = Counting().requires_grad_(False)
    path = save(module, (torch.randn(3, 2, 4),), dynamic_shapes=({0: Dim("batch")},))
    model = pumice.load(path, **options)
    for batch in (2, 0, 1):
        x = torch.randn(batch, 2, 4)
        assert_matches(model(x), module(x))


@pytest.mark.parametrize("squeeze", [torch.squeeze, lambda x: x.squeeze((0, 2))])
def test_squeezing_a_size_that_was_not_1_at_export_is_refused(squeeze):
    path = save(squeeze, (torch.ones(4, 8, 1),), dynamic_shapes=({0: Dim("n", min=1)},))
    model = pumice.load(path, **CPU)
    assert model(torch.ones(2, 8, 1)).shape == (2, 8)
    with pytest.raises(pumice.Error, match=r"dimension 0 is 1.*aten.squeeze"):
        model(torch.ones(1, 8, 1))


def test_a_size_may_be_made_of_those_of_later_inputs():
    def function(mask, past, new):
        return mask * torch.cat([past, new])

    example = torch.ones(7), torch.ones(4), torch.ones(3)
    model = pumice.load(save(function, example, dynamic_shapes=[{0: Dim.AUTO}] * 3), **CPU)
    inputs = torch.randn(11), torch.randn(9), torch.randn(2)
    assert_matches(model(*inputs), function(*inputs))
    with pytest.raises(pumice.Error, match=r"must be 11, to agree with dimension 0 of .* and dim"):
        model(torch.ones(10), *inputs[1:])


Pair = collections.namedtuple("Pair", "a b")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="tests.dynamic.Pair")


@dataclasses.dataclass
class Fields:
    a: torch.Tensor
    b: torch.Tensor


torch.export.register_dataclass(Fields, serialized_type_name="tests.dynamic.Fields")


@pytest.mark.parametrize("kind", [Pair, Fields])
def test_guards_on_fields(kind):
    class Add(nn.Module):
        def forward(self, p, nested):
            return p.a + p.b + nested["pairs"][0].b

    def inputs(n):
        p, q = (kind(torch.randn(n), torch.randn(n)) for _ in range(2))
        return p, {"pairs": [q]}

    shapes = torch.export.ShapesCollection()
    example = inputs(4)
    for leaf in torch.utils._pytree.tree_leaves(example):
        shapes[leaf] = {0: Dim.AUTO}
    path = save(Add(), example, dynamic_shapes=shapes.dynamic_shapes(Add(), example))
    other = inputs(6)
    assert_matches(pumice.load(path, **CPU)(*other), Add()(*other))


@pytest.mark.parametrize("options", [CPU, GPU], ids=["cpu", "gpu"])
def test_one_row_of_a_dynamic_slice_is_broadcast(options):
    def centred(x):
        late = x[:, x.shape[1] // 2 :]
        return late - late[:, -1:], late[:, :1] * late, x[:, 1:][:, :1].expand(-1, 4, -1) * 2

    shapes = [{1: torch.export.Dim.DYNAMIC}]
    model = pumice.load(save(centred, (torch.randn(3, 20, 8),), dynamic_shapes=shapes), **options)
    for x in (torch.randn(3, length, 8) for length in (5, 20, 33)):
        assert_matches(model(x), centred(x))


def test_shapes_in_any_order_share_their_plans():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(8))

        def forward(self, x):
            for layer in self.layers:
                x = (x @ x.mT).softmax(-1) @ layer(x) + x.mean(1, keepdim=True)
            return x, x[:, 0].sum(0)

    module, dynamic = randomize(Layer()), torch.export.Dim.DYNAMIC
    model = pumice.load(
        save(module, (torch.randn(2, 9, 8),), dynamic_shapes=[{0: dynamic, 1: dynamic}]), **GPU
    )
    shapes = [(batch, length) for batch in range(2, 7) for length in range(2, 40, 3)]
    for index in torch.randperm(2 * len(shapes)):
        x = torch.randn(*shapes[index // 2], 8)
        with torch.no_grad():
            assert_matches(model(x), module(x))


def test_buckets_are_compiled_ahead_under_a_guard(tmp_path):
    """In a process of its own, whose cache then holds each shader that it has compiled."""
    weight = torch.randn(160, 24)
    shapes = [{0: torch.export.Dim.AUTO}]
    path = save(lambda x: (x.view(-1, 160) @ weight).softmax(0), [torch.randn(640)], None, shapes)
    script = f"""
import pathlib, numpy, pumice
model = pumice.load({str(path)!r}, buckets="ahead", **{GPU})
cached = set(pathlib.Path({str(tmp_path)!r}).rglob("*"))
for frames in (2, 10, 20, 100, 1000):
    model(numpy.ones(160 * frames, "float32"))
assert cached and cached == set(pathlib.Path({str(tmp_path)!r}).rglob("*"))
"""
    environment = os.environ | {"PUMICE_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
