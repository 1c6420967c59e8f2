"""pumice.accelerate, on small modules. test_libraries.py has it under the libraries' own calls."""

import collections
import copy
import dataclasses
import gc
import inspect
import io
import math
import multiprocessing
import numbers
import os
import re
import subprocess
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import CPU, FP16, GPU, HALF_TOLERANCE, MIXED, assert_matches, memory_growth, randomize
from torch import nn
from torch.nn import functional as F

import pumice
from pumice import backend


@pytest.fixture(autouse=True)
def fresh_and_without_gradients():
    torch.compiler.reset()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(runs in PyTorch|goes through Dynamo)")
        yield


def graphs():
    return backend.report().to_dict()["graphs"]


def reasons():
    return [op["reason"] for graph in graphs() for op in graph["pytorch_ops"]]


def module_of(forward, **attributes):
    module = type("Habit", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module.eval()


def twins(module, options=GPU):
    """The module, accelerated, and a plain copy."""
    eager = copy.deepcopy(module)
    assert pumice.accelerate(module, **options) is module
    return module, eager


def layers():
    return randomize(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4)))


def in_pytorch(module, *args):
    with torch.utils._python_dispatch.BaseTorchDispatchMode():  # which a call leaves to PyTorch
        return module(*args)


@pytest.fixture
def engine_calls(monkeypatch):
    """The inputs of each."""
    calls, finish = [], pumice._core.Session.run_resident
    run = pumice._core.Session.run

    def spying(method):
        return lambda self, inputs, *rest: (calls.append(inputs), method(self, inputs, *rest))[1]

    monkeypatch.setattr(pumice._core.Session, "run", spying(run))
    monkeypatch.setattr(pumice._core.Session, "run_resident", spying(finish))
    return calls


# The module


def test_it_keeps_its_class_and_signature_until_it_is_restored(engine_calls):
    module, x = layers(), torch.randn(3, 4)
    before, signature, expected = set(vars(module)), inspect.signature(module.forward), module(x)
    pumice.accelerate(module, **GPU)
    assert (type(module), inspect.signature(module.forward)) == (nn.Sequential, signature)
    assert_matches([module(x), module.forward(x)], [expected] * 2)
    assert len(engine_calls) == 2
    assert pumice.restore(module) is module
    assert torch.equal(module(x), expected) and len(engine_calls) == 2
    assert set(vars(module)) == before and "forward" not in vars(module[0])


def test_modules_are_found_in_what_holds_them(engine_calls):
    first, second, x = layers(), layers(), torch.randn(3, 4)
    expected = [first(x), second[0](x)]
    holder = SimpleNamespace(model=first, more={"all": [second]})
    pumice.accelerate(holder, **GPU)
    assert_matches([first(x), second[0](x)], expected)
    assert len(engine_calls) == 2
    pumice.restore(holder)
    assert "forward" not in {*vars(first), *vars(second)}
    with pytest.raises(pumice.Error, match=r"no torch\.nn\.Module in this str"):
        pumice.accelerate("bert")
    with pytest.raises(pumice.Error, match="no option precison"):
        pumice.accelerate(first, precison="fp16")


def test_a_deep_copy_is_accelerated_and_a_pickle_is_plain(engine_calls):
    (module, eager), x = twins(layers()), torch.randn(3, 4)
    module(x)
    other = copy.deepcopy(module)
    other[0].weight.zero_()
    assert_matches(module(x), eager(x))
    eager[0].weight.zero_()
    assert_matches(other(x), eager(x))
    assert len(engine_calls) == 3
    torch.save(other, file := io.BytesIO())
    assert b"pumice" not in file.getvalue()
    assert_matches(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), eager(x))


def test_other_tracers_see_the_module_itself():
    (module, eager), x = twins(layers()), torch.randn(3, 4)
    for trace in [
        lambda: torch.export.export(module, (x,)).module(),
        lambda: torch.jit.trace(module, x, check_trace=False),
        lambda: torch.compile(module, backend="eager", fullgraph=True),
        lambda: pumice.compile(module, x, **CPU),
    ]:
        assert_matches(trace()(2 * x), eager(2 * x))
    assert graphs() == []


def test_it_is_freed_with_its_module():
    module, _ = twins(layers())
    module(torch.randn(3, 4))
    storage, pools = weakref.ref(module[0].weight.untyped_storage()), backend._pool._pools
    gc.collect()
    count = len(pools)
    del module
    gc.collect()
    assert storage() is None and len(pools) == count - 1


