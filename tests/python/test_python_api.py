import subprocess
import sys

import numpy as np
import pytest
import torch
from support import CPU, EXAMPLES, GPU, assert_matches, save

import pumice


class Nested(torch.nn.Module):
    def forward(self, pair, scale, *, extras):
        total = (pair[0] + pair[1]) * scale + extras["bias"]
        return {"total": total, "parts": [pair[0], None], "rows": (total.shape[0], 7)}


def test_arguments_and_results_nest_as_exported():
    a, b, bias = torch.randn(3, 2, 4)
    extras = {"bias": bias.clone()}
    model = pumice.load(save(Nested(), ((a.clone(), b.clone()), 2), {"extras": extras}), **CPU)
    expected = Nested()((a, b), 2, extras=extras)
    assert_matches(model((a, b), 2, extras=extras), expected)
    result = model(extras=extras, scale=2, pair=[a, b])
    assert (type(result), type(result["parts"]), result["rows"]) == (dict, list, (2, 7))
    assert [output.name for output in model.outputs] == ["total", "parts.0"]
    with pytest.raises(pumice.Error, match="scale was fixed at 2"):
        model((a, b), 3, extras=extras)
    with pytest.raises(pumice.Error, match=r"extras must have the keys \['bias'\]"):
        model((a, b), 2, extras={})
    with pytest.raises(pumice.Error, match="takes the arguments"):
        model((a, b), 2)


@pytest.mark.parametrize("options", [GPU, CPU])
def test_arrays_of_any_layout_and_results_that_own_their_memory(options):
    model = pumice.load(save(lambda x: (x * 2, x), (torch.zeros(3, 4),)), **options)
    x = np.arange(24, dtype=np.float32).reshape(4, 6)[::-1, ::2].T
    x.flags.writeable = False
    first = model(x)
    assert isinstance(first[0], np.ndarray)
    assert not np.shares_memory(first[1], x)
    for other in (x.astype(">f4"), np.broadcast_to(np.float32(5), (3, 4))):
        np.testing.assert_array_equal(model(other)[0], other * 2)
    assert isinstance(model(torch.ones(4, 3, requires_grad=True).T)[0], torch.Tensor)
    with pytest.warns(UserWarning, match="float64, and is converted to float32"):
        np.testing.assert_array_equal(model(x.tolist())[0], x * 2)
    with pytest.raises(pumice.Error, match="real numbers"):
        model("text")
    del model
    np.testing.assert_array_equal(first[0], x * 2)


def test_bfloat16():
    x = torch.randn(5).bfloat16()
    model = pumice.load(save(lambda x: x + x, (x,)), **CPU)
    assert_matches(model(x), x + x)
    with pytest.warns(UserWarning, match="converted"):
        np.testing.assert_array_equal(model(x.float().numpy()), (x + x).float())


def test_errors():
    with pytest.raises(pumice.Error, match="no option precison"):
        pumice.load(EXAMPLES / "digits.pt2", precison="fp16")
    with pytest.raises(pumice.DeviceError, match="no device matches"):
        pumice.load(EXAMPLES / "digits.pt2", device=99)


def test_pytorch_is_not_needed():
    program = (
        "import sys, numpy, pumice; sys.modules['torch'] = None\n"
        "model = pumice.load('digits.pt2', compute_units='cpu_only')\n"
        "print(model(numpy.load('digit.npy')).shape, 'libtorch' in open('/proc/self/maps').read())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=EXAMPLES, text=True)
    assert printed == "(1, 10) False\n"
