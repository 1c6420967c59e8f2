"""The arrays that Python callers give for inputs that the model writes to."""

import numpy as np
import pytest
import torch
from support import CPU, GPU, assert_matches, save

import pumice


def doubling(x, y):
    return x.mul_(2) + y


@pytest.fixture(scope="module", params=[GPU, CPU], ids=["gpu", "cpu"])
def model(request):
    return pumice.load(save(doubling, (torch.ones(4), torch.ones(4))), **request.param)


@pytest.mark.parametrize("convert", [lambda x: x, torch.Tensor.numpy], ids=["torch", "numpy"])
def test_views_that_interleave_are_written_in_place(model, convert):
    ours = torch.randn(4, 2)
    theirs = ours.clone()
    result = model(convert(ours[:, 0]), convert(ours[:, 1]))
    assert_matches([torch.as_tensor(result), ours], [doubling(theirs[:, 0], theirs[:, 1]), theirs])


def test_inputs_that_share_memory_are_refused(model):
    array = np.arange(8, dtype=np.float32)
    tensor = torch.from_numpy(array)
    for x, y in [
        (tensor[:4], tensor[:4]),
        (array[:4], tensor[3:7]),
        (array[3::-1], array[::2]),
        (tensor[:1].expand(4), tensor[4:]),
        (tensor[:4], array[:4].view(">f4")),  # which is copied on its way in
        (array[:4], tensor[:4].view(torch.uint32)),
    ]:
        with pytest.raises(pumice.Error, match="shares memory with"):
            model(x, y)
        assert array.tolist() == list(range(8))


def test_an_input_that_cannot_be_written_is_refused(model):
    y = np.ones(4, np.float32)
    for x in (np.frombuffer(bytes(16), np.float32), memoryview(y.copy()).toreadonly()):
        with pytest.raises(pumice.Error, match="is read-only"):
            model(x, y)
    for x in (y.astype(">f4"), y.astype(np.uint32), y.tolist()):
        with pytest.raises(pumice.Error, match="cannot be written where it is"):
            model(x, y)


def test_autograd_notices_the_write(model):
    x = torch.ones(4)
    loss = (torch.ones(4, requires_grad=True) * x).sum()
    model(x, torch.ones(4))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