# Sizes


@pytest.mark.parametrize("options", [GPU, CPU])
@pytest.mark.parametrize("first", [(1, 3, 1, 1), (2, 3, 9, 9)])
def test_one_graph_takes_every_batch_and_picture(first, options):
    parts = [nn.Conv2d(3, 4, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5)]
    module, eager = twins(randomize(nn.Sequential(*parts)), options)
    for shape in [first, (1, 3, 8, 5), (5, 3, 1, 12), (3, 3, 3, 3), (1, 3, 1, 1)]:
        assert_matches(module(x := torch.randn(shape)), eager(x))
    assert len(graphs()) == 1


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, y: x.squeeze() * 2,
        lambda self, x, y: x.squeeze(0).softmax(0),
        lambda self, x, y: x * y[:, :1] + y,
        lambda self, x, y: x + 1 if x.shape[0] == 1 else x * 2 if x.shape[1] > 2 else -x,
        lambda self, x, y: x[:, 1:].sum(1) + len(x),
    ],
)
def test_sizes_of_one_mean_what_they_do_in_pytorch(forward):
    module, eager = twins(module_of(forward), MIXED)
    for rows, columns, others in [(3, 4, 3), (1, 4, 1), (3, 1, 1), (1, 1, 5), (2, 2, 2), (0, 3, 0)]:
        x, y = torch.randn(rows, columns), torch.randn(others, columns)
        assert_matches(module(x, y), eager(x, y))


RESIZING = [
    lambda x: F.interpolate(x, scale_factor=0.7, mode="bilinear"),
    lambda x: F.interpolate(
        x, size=(int(x.shape[2] * 1.3), math.ceil(x.shape[3] / 3)), mode="bilinear"
    ),
    lambda x: F.interpolate(F.interpolate(x, scale_factor=0.5), x.shape[2:], mode="bilinear") + x,
    lambda x: x[:, :, : round(x.shape[2] * 0.9)] / math.sqrt(x.shape[3]),
]


@pytest.mark.parametrize("resize", RESIZING)
@pytest.mark.parametrize("through_dynamo", [False, True])
def test_sizes_that_are_computed_through_floats(resize, through_dynamo):
    convolutions = randomize(nn.ModuleList(nn.Conv2d(2, 2, 3, padding=1) for _ in range(2)))
    eager = module_of(lambda self, x: self.both[1](resize(self.both[0](x))), both=convolutions)
    if through_dynamo:
        module = torch.compile(eager, backend="pumice", options=GPU, dynamic=True)
    else:
        module, eager = twins(eager)
    for height, width in [(12, 17), (10, 30), (20, 9), (30, 10)]:
        assert_matches(module(x := torch.randn(3, 2, height, width)), eager(x))
    assert [graph["parts"] for graph in graphs()] == [1]


def test_numbers_that_vary_become_inputs():
    module, eager = twins(module_of(lambda self, x, n, scale: (x[:n] * scale + n, n + 1)))
    for n, scale in [(2, 0.5), (3, 0.25), (4, -1.5), (5, 7.0), (2, 0.5)]:
        assert_matches(module(x := torch.randn(6), n, scale), eager(x, n, scale))
    assert len(graphs()) == 2


def test_an_integer_counts_down_through_zero():
    module, eager = twins(module_of(lambda self, x, n: x * n + 1))
    for n in range(3, -5, -1):
        assert_matches(module(x := torch.randn(3), n), eager(x, n))
    assert len(graphs()) == 3


def catching(self, x, n):
    try:
        return x * float(x.max())
    except RuntimeError:
        return x


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, n: x * {"2": 5, "3": 7}.get(str(n), 1) + {"4": 1}.get(f"{len(x)}", 0),
        lambda self, x, n: x * (2 if type(n) is int and type(x.shape[0]) is int else 3),
        lambda self, x, n: x * (2 if isinstance(n, numbers.Number) and np.isscalar(n) else 3),
        lambda self, x, n: x * (2 if torch.is_inference_mode_enabled() else 3),
        lambda self, x, n: x * (2 if self.weight.requires_grad else 3),
        lambda self, x, n: x * getattr(self.weight, "scale", 1) * getattr(x, "scale", 1),
        catching,
    ],
)
def test_python_takes_the_branch_that_it_would_in_pytorch(forward):
    warnings.filterwarnings("ignore", ".*(goes through Dynamo|in PyTorch)")
    module = module_of(forward, weight=nn.Parameter(torch.ones(1)))
    pumice.accelerate(module, **MIXED)
    for n in range(1, 5):
        x = torch.randn(n + 2)
        module.weight.requires_grad_(n % 2 == 0)
        (x if n == 4 else module.weight).scale = n + 1
        with torch.inference_mode() if n == 3 else torch.no_grad():
            assert_matches(module(x, n), in_pytorch(module, x, n))
    assert any(graph["pumice_ops"] for graph in graphs())


