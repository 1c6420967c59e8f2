"""Recurrent layers: one dispatch in all where they are small, and otherwise one for each step."""

import pytest
import torch
from support import BASE_TIER, CPU, FP16, FRAGMENTS, GPU, check, command, kernels_of, save
from torch import nn

import pumice

pytestmark = pytest.mark.filterwarnings("ignore:The tensor attributes", "ignore:LSTM with proj")
KINDS = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": lambda *sizes, **options: nn.RNN(*sizes, nonlinearity="relu", **options),
}


def first_state(kind, *shape):
    return (torch.randn(shape), torch.randn(shape)) if kind == "lstm" else torch.randn(shape)


@pytest.mark.parametrize("kind", ["gru", "tanh"])
@pytest.mark.parametrize("units", [128, 130])
def test_the_weights_of_the_input_are_not_padded(kind, units):
    layer = KINDS[kind](4096, units)
    summary = pumice.plan(save(layer, (torch.randn(2, 1, 4096),)), **GPU).to_dict()["summary"]
    assert summary["weight_bytes"] < 1.1 * sum(weight.nbytes for weight in layer.parameters())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("units", "bias"), [(5, True), (37, False), (128, True)])
def test_a_small_layer_is_one_dispatch(kind, units, bias):
    layer = KINDS[kind](6, units, 2, bias=bias, bidirectional=True, batch_first=True)
    path = check(layer, torch.randn(3, 11, 6), first_state(kind, 4, 3, units))
    kernels = [k for k in kernels_of(path, **GPU) if k["variant"].startswith("recurrence")]
    assert len(kernels) == 4
    assert sum(k["barrier"] for k in kernels) == 2  # The directions run side by side.


def test_a_long_sequence_is_cut_for_the_watchdog():
    path = check(nn.LSTM(3, 8), torch.randn(1030, 2, 3), units=[GPU, CPU])
    assert sum(k["variant"].startswith("recurrence") for k in kernels_of(path, **GPU)) == 2


@pytest.mark.parametrize("units", [20, 130])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_other_dtypes(units, dtype):
    inputs = torch.randn(4, 2, 6, dtype=dtype)
    check(nn.LSTM(6, units).to(dtype), inputs, units=[GPU if dtype.itemsize == 2 else CPU])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch", [1, 7])
def test_a_large_layer_is_one_dispatch_for_each_step(kind, batch):
    steps = 10
    inputs = torch.randn(steps, batch, 6), first_state(kind, 2, batch, 132)
    path = check(KINDS[kind](6, 132, 2), *inputs, units=[GPU, FP16, BASE_TIER, CPU])
    for options in (GPU, {"target": "nvidia-hopper", "precision": "fp16"}):
        assert len(kernels_of(path, **options)) < 2 * steps + 16


def test_the_gates_of_a_step_on_the_matrix_units():
    check(nn.LSTM(6, 136), torch.randn(2, 9, 6), units=[FRAGMENTS])


def test_a_projection():
    check(nn.LSTM(6, 140, 2, proj_size=12, bidirectional=True), torch.randn(3, 2, 6))


def test_layers_run_side_by_side_with_a_few_shaders(tmp_path):
    steps, layers = 100, 3
    path = save(nn.LSTM(256, 256, layers), (torch.randn(steps, 1, 256),))
    options = {"target": "nvidia-hopper", "precision": "fp16"}
    assert sum(k["barrier"] for k in kernels_of(path, **options)) < steps + 12 * layers
    command("plan", path, "--shaders", tmp_path, **options)
    assert len({file.read_text() for file in tmp_path.glob("*.comp")}) < 25


def test_a_dynamic_batch():
    shapes = ({1: torch.export.Dim.DYNAMIC},)
    for layer in (nn.GRU(6, 20), nn.LSTM(6, 132)):
        model = pumice.load(save(layer, (torch.randn(3, 2, 6),), dynamic_shapes=shapes), **GPU)
        for x in (torch.randn(3, 4, 6), torch.randn(3, 9, 6)):
            torch.testing.assert_close(model(x), layer(x), atol=1e-5, rtol=1e-4)
