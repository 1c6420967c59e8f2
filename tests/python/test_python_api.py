import collections
import copy
import dataclasses
import math
import multiprocessing
import operator
import os
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from support import CPU, EXAMPLES, GPU, MIXED, assert_matches, save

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
    with pytest.raises(pumice.Error, match="array of numbers"):
        model("text")
    del model
    np.testing.assert_array_equal(first[0], x * 2)


def test_constants_that_are_not_finite():
    constants = (-math.inf, math.inf, math.nan, 1.0, "-Infinity", "NaN")
    x = torch.ones(2)
    results = tuple(c for c in constants if c == c)  # PyTorch cannot export NaN as a result.
    model = pumice.load(save(lambda x, *_: (x.sum(), *results), (x, *constants)), **CPU)
    assert repr(model(x, *constants)[1:]) == repr(results)
    for position, wrong in [(0, "-Infinity"), (2, 0.0), (4, -math.inf), (5, math.nan)]:
        with pytest.raises(pumice.Error, match="was fixed at"):
            model(x, *constants[:position], wrong, *constants[position + 1 :])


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


Point = collections.namedtuple("Point", "x y")
torch.utils._pytree._register_namedtuple(Point, serialized_type_name="tests.Point")


@dataclasses.dataclass
class Box:
    size: torch.Tensor
    label: torch.Tensor | None = None


torch.export.register_dataclass(Box, serialized_type_name="tests.Box")


def test_named_tuples_dataclasses_and_default_dicts():
    def function(point, box):
        return Point(point.y, Box(box.size * 2)), collections.defaultdict(list, x=point.x + 1)

    a, b, c = torch.randn(3, 2)
    model = pumice.load(save(function, (Point(a.clone(), b.clone()), Box(c.clone()))), **CPU)
    for point in (Point(a, b), (a, b)):
        first, second = pickle.loads(pickle.dumps(model(point, Box(c))))
        assert_matches([first.x, first[1].size, second["x"]], [b, c * 2, a + 1])


class Foreign:
    """An array of another library."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_dlpack_and_odd_arrays():
    model = pumice.load(save(lambda x: x * 2, (torch.zeros(2, 3),)), **CPU)
    x = torch.arange(6.0).view(3, 2).T
    packed = np.zeros((2, 3), [("tag", "u1"), ("value", "f4")])
    packed["value"] = x
    with pytest.warns(UserWarning, match="bfloat16, and is converted"):
        for given in (Foreign(x), Foreign(x.bfloat16()), packed["value"], memoryview(x.numpy())):
            np.testing.assert_array_equal(model(given), x * 2)
    for bad in (x.cfloat(), x.to_sparse(), x.to("meta"), [[1.0], [2.0, 3.0]], None):
        with pytest.raises(pumice.Error, match="the input args_0"):
            model(bad)


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.tensor([10.0, 20.0]))

    def forward(self, x):
        return self.total.add_(x).clone()


ONES = np.ones(2, np.float32)


@pytest.mark.parametrize("options", [GPU, CPU])
def test_a_pickle_has_the_file_and_the_state(options):
    path = save(Counter(), (torch.ones(2),))
    model = pumice.load(path, **options)
    path.unlink()
    model(ONES)
    for other in (pickle.loads(pickle.dumps(copy.deepcopy(model))), model):
        assert (other(ONES).tolist(), other.device) == ([12, 22], model.device)
        other.reset()
        assert other(ONES).tolist() == [11, 21]


def test_a_pickle_of_format_1():
    model = pickle.loads((Path(__file__).parents[1] / "stored/model-1.pickle").read_bytes())
    assert model(ONES).tolist() == [12, 22]


def test_a_pickle_of_format_1_whose_buffers_share_memory():
    """Each call adds 121 times its input, by way of two columns of one tensor. It has had one."""
    stored = Path(__file__).parents[1] / "stored/shared-buffers-1.pickle"
    model, x = pickle.loads(stored.read_bytes()), torch.tensor([1.0, 2.0])
    assert model(x).tolist() == [242, 484]
    assert pickle.loads(pickle.dumps(model))(x).tolist() == [363, 726]


@pytest.mark.filterwarnings("ignore:no GPU")
@pytest.mark.parametrize("start", ["spawn", "fork"])
def test_worker_processes(start):
    model, x = pumice.load(EXAMPLES / "digits.pt2", **MIXED), np.load(EXAMPLES / "digit.npy")
    context = multiprocessing.get_context(start)
    with context.Pool(1) as pool:
        assert_matches(pool.apply_async(model, (x,)).get(60), torch.from_numpy(model(x)))
        device = pool.apply(operator.attrgetter("device"), (model,))
    assert device == ("cpu" if start == "fork" else model.device)
    child = context.Process(target=model, args=(x,))  # A fork inherits it, with no pickle.
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("options", [MIXED, CPU])
def test_other_threads_run_and_ctrl_c_stops_a_call(options):
    class Slow(Counter):
        def forward(self, x, limit):
            start = (torch.tensor(0), super().forward(x))
            return torch.while_loop(lambda i, y: i < limit, lambda i, y: (i + 1, y + 0), start)[1]

    model = pumice.load(save(Slow(), (torch.ones(2), torch.tensor(1))), **options)
    # A shell starts its background jobs with this signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        model(ONES, np.int64(2**60))
    assert model(ONES, np.int64(1)).tolist() == [11, 21]