def test_builtins_take_sizes_as_they_take_numbers():
    def with_the_real_int(self, x):
        return x * np.array([2.5]).astype(int).itemsize if type(x.dim()) is int else x

    def forward(self, x):
        return x * (float(len(x)) if isinstance(x.shape[1], int) else 0)

    for function in (forward, with_the_real_int):
        module, eager = twins(module_of(function))
        for shape in [(2, 3), (5, 4)]:
            assert_matches(module(x := torch.randn(shape)), eager(x))
    assert len(graphs()) == 2 and not {"int", "float", "len"} & globals().keys()


def test_a_recurrent_layer_gets_a_graph_for_each_length():
    module, eager = twins(nn.LSTM(3, 4, batch_first=True).eval())
    for batch, length in [(2, 5), (3, 5), (2, 7)]:
        assert_matches(module(x := torch.randn(batch, length, 3)), eager(x))
    assert reasons() == []


# Arguments and results

Pair = collections.namedtuple("Pair", ["low", "high"])


@dataclasses.dataclass
class Result:
    pair: Pair
    shape: torch.Size
    note: str


def test_arguments_are_changed_and_results_keep_their_classes():
    def forward(self, features, log, *, lock):
        features["y"] = features.pop("x").add_(1) * 2
        log.append(features["y"].max(1))
        return features, Result(Pair(*features["y"].aminmax()), features["y"].shape, "done"), lock

    module, eager = twins(module_of(forward))
    for rows in (2, 3):
        x, lock = torch.randn(rows, 4), threading.Lock()
        ours, theirs = ({"x": x.clone(), "same": x}, []), ({"x": x.clone(), "same": x}, [])
        written = ours[0]["x"]
        features, result, passed = module(*ours, lock=lock)
        _, expected, _ = eager(*theirs, lock=lock)
        assert features is ours[0] and features["same"] is x and passed is lock
        assert (list(features), type(ours[1][0])) == (["same", "y"], type(theirs[1][0]))
        assert (type(result), type(result.pair), result.shape) == (Result, Pair, expected.shape)
        assert_matches((ours, result.pair, written), (theirs, expected.pair, x + 1))
    assert len(graphs()) == 1


def test_an_input_that_a_loop_repeats_stays_on_the_device_until_it_changes(engine_calls):
    module, eager = twins(module_of(lambda self, x, context: (x @ context.T).tanh() @ context))
    x, context = torch.randn(2, 64) / 8, torch.randn(256, 64) / 8
    view = context.numpy()
    for step in range(6):
        view *= 0.5 if step == 4 else 1
        expected, x = eager(x, context), module(x, context)
        assert_matches(x, expected)
    are_kept = [type(inputs[1]) is pumice._core.Kept for inputs in engine_calls]
    assert are_kept == [False, True, True, True, True, False, False]


def test_bad_input_raises_what_pytorch_does_and_costs_later_calls_nothing(engine_calls):
    module, eager = twins(nn.Sequential(nn.Embedding(5, 2), nn.Flatten(), nn.Linear(6, 1)), MIXED)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        module(torch.zeros(1, 2, dtype=torch.long))
    with pytest.raises(IndexError):
        module(torch.tensor([[1, 2, 5]]))
    engine_calls.clear()
    assert_matches(module(x := torch.tensor([[1, 2, 4]])), eager(x))
    assert len(engine_calls) == 1 and reasons() == []


# Weights


def mapped(module, folder):
    save_file(module.state_dict(), folder / "weights.safetensors")
    module.load_state_dict(load_file(folder / "weights.safetensors"), assign=True)
    return module


