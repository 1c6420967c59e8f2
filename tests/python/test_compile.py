"""pumice.compile."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from support import CPU, GPU, assert_matches, randomize
from torch import nn
from torch.export import Dim

import pumice


def ops_of(model):
    return {op["op"] for op in model.plan().to_dict()["ops"]}


def test_it_exports_loads_and_saves(tmp_path):
    module = randomize(nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2)))
    path, x = tmp_path / "my modèl.pt2", torch.randn(7, 4)
    shapes = ({0: Dim("rows")},)
    model = pumice.compile(module, (torch.randn(3, 4),), dynamic_shapes=shapes, save=path, **GPU)
    assert list(tmp_path.iterdir()) == [path]
    for loaded in (model, pumice.load(path, **CPU), torch.export.load(path).module()):
        assert_matches(loaded(x).detach(), module(x))
    with pytest.raises(pumice.Error, match=r"cannot write.*No such file"):
        pumice.compile(module, x, save=tmp_path / "absent" / "m.pt2")


def test_only_the_ops_that_are_lacking_are_decomposed():
    layer = nn.Linear(4, 4).eval()

    def function(x):
        return torch.special.xlog1py(torch.norm_except_dim(layer(x)), x.abs()).sinc()

    x = torch.randn(4, 4)
    lacking = "aten.norm_except_dim.default"
    assert lacking not in pumice._core.operators(), "choose another op for this test"
    model = pumice.compile(function, (x,), **CPU)
    assert_matches(model(x), function(x))
    assert "aten.linear.default" in ops_of(model)
    assert lacking not in ops_of(model)
    with pytest.raises(pumice.Error, match=r"aten\.special_airy_ai"):
        pumice.compile(lambda x: torch.special.airy_ai(x), (x,), **CPU)


def test_an_assertion_outlasts_decomposing():
    def function(x):
        torch._assert_async(x.min() > 0)
        return torch.linalg.vander(x)

    x = torch.rand(3) + 1
    model = pumice.compile(function, (x,), **CPU)
    assert_matches(model(x), function(x))
    with pytest.raises(pumice.Error, match="assert"):
        model(-x)


Pair = namedtuple("Pair", "low high")


def test_results_come_in_their_own_classes():
    def function(pair, *, scale):
        return Pair(pair.low - pair.high, {"scaled": pair.high * scale})

    one = np.ones(3, np.float32)
    same = torch.ones(3)
    model = pumice.compile(function, (Pair(same, same),), {"scale": one}, **CPU)
    result = model(Pair(5 * one, 2 * one), scale=3 * one)
    assert type(result) is Pair
    assert (result.low.tolist(), result.high["scaled"].tolist()) == ([3] * 3, [6] * 3)


def test_a_model_that_cannot_be_exported_says_what_to_do():
    with pytest.raises(pumice.Error, match=r'(?s)cannot trace.*backend="pumice"'):
        pumice.compile(lambda x: x if x.sum() > 0 else -x, torch.ones(2), **CPU)
    with pytest.raises(pumice.Error, match=r"model\.eval\(\)"):
        pumice.compile(nn.BatchNorm1d(3), torch.ones(2, 3), **CPU)