def train(module):
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    with torch.enable_grad(), pytest.warns(UserWarning, match="needs gradients"):
        loss = module(torch.randn(5, 4)).square().sum()
    loss.backward()
    optimizer.step()
    return loss


@pytest.mark.parametrize("options", [MIXED, CPU])
def test_changed_weights_are_never_stale_and_then_never_read(options, tmp_path, monkeypatch):
    module, x = mapped(layers(), tmp_path), torch.randn(3, 4)
    pumice.accelerate(module, **options)
    state = module.state_dict()
    for change in [
        lambda: None,
        lambda: module[0].weight.data[2, 1].add_(1),
        lambda: state["1.running_mean"].add_(1),
        lambda: state["1.running_mean"].add_(1),
        lambda: train(module),
        lambda: module.load_state_dict(layers().state_dict()),
        lambda: setattr(module[3].weight, "data", torch.randn(4, 8)),
        lambda: module[3].weight.detach().numpy().fill(2),
        lambda: mapped(randomize(module), tmp_path),
        lambda: setattr(module[0], "weight", nn.Parameter(torch.randn(4, 8).t())),
    ]:
        kept = change()  # A loss refers to the parameters.
        expected = in_pytorch(module, x)
        assert_matches(module(x), expected)
        with monkeypatch.context() as patch:
            patch.delattr("pumice._core.checksum")
            assert_matches(module(x), expected)
    del kept
    assert sum(graph["parts"] for graph in graphs()) == 1


@pytest.mark.parametrize("view_of", [torch.Tensor.numpy, np.from_dlpack])
def test_a_view_that_is_taken_later_is_followed(view_of):
    module, x = pumice.accelerate(layers(), **GPU), torch.randn(3, 4)
    module(x)
    view = view_of(module[3].bias.detach())
    for _ in range(3):
        view += 1
        assert np.array_equal(view, module[3].bias.detach().clone().numpy())
        assert_matches(module(x), in_pytorch(module, x))


@pytest.mark.parametrize("options", [FP16, CPU])
def test_memory_that_has_gone_is_not_read(options):
    module = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))
    pumice.accelerate(module, **options)
    for _ in range(3):
        module(x := torch.randn(3, 512))
    module.share_memory()  # which frees the old
    # An overflow makes the engine read the weights again.
    with warnings.catch_warnings(action="ignore"):
        assert_matches(module(1e6 * x), in_pytorch(module, 1e6 * x), HALF_TOLERANCE)


def test_the_first_size_of_a_picture_has_kernels_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))
    module, eager = twins(nn.Conv2d(2, 3, 3))
    for shape, are_fixed in [((9, 8), [True]), ((8, 8), [False, True]), ((9, 8), [False, True])]:
        assert_matches(module(x := torch.randn(1, 2, *shape)), eager(x))
        shaders = [path.read_bytes() for path in (tmp_path / "shaders").iterdir()]
        assert sorted({b"int known" in shader for shader in shaders}) == are_fixed


def test_ties_survive_the_move_and_may_come_and_go():
    module, x = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), torch.randn(3, 4)
    whole = torch.from_numpy(np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32))
    module[0].weight = module[1].weight = nn.Parameter(whole[:4])
    module[0].bias = nn.Parameter(whole[3])
    del whole
    pumice.accelerate(module, **GPU)
    module[0].weight.zero_()
    assert module[0].weight is module[1].weight and not module[0].bias.any()
    for change in [
        lambda: module[1].weight.normal_(),
        lambda: setattr(module[1], "weight", nn.Parameter(torch.randn(4, 4))),
        lambda: setattr(module[2].weight, "data", module[1].weight.data),
        lambda: setattr(module[2].weight, "data", module[2].weight.data.t()),
        lambda: module.share_memory(),
        lambda: module[2].bias.add_(1),
    ]:
        change()
        assert_matches(module(x), in_pytorch(module, x))
    assert_matches(module.half()(x.half()), in_pytorch(module, x.half()))


SHARING = """
import torch, warnings
torch.set_grad_enabled(False)
def build():
    return torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(6))).eval()
def call(module, *shape):
    module(torch.ones(*shape, 2048))
for module in (pumice.accelerate(build()[:1], **{0}), torch.compile(build()[:1], backend="pumice")):
    call(module, 2)
module = {1}
call(module, 1, 2)
"""


@pytest.mark.parametrize(
    "made",
    ["pumice.accelerate(build(), **{})", "torch.compile(build(), backend='pumice', options={})"],
)
def test_graphs_share_one_copy_of_the_weights(made):
    more = "call(module, 3); call(module, 1, 1, 2); call(module, 2, 1, 1, 1)"
    count = "import pumice.backend; assert len(pumice.backend.report().to_dict()['graphs']) == 6"
    _, growth, _ = memory_growth(SHARING.format(GPU, made.format(GPU)), more, count)
    assert growth < 0.25 * 6 * 2048 * 2048 * 4


# Python state

SETTINGS = {"gain": 1.0}


def test_changed_attributes_are_followed_and_their_graphs_found_again():
    def forward(self, x):
        y = self.inner(x) * self.config.scale * SETTINGS["gain"] + self.offset
        return y if self.training else -y

    config = SimpleNamespace(scale=2.0)
    module = module_of(forward, inner=layers()[::2], config=config, offset=torch.ones(8))
    pumice.accelerate(module, **GPU)
    x, counts = torch.randn(3, 4), []
    for change in [
        lambda: None,
        module.train,
        module.eval,
        lambda: setattr(config, "scale", 3.0),
        lambda: setattr(config, "unread", 1),
        lambda: SETTINGS.update(gain=0.5),
        lambda: module.offset.add_(1),
        lambda: module.inner.append(nn.Tanh()),
        lambda: module.inner[0].register_forward_hook(lambda _, __, y: y * 3),
        lambda: setattr(type(module), "forward", lambda self, x: self.inner(x) + 1),
    ]:
        change()
        assert_matches(module(x), in_pytorch(module, x))
        counts.append(len(graphs()))
    assert counts == [1, 2, 2, 3, 3, 4, 5, 6, 7, 8]


def test_buffers_are_updated():
    def forward(self, x):
        self.total += x.sum(0)
        self.last = x[0] + self.last
        return x * self.total + self.last

    module = module_of(forward)
    module.register_buffer("total", torch.zeros(4))
    module.register_buffer("last", torch.zeros(4))
    module, eager = twins(module)
    for rows in (2, 3, 1):
        assert_matches(module(x := torch.randn(rows, 4)), eager(x))
        assert_matches(module.state_dict(), eager.state_dict())
    assert len(graphs()) == 1


def test_a_cache_that_is_keyed_by_shape_needs_one_graph():
    def forward(self, x):
        y = x[:, ::2] * 2
        if self.shape != y.shape:
            self.shape, self.ramp = y.shape, torch.arange(y.shape[1]).type_as(y)
        return y + self.ramp

    module, eager = twins(module_of(forward, shape=None))
    for length in (6, 10, 10, 7):
        assert_matches(module(x := torch.randn(2, length)), eager(x))
    assert len(graphs()) == 1


def counting(self, x):
    self.calls += 1
    return self.inner(x) * self.calls


def keeping(self, x):
    self.calls = self.inner(x)
    return self.calls * 2


def branching(self, x):
    y = self.inner(x)
    return y.sin() if y.sum() > 0 else y.cos()


@pytest.mark.parametrize(
    ("forward", "why", "left"),
    [
        (counting, r"changes self\.calls", None),
        (keeping, r"keeps a result in self\.calls", None),
        (branching, "depends on the values of a tensor", "Python runs between graphs"),
        (lambda self, x: torch.special.airy_ai(self.inner(x)), "airy_ai", "not have this operator"),
    ],
)
def test_what_export_refuses_goes_through_dynamo(forward, why, left):
    module, eager = twins(module_of(forward, inner=layers(), calls=0), MIXED)
    with pytest.warns(UserWarning) as caught:
        for x in torch.randn(3, 5, 4):
            assert_matches((module(x), module.calls), (eager(x), eager.calls))
    assert any(re.search(f"through Dynamo.*{why}", str(each.message)) for each in caught)
    assert any(graph["pumice_ops"] for graph in graphs())
    assert [left in reason for reason in reasons()] == ([True] if left else [])
    if left:
        pumice.accelerate(module, **GPU)
        for _ in range(2):
            with (
                pytest.raises(pumice.Error, match=f"(?s)gpu_only.*{why}"),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")
                module(x)


def test_under_dynamo_hooks_are_followed_and_a_count_needs_no_more_graphs(capfd):
    warnings.filterwarnings("ignore", ".*goes through Dynamo")
    for _ in range(2):
        module, eager = twins(module_of(counting, inner=layers(), calls=0))
        for call in range(40):
            for each in (module, eager) if call == 3 else ():
                each.inner[0].register_forward_hook(lambda _, __, y: y * 0)
            assert_matches(module(x := torch.randn(3, 4)), eager(x))
    assert len(graphs()) <= 8 and capfd.readouterr().err.count("compiling") == 4


def test_buffers_can_grow_if_they_are_empty_or_restored():
    module, x = layers(), torch.randn(3, 4)
    module.register_buffer("history", torch.empty(0))
    pumice.accelerate(module, **GPU)(x)
    assert module.history.resize_(99).fill_(1).sum() == 99
    assert pumice.restore(module)[1].running_mean.resize_(99).fill_(1).sum() == 99


def test_a_call_that_needs_gradients_runs_in_pytorch():
    (module, eager), x = twins(layers(), MIXED), torch.randn(3, 4)
    with torch.enable_grad():
        with pytest.warns(UserWarning, match="needs gradients") as caught:
            for model in (module, module, eager, eager):
                model(x).sum().backward()
        assert [warning.filename for warning in caught] == [__file__]
        assert_matches(module[0].weight.grad, eager[0].weight.grad)
        assert len(reasons()) == 1
        with pytest.raises(pumice.Error, match=r"gpu_only.*needs gradients"):
            pumice.accelerate(module, **GPU)(x)
        assert_matches(module.requires_grad_(False)(x), eager(x).detach())


def test_the_backend_says_when_dynamo_gives_up():
    for options in (MIXED, GPU):
        torch.compiler.reset()
        model = torch.compile(lambda x, name: x + len(name), backend="pumice", options=options)
        for length in range(8):
            model(torch.ones(2), "a" * length)
        assert reasons() == []
        expectation = pytest.raises(pumice.Error, match="as often as it will")
        with expectation if options is GPU else pytest.warns(match="as often as it will"):
            model(torch.ones(2), "b")
        assert len(reasons()) == (options is MIXED)


def test_options_name_modules_from_the_root():
    module, x = (
        randomize(nn.Sequential(*(nn.Sequential(nn.Linear(64, 64)) for _ in "ab"))),
        torch.randn(2, 64),
    )
    expected = [part(x) for part in module]
    with pytest.warns(UserWarning, match='"2" in weights_exempt_paths matches no module'):
        pumice.accelerate(module, **GPU, weights="int4", weights_exempt_paths="1.0,2")
    assert (module[0](x) - expected[0]).norm() > 0.02 * expected[0].norm()
    assert_matches(module[1](x), expected[1])


# Threads and processes


def test_threads_take_turns():
    (module, eager), inputs = twins(layers()), [torch.randn(rows, 4) for rows in range(2, 14)]
    with ThreadPoolExecutor(4) as pool:
        assert_matches(list(pool.map(torch.no_grad()(module), inputs)), [*map(eager, inputs)])
    assert len(graphs()) == 1


@pytest.mark.filterwarnings("ignore:no GPU")
def test_a_forked_worker_uses_the_cpu():
    (module, eager), x = twins(layers(), MIXED), torch.randn(3, 4)
    expected = eager(x)
    module(x)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_matches(module(x), expected)
    )
    child.start()
    child.join(120)
    assert child.exitcode == 0


SCRIPT = """
import sys, torch, pumice
SCALE = float(sys.argv[1])
class Net(torch.nn.Linear):
    def forward(self, x):
        return {{"y": super().forward(x).{}() * SCALE}}
net, x = Net(4, 4), torch.randn(int(sys.argv[2]), 4)
with torch.no_grad():
    expected = net(x)["y"]
    torch.testing.assert_close(pumice.accelerate(net, device="cpu")(x)["y"], expected)
"""


def test_a_later_process_compiles_only_if_something_differs(tmp_path):
    def compiles(function, *arguments):
        words = [sys.executable, "-c", SCRIPT.format(function), *arguments]
        environment = os.environ | {"PUMICE_CACHE_DIR": str(tmp_path)}
        done = subprocess.run(words, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return "pumice: compiling Net" in done.stderr

    assert compiles("sin", "2", "3") and not compiles("sin", "2", "5")
    assert compiles("sin", "3", "3") and compiles("cos", "2", "3")
    for path in (tmp_path / "traces").iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert compiles("sin", "2", "3")
