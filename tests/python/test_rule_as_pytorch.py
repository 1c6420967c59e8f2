"""We do what PyTorch would, or refuse: each habit, at each entry point, against eager PyTorch."""

import contextvars
import copy
import functools
import itertools
import multiprocessing
import pickle
import queue
import random
import threading
import time
import types
import warnings
from array import array as typed_array

import numpy as np
import pytest
import torch
from support import CPU, GPU, MIXED, assert_matches, new_path, randomize
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves, tree_map_only

import pumice


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


# Entry points. Each takes a module and an example, and gives something to call.


def compiled_module(module, *example, **settings):
    return pumice.compile(module, *example, **settings, **CPU)


def compiled_function(module, *example, **settings):
    function = functools.wraps(module.forward)(lambda *args, **kwargs: module(*args, **kwargs))
    return compiled_module(function, *example, **settings)


def saved_by_compile(module, *example, **settings):
    compiled_module(module, *example, save=(path := new_path()), **settings)
    return pumice.load(path, **CPU)


def pickled(module, *example, **settings):
    return pickle.loads(pickle.dumps(compiled_module(module, *example, **settings)))


def on_device(module, *example, **settings):
    model = pumice.compile(module, *example, **settings, **MIXED)

    def download(array):  # through another model, so that what autograd knows is kept
        zeros = torch.zeros(array.shape, dtype=getattr(torch, array.dtype))
        return adder(array.shape, zeros.dtype)(array, zeros)

    return lambda *a, **k: tree_map_only(pumice.DeviceArray, download, model.on_device(*a, **k))


@functools.cache
def adder(shape, dtype):
    return pumice.compile(lambda x, y: x + y, [torch.zeros(shape, dtype=dtype)] * 2, **MIXED)


def compiled_program(module, *example, **settings):
    return compiled_module(torch.export.export(module, *example, **settings))


def saved_by_torch(module, *example, **settings):
    torch.export.save(torch.export.export(module, *example, **settings), path := new_path())
    return pumice.load(path, **CPU)


def backend(module, *_, **__):
    return torch.compile(module, backend="pumice", options=CPU)


SEES_FORWARD = [compiled_module, compiled_function, saved_by_compile, pickled, on_device]
SEES_A_PROGRAM = [compiled_program, saved_by_torch]
MODELS = SEES_FORWARD + SEES_A_PROGRAM
EVERYWHERE = [*MODELS, backend]


def module_of(forward, **attributes):
    module = type("Habit", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def call(*args, **kwargs):
    return args, kwargs


# Arguments

A, B, C = (torch.tensor([1.0, 2.0]) * 10**power for power in range(3))


def plain(self, a, b=None, c=None, scale=2, *, shift=0.5):
    return (a - (0 if b is None else 3 * b) + (0 if c is None else 7 * c)) * scale + shift


def keyword_only(self, a, *, b, c):
    return a - 3 * b + 7 * c


def variadic(self, a, *rest, b, **others):
    return a - 3 * b + 5 * rest[0] + 7 * others["c"] - others["d"]


def passing_on(forward):
    return functools.wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs))


def swapping(forward):
    return functools.wraps(forward)(lambda self, b, a: forward(self, a, b))


def hiding(forward):
    return lambda self, *args, **kwargs: forward(self, *args, **kwargs)


def by_key(self, items):
    return {key: value - 3 * items["a"] for key, value in sorted(items.items())}["b"]


def in_order(self, items):
    return torch.cat(list(items["inner"].values()))


def keywords_in_order(self, **items):
    return torch.cat(list(items.values()))


KEYWORDS, TAKES, FIXED = "as keywords", "takes the arguments", "was fixed at"
# forward, the example, then calls. Each has the refusal, if any, of a model that has seen forward
# and of one that has seen only a program. The backend refuses none.
ARGUMENTS = {
    "keywords in another order": (plain, call(c=C, a=A, b=B), [
        (call(A, B, C), None, KEYWORDS),
        (call(A, B, c=C), None, KEYWORDS),
        (call(b=B, c=C, a=A), None, None),
    ]),
    "by position, then by name": (plain, call(A, B), [
        (call(b=B, a=A), None, None),
        (call(A, b=B), None, None),
    ]),
    "a skipped parameter": (plain, call(A, c=C), [
        (call(A, c=C), None, None),
        (call(A, None, C), None, KEYWORDS),
        (call(A, B), r"forward takes \['a', 'b'\]", KEYWORDS),
        (call(A, B, C), "b was fixed at its default", KEYWORDS),
    ]),
    "defaults": (plain, call(A, shift=0.5), [
        (call(A), None, TAKES),
        (call(A, scale=2), None, TAKES),
        (call(A, scale=3), FIXED, TAKES),
    ]),
    "constants that are not the defaults": (plain, call(A.long(), scale=1, shift=0), [
        (call(A.long(), shift=0, scale=1), None, None),
        (call(A.long(), shift=0), FIXED, TAKES),
        (call(A.long(), shift=0.0, scale=1), FIXED, FIXED),
        (call(A.long(), shift=0, scale=torch.tensor(1.0)), FIXED, FIXED),
    ]),
    "keyword only": (keyword_only, call(A, c=C, b=B), [(call(A, b=B, c=C), None, None)]),
    "variadic": (variadic, call(A, -A, d=-B, c=C, b=B), [
        (call(A, -B, b=B, c=C, d=A), None, None),
        (call(A, -B, C, b=B, c=C, d=A), TAKES, TAKES),
    ]),
    "decorated": (passing_on(plain), call(b=B, a=A), [(call(A, B), None, KEYWORDS)]),
    "hidden by a decorator": (hiding(plain), call(b=B, a=A), [
        (call(A, B), KEYWORDS, KEYWORDS),
        (call(a=A, b=B), None, None),
    ]),
    "a dict that is read by key": (by_key, call({"a": A, "b": B}), [
        (call({"b": B, "a": A}), None, None),
    ]),
}  # fmt: skip
# Where a program alone does not tell, these go by key, as PyTorch's own exported module does.
ORDERS = {
    "a dict": (in_order, call({"inner": {"a": A, "b": B, "c": C}}), [
        (call({"inner": {"a": C, "b": B, "c": A}}), None),
        (call({"inner": {"a": A, "c": C, "b": B}}), "order of keys"),
    ]),
    "keywords": (keywords_in_order, call(b=B, a=A), [
        (call(b=A, a=B), None),
        (call(a=A, b=B), "order of its keywords"),
    ]),
}  # fmt: skip


@torch.no_grad()
def try_calls(entry, forward, example, calls):
    module = module_of(forward)
    model = entry(module, *example)
    for (args, kwargs), *refusals in calls:
        expected = module(*args, **kwargs)
        if entry is not backend and (refusal := refusals[entry in SEES_A_PROGRAM]):
            with pytest.raises(pumice.Error, match=refusal):
                model(*args, **kwargs)
        else:
            assert_matches(model(*args, **kwargs), expected)


@pytest.mark.parametrize("entry", EVERYWHERE)
@pytest.mark.parametrize("habit", ARGUMENTS)
def test_arguments(habit, entry):
    try_calls(entry, *ARGUMENTS[habit])


@pytest.mark.parametrize("entry", [*SEES_FORWARD, backend])
@pytest.mark.parametrize("habit", ORDERS)
def test_the_order_of_keys(habit, entry):
    try_calls(entry, *ORDERS[habit])


@pytest.mark.parametrize("example", [call(A, B), call(a=B, b=A)])
def test_a_decorator_with_parameters_of_its_own(example):
    calls = [(call(A, B), None), (call(a=A, b=B), None)]
    try_calls(compiled_module, swapping(plain), example, calls)


def test_flat_inputs_have_the_order_of_forward():
    model = saved_by_compile(module_of(plain), (), {"c": C, "b": B, "a": A})
    assert [info.name for info in model.inputs] == ["a", "b", "c"]


# Gradients and other modes


def layer_and_index():
    layer = randomize(nn.Linear(2, 2))
    return module_of(lambda self, x: (self.layer(x).sin(), x.argmax()), layer=layer)


def in_a_sum(model, x):
    (model(x)[0].sum() + x.square().sum()).backward()


def after_a_layer(model, x):
    return torch.autograd.grad(model(x * 3)[0].mul_(2).sum() + x.sum(), x)


def through_two_calls(model, x):
    (model(model(x)[0])[0] * x).sum().backward()


@pytest.mark.filterwarnings("ignore:this call needs gradients")
@pytest.mark.parametrize("entry", EVERYWHERE)
def test_gradients(entry):
    module = layer_and_index()
    model = entry(module, (A,))
    for habit in (in_a_sum, after_a_layer, through_two_calls):
        ours, theirs = (A.clone().requires_grad_() for _ in range(2))
        if entry is backend:
            assert_matches((habit(model, ours), ours.grad), (habit(module, theirs), theirs.grad))
        else:
            with pytest.raises(pumice.Error, match="computes no gradients"):
                habit(model, ours)

    x, expected = A.clone().requires_grad_(), module(A)
    assert_matches(tree_map_only(torch.Tensor, torch.detach, model(x)), expected)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_matches(model(x)[0].numpy(), expected[0])
    if entry is not backend:
        # The weights are copies, so with no such input a result is a constant.
        assert_matches(model(A)[0].numpy(), expected[0])
        (model(A)[0] * x).sum().backward()
        assert_matches(x.grad, expected[0])
        assert module.layer.weight.grad is None


@pytest.mark.parametrize("entry", MODELS)
def test_gradients_of_an_input_that_is_written(entry):
    model = entry(module_of(lambda self, x, y: x.mul_(y).sum()), (A.clone(), B))
    leaf = A.clone().requires_grad_()
    for written in (leaf, leaf[:]):
        with pytest.raises(pumice.Error, match="is a leaf"):
            model(written, B)
    assert_matches(leaf.detach(), A)
    for written, other in [(leaf * 1, B), (A.clone(), leaf)]:
        model(written, other)
        with pytest.raises(pumice.Error, match="computes no gradients"):
            (written.sum() + leaf.sum()).backward()


def under_autocast(model):
    with torch.autocast("cpu"):
        return model(A[None])[0]


def with_a_tangent(model):
    with torch.autograd.forward_ad.dual_level():
        return model(torch.autograd.forward_ad.make_dual(A[None], B[None]))


@pytest.mark.parametrize("entry", MODELS)
def test_modes_that_a_model_cannot_follow(entry):
    model = entry(layer_and_index(), (A[None],))
    for habit, refusal in [
        (under_autocast, "autocast"),
        (with_a_tangent, "tangent"),
        (lambda model: torch.jit.trace(lambda x: model(x)[0] + x, A[None]), "jit.trace"),
        (lambda model: pumice.compile(lambda x: model(x)[0] + x, A[None]), "holds data"),
    ]:
        with pytest.raises(pumice.Error, match=refusal):
            habit(model)


@torch.no_grad()
def test_autocast_while_compiling():
    module = layer_and_index()
    assert_matches(under_autocast(backend(module)), under_autocast(module))
    with pytest.raises(pumice.Error, match="autocast"), torch.autocast("cpu"):
        compiled_module(module, A)


# Python state. Each habit has a forward, and is given these attributes to keep its state in.

STEPS = 0
SETTINGS = types.ModuleType("settings")
SETTINGS.steps = 0


def stateful(forward):
    inner = module_of(forward, number=0, items=[], table={}, last=None, shape=None)
    inner.tensor, inner.scalar, inner.array = torch.zeros(2), torch.tensor(0.0), np.zeros(1)
    inner.options, inner.counter = types.SimpleNamespace(rate=1.0), itertools.count()
    inner.generator, inner.weight = np.random.default_rng(0), nn.Parameter(A.clone())
    inner.local, inner.variable = threading.local(), contextvars.ContextVar("n", default=0)
    inner.packed, inner.objects = typed_array("i", [0]), np.zeros(1, object)
    inner.nested, inner.next = ((1, itertools.count()),), itertools.count().__next__
    inner.queue, inner.cache_0, inner.chosen, inner.indirect = queue.Queue(), [0], "indirect", [0]
    for item in range(9):
        inner.queue.put(item)
    inner.register_buffer("absent", None)
    inner.register_buffer("total", torch.zeros(2))
    inner.register_buffer("other", torch.ones(2))
    type(inner).shared = 0
    return module_of(lambda self, x: self.inner(x), inner=inner)


def offset(self, x):
    self.number += 2
    return x + self.number


def late_effect(self, x):
    self.number += 1
    return x * (self.number > 3)


def first_call_only(self, x):
    y, self.number = x + self.number, 1
    return y


def through_a_view(self, x):
    y = torch.zeros(2)
    y[0], self.number = self.number, 1
    return x + y


def decay(self, x):
    self.options.rate *= 0.5
    return x * self.options.rate


def appended(self, x):
    self.items.append(x)
    return sum(self.items)


def counted_by_key(self, x):
    self.table["calls"] = self.table.get("calls", 0) + 1
    return x * self.table["calls"]


def previous_input(self, x):
    y, self.tensor = x - self.tensor, x
    return y


def first_input(self, x):
    self.last = x * 1 if self.last is None else self.last
    return x - self.last


def made_then_written(self, x):
    self.last = torch.zeros(2) if self.last is None else self.last
    self.last[:1].add_(x[:1])
    return self.last * 1


def scalar_tensor(self, x):
    self.scalar += 1
    return x * self.scalar


def array(self, x):
    self.array += 1
    return x * float(self.array[0])


def growing_buffer(self, x):
    self.total = torch.cat([self.total, x])
    return self.total.sum()


def cache_of_a_buffer(self, x):
    self.last = self.total * 2 if self.last is None else self.last
    self.total.add_(x)
    return self.last + x


def class_attribute(self, x):
    type(self).shared += 1
    return x * self.shared


def global_variable(self, x):
    global STEPS
    STEPS += 1
    return x * STEPS


def module_variable(self, x):
    SETTINGS.steps += 1
    return x * SETTINGS.steps


def closure():
    steps = 0

    def forward(self, x):
        nonlocal steps
        steps += 1
        return x * steps

    return forward


def data_of_a_weight(self, x):
    self.weight.data = x
    return self.weight * 1


def of_a_thread(self, x):
    self.local.calls = getattr(self.local, "calls", 0) + 1
    return x * self.local.calls


def of_a_context(self, x):
    self.variable.set(self.variable.get() + 1)
    return x * self.variable.get()


def first_item_of(find):
    def forward(self, x):
        find(self)[0] += 1
        return x * find(self)[0]

    return forward


def alias_of_a_written_buffer(self, x):
    self.total.add_(x)
    y, self.other = self.other + 1, self.total
    return y


def training_flag(self, x):
    y = x * self.training
    self.eval()
    return y


def anchors(self, x):
    if self.shape != x.shape:
        self.last, self.shape = torch.arange(x.shape[0]) + torch.tensor([0.5]), x.shape
        self.last[0] = -1
    return x * self.last


def cache_in_a_buffer(self, x):
    if self.absent is None:
        self.register_buffer("absent", torch.arange(2.0), persistent=False)
    return x * self.absent


def cache_by_key(self, x):
    return x + self.table.setdefault(x.dtype, self.weight.exp())


@functools.cache
def ramp(length):
    return torch.arange(length)


def stash(self, x):
    self.last = x.sin()
    return self.last * 2


def cache_beside_a_buffer(self, x):
    self.total.add_(x)
    return anchors(self, self.total)


def assigned_buffers(self, x):
    old = self.total
    self.total, self.other = self.other + x, self.total
    return old


def written_tensor(self, x):
    return self.tensor.add_(x) * 1


def seeded(self, x):
    return x * random.Random(1).random()


# The name that the refusal gives.
STATE = [
    (offset, "inner.number"),
    (late_effect, "inner.number"),
    (first_call_only, "inner.number"),
    (through_a_view, "inner.number"),
    (decay, "inner.options.rate"),
    (appended, r"inner.items\["),
    (counted_by_key, r"inner.table\['calls'\]"),
    (previous_input, "inner.tensor"),
    (first_input, "inner.last"),
    (made_then_written, "inner.last"),
    (scalar_tensor, "inner.scalar"),
    (array, "inner.array"),
    (growing_buffer, "inner.total"),
    (cache_of_a_buffer, "inner.(last|total)"),
    (class_attribute, "Habit.shared"),
    (global_variable, "STEPS"),
    (module_variable, "SETTINGS.steps"),
    (closure(), "steps"),
    (data_of_a_weight, "inner.weight"),
    (training_flag, "inner.training"),
    (of_a_thread, "inner.local.calls"),
    (of_a_context, "inner.variable"),
    (first_item_of(lambda self: self.packed), "inner.packed"),
    (first_item_of(lambda self: self.objects), "inner.objects"),
    (first_item_of(lambda self: getattr(self, f"cache_{self.number}")), "inner.cache_0"),
    (first_item_of(lambda self: getattr(self, self.chosen)), "inner.indirect"),
    (alias_of_a_written_buffer, "inner.other"),
    (lambda self, x: x * self.queue.get(), "inner.queue"),
    (lambda self, x: x * next(self.nested[0][1]), "inner.nested"),
    (lambda self, x: x * self.next(), "inner.next"),
    (lambda self, x: x * next(self.counter), "inner.counter"),
    (lambda self, x: x * random.random(), "Python's random generator"),
    (lambda self, x: x * np.random.rand(), "NumPy's random generator"),
    (lambda self, x: x * self.generator.random(), "inner.generator"),
    (lambda self, x: x * np.random.default_rng().random(), "random source"),
    (lambda self, x: x * time.time(), "a clock"),
]
HARMLESS = [
    anchors, cache_by_key, stash, cache_beside_a_buffer, assigned_buffers, written_tensor, seeded,
    cache_in_a_buffer, lambda self, x: x + ramp(2),
    lambda self, x: anchors(self, x) * self.weight.float() * self.last.to(x.device).type_as(x),
]  # fmt: skip


def portrait(module):
    """All that a user could see of it, with the identity of each attribute."""
    parts = [[(key, id(value), value) for key, value in vars(m).items()] for m in module.modules()]
    inner = module.inner
    shared = STEPS, SETTINGS.steps, inner.shared, inner.variable.get(), inner.queue.qsize()
    shared += vars(inner.local), inner.nested[0][1]
    return repr([parts, shared, inner.generator.bit_generator.state])


@pytest.mark.parametrize("entry", [compiled_module, compiled_function])
@pytest.mark.parametrize(("forward", "name"), STATE)
def test_python_state_is_refused_by_name(forward, name, entry):
    module = stateful(forward)
    before = portrait(module)
    # To export, a function's weights are constants, and it stops at this write by itself.
    stops_export = (forward, entry) == (data_of_a_weight, compiled_function)
    with pytest.raises(pumice.Error, match="cannot trace" if stops_export else f"changes .*{name}"):
        entry(module, (A,))
    assert portrait(module) == before


@torch.no_grad()
def assert_calls_match(model, eager):
    for x in (A, B, C, -A, B):
        assert_matches(model(x.clone()), eager(x.clone()))


VIEWS = {
    "persistent": lambda m: m.register_buffer("view", m.total[:2]),
    "transient": lambda m: m.register_buffer("view", m.total[:2], persistent=False),
    "attribute": lambda m: setattr(m, "view", m.total[:2]),
    "other dtype": lambda m: m.register_buffer("view", m.total.view(torch.int32)),
}


@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_of_a_buffer_sees_its_writes_or_is_refused(kind, writes):
    class Viewing(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(4))
            VIEWS[kind](self)

        def forward(self, x):
            total = self.total.add_(x) if writes else self.total + x
            return total * 1, self.view * 1

    x = torch.ones(4)
    if writes and kind != "persistent":
        with pytest.raises(pumice.Error, match="memory that total and view share"):
            pumice.compile(Viewing(), (x,), **CPU)
        return
    model, eager = pumice.compile(Viewing(), (x,), **CPU), Viewing()
    for _ in range(2):
        assert_matches(model(x), eager(x))


# The others keep their state where a second module would share it.
@pytest.mark.parametrize("forward", [forward for forward, name in STATE[:14]])
def test_python_state_under_the_backend(forward):
    assert_calls_match(backend(stateful(forward)), stateful(forward))


@pytest.mark.parametrize("entry", [compiled_module, pickled, backend])
@pytest.mark.parametrize("forward", HARMLESS)
def test_caches_and_buffers_work(forward, entry):
    module, x = stateful(forward), A.clone()
    before = portrait(module)
    model = entry(module, (x,))
    assert entry is backend or portrait(module) == before
    assert_matches(x, A)
    assert_calls_match(model, stateful(forward))
    if entry is not backend:
        assert_calls_match(module, stateful(forward))


@pytest.mark.parametrize("forward", [assigned_buffers, cache_in_a_buffer])
def test_buffers_of_the_outermost_module_are_assigned(forward):
    assert_calls_match(compiled_module(stateful(forward).inner, (A,)), stateful(forward))


def first_length(self, x):
    self.last = x.shape[0] if self.last is None else self.last
    return x / self.last


def test_a_cache_must_follow_dynamic_sizes():
    sizes = {"dynamic_shapes": ({0: Dim("length", min=2)},)}
    model, eager = compiled_module(stateful(anchors), (A,), **sizes), stateful(anchors)
    for length in (2, 5, 5, 3):
        assert_matches(model(x := torch.randn(length)), eager(x))
    assert_calls_match(compiled_module(stateful(first_length), (A,)), stateful(first_length))
    with pytest.raises(pumice.Error, match=r"changes self\.inner\.last"):
        compiled_module(stateful(first_length), (A,), **sizes)


def test_state_in_a_module_that_is_used_twice_or_has_its_own_call():
    class Counting(nn.Identity):
        calls = 0

        def __call__(self, x):
            self.calls += 1
            return self.forward(x) * self.calls

    inner = stateful(offset).inner
    for module, name in [(nn.Sequential(inner, inner), "number"), (Counting(), "self.calls")]:
        with pytest.raises(pumice.Error, match=f"changes .*{name}"):
            compiled_module(module, (A,))


def test_a_container_among_the_arguments():
    def forward(self, items, returns):
        items["y"] = items["x"] * 2
        return items if returns else items["y"]

    module, items = module_of(forward), {"x": A}
    assert_matches(compiled_module(module, (items, True))(items, True), module({"x": A}, True))
    with pytest.raises(pumice.Error, match=r"changes items\['y'\] in its argument"):
        compiled_module(module, (items, False))
    assert list(items) == ["x"]


@pytest.mark.parametrize("entry", [compiled_module, compiled_function, backend])
def test_hooks(entry):
    module = randomize(nn.Sequential(nn.utils.weight_norm(nn.Linear(2, 2)), nn.Tanh()))
    module.register_forward_pre_hook(lambda _, args: args[0] + 1)
    module[0].register_forward_hook(lambda _, args, y: y * 0.01)
    assert_calls_match(entry(module, (A,)), module)

    torch.compiler.reset()
    features = {}
    module[0].register_forward_hook(lambda _, args, y: features.update(first=y))
    if entry is backend:
        with torch.no_grad():
            assert_matches(entry(module)(A), features["first"].tanh())
    else:
        with pytest.raises(pumice.Error, match=r"changes features\['first'\]"):
            entry(module, (A,))
        assert not features


def test_a_failed_export_leaves_the_module_as_it_was():
    module = stateful(lambda self, x: x if anchors(self, x).sum() > 0 else -x)
    before, x = portrait(module), A.clone()
    with pytest.raises(pumice.Error, match="cannot trace"):
        compiled_module(module, (x,), dynamic_shapes=({0: Dim.AUTO},))
    assert (portrait(module), vars(x)) == (before, {})


def test_a_module_with_no_python_state_is_traced_once(monkeypatch):
    monkeypatch.delattr("pumice._export.compare_calls")
    assert_calls_match(compiled_module(stateful(assigned_buffers), A), stateful(assigned_buffers))


def test_what_other_threads_do_meanwhile_is_neither_blamed_nor_undone():
    server = types.SimpleNamespace(requests=[], served=0, scale=2)
    module = module_of(lambda self, x: x * self.server.scale, server=server)
    done = threading.Event()

    def serve():
        while not done.wait(0.0005):
            server.requests.append(random.getrandbits(64))
            server.served += 1
            drawn.append(server.requests[-1])

    drawn, thread = [], threading.Thread(target=serve)
    thread.start()
    try:
        for _ in range(5):
            assert_matches(compiled_module(module, (A,))(A), A * 2)
    finally:
        done.set()
        thread.join()
    assert server.requests == drawn and len(set(drawn)) == server.served > 5


# Dtypes

CONVERSIONS = [
    # The function, its example, another argument, and why that is refused.
    (lambda x: x * 2, torch.ones(2).half(), torch.tensor([1e5, 1]), "cannot hold"),
    (lambda x: x * 2, torch.ones(2).half(), torch.tensor([1e-9, 0]), "cannot hold"),
    (lambda x: x * 2, torch.ones(2).half(), torch.tensor([1e-6, 0]), None),
    (lambda x: x * 2, torch.ones(2).half(), torch.tensor([torch.inf, 1]), None),
    (lambda x: x * 2, torch.ones(2), torch.tensor([1e39, 1], dtype=torch.float64), "cannot hold"),
    (lambda x: x * 2, torch.ones(2), torch.tensor([1e-50, 0], dtype=torch.float64), None),
    (lambda x: x * 2, torch.ones(2).int(), torch.tensor([2**31, 1]), "cannot hold"),
    (lambda i: A[i], torch.tensor([1, 0]), torch.tensor([True, False]), "must be int64"),
    (lambda m: A.masked_fill(m, 0), torch.ones(2).bool(), torch.tensor([1, 0]), "must be bool"),
    (lambda i: A[i], torch.tensor([1, 0]), torch.tensor([1, 0]).byte(), "for a mask"),
    (lambda i: A[i.long()], torch.tensor([1, 0]), torch.tensor([1, 0]).byte(), None),
    (
        lambda i: torch.cond(i.sum() > 0, lambda i: A[i], lambda i: -A[i], (i,)),
        torch.tensor([1, 0]),
        torch.tensor([1, 0]).byte(),
        "for a mask",
    ),
]


@pytest.mark.filterwarnings("ignore:.*is converted")
@pytest.mark.parametrize(("function", "example", "given", "refusal"), CONVERSIONS)
def test_a_conversion_keeps_the_meaning_or_is_refused(function, example, given, refusal):
    model = pumice.compile(function, (example,), **CPU)
    if refusal:
        with pytest.raises(pumice.Error, match=refusal):
            model(given)
    else:
        assert_matches(model(given), function(given.to(example.dtype)))


def test_a_program_is_left_as_it_was():
    module = stateful(lambda self, x: torch.linalg.vander(self.total.add_(x)))
    program = torch.export.export(module, (A,))

    def describe():
        metadata = [node.meta for node in program.graph.nodes], program.graph_module.meta
        return repr([str(program), metadata, program.state_dict, program.example_inputs])

    before = describe()
    compiled_module(program)(A)
    assert describe() == before


@pytest.mark.parametrize("entry", [compiled_module, backend])
def test_training_mode(entry):
    module = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    eager, x = copy.deepcopy(module), torch.randn(5, 2)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "some ops stay")
        if entry is backend:
            assert_matches(entry(module)(x), eager(x))
        else:
            with pytest.raises(pumice.Error, match=r"eval\(\)"):
                entry(module, (x,))
    assert module.training
    assert_matches(module.state_dict(), eager.state_dict())


# Options under the backend


class Block(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.first, self.second, self.breaks = nn.Linear(32, 32), nn.Linear(32, 32), breaks

    def forward(self, x):
        x = self.first(x).tanh()
        if self.breaks:
            torch._dynamo.graph_break()
        return self.second(x) + x


class Head(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(32, 32), nn.Softsign())

    def forward(self, x):  # After a break in a loop, Dynamo skips PyTorch's own.
        return self[1](self[0](x))


class Tower(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.blocks = nn.ModuleList(Block(breaks) for _ in range(3))
        self.heads = nn.ModuleDict({"main": Head()})

    def forward(self, x):
        for block in self.blocks[:3]:
            x = block(x)
        return sum(head(x) for head in self.heads.values())


def compiled_in_place(module, **settings):
    module.compile(**settings)
    return module


WAYS = [
    torch.compile,
    compiled_in_place,
    lambda module, **settings: torch.compile(module.forward, **settings),
    lambda module, **settings: torch.compile(lambda x: module(x), **settings),
]


@pytest.fixture
def plans(monkeypatch):
    """Of all that is loaded."""
    loaded, load = [], pumice._model._Loaded.__init__

    def record(self, *args, **kwargs):
        load(self, *args, **kwargs)
        loaded.append(pumice.Plan(self.session.plan_json()).to_dict())

    monkeypatch.setattr(pumice._model._Loaded, "__init__", record)
    return loaded


@pytest.mark.filterwarnings("error:.*matches no")
@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("way", WAYS)
@torch.no_grad()
def test_exempt_weights_are_those_of_the_users_paths(way, breaks):
    module, x = randomize(Tower(breaks)), torch.randn(4, 32)
    options = {**CPU, "weights": "int4", "weights_exempt_paths": "blocks.1, blocks.*.first, heads"}
    whole = Tower(False)
    whole.load_state_dict(module.state_dict())
    expected = pumice.compile(whole, x, **options)(x)
    assert (expected - whole(x)).norm() > 1e-3 * expected.norm()
    model = way(module, backend="pumice", options=options)
    for _ in range(2):
        assert_matches(model(x), expected)


@pytest.mark.filterwarnings("error:.*(matches no|is ignored)")
@pytest.mark.parametrize(
    ("option", "entry", "on_the_cpu"),
    [
        ("module_path_blocklist", "blocks.1.second", {"blocks.1.second"}),
        ("module_path_allowlist", "blocks", {"heads.main.0"}),
        ("nn_module_allowlist", "Block", {"heads.main.0"}),
        ("nn_module_blocklist", "Head", {"heads.main.0"}),
    ],
)
@torch.no_grad()
def test_lists_of_modules_after_a_graph_break(option, entry, on_the_cpu, plans):
    module, x = randomize(Tower(True)), torch.randn(4, 32)
    model = torch.compile(module, backend="pumice", options={**MIXED, option: entry})
    assert_matches(model(x), module(x))
    products = [op for plan in plans for op in plan["ops"] if "addmm" in op["op"]]
    assert len(products) == 7
    own = [op["module_path"] for plan in plans for op in plan["ops"] if "tanh" in op["op"]]
    assert own == ["blocks.0", "blocks.1", "blocks.2"]
    assert {op["module_path"] for op in products if op["unit"] == "cpu"} == on_the_cpu


@torch.no_grad()
def test_fp32_paths_after_a_graph_break():
    module, x = randomize(Tower(True)), torch.randn(4, 32)
    options = {**GPU, "precision": "fp16", "fp32_paths": "blocks,heads.main.0,nothing"}
    with pytest.warns(UserWarning, match="matches no") as caught:
        assert_matches(torch.compile(module, backend="pumice", options=options)(x), module(x))
    notes = [str(warning.message) for warning in caught if "matches no" in str(warning.message)]
    assert notes == ['"nothing" in fp32_paths matches no module']


def doubled(x):
    return x * 2


@pytest.mark.parametrize(
    ("forward", "needs_gradients", "named"),
    [
        (lambda self, x: torch.special.airy_ai(x * 2), False, "airy_ai"),
        (lambda self, x: (x * 2).double().exp(), False, "gpu_only"),
        (lambda self, x: self.recurrent(doubled(x))[0], False, r"recurrent \(GRU\)"),
        (lambda self, x: x * 2, True, "needs gradients"),
    ],
)
def test_gpu_only_leaves_nothing_in_pytorch(forward, needs_gradients, named):
    module = module_of(forward, recurrent=nn.GRU(2, 2) if "GRU" in named else None)
    model = torch.compile(module, backend="pumice", options=GPU)
    for _ in range(2):
        with pytest.raises(pumice.Error, match=named), torch.set_grad_enabled(needs_gradients):
            model(torch.ones(3, 2, requires_grad=needs_gradients))


@pytest.mark.filterwarnings("ignore:no GPU")
@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("options", [MIXED, GPU])
@torch.no_grad()
def test_a_forked_worker(options, is_warm):
    module = randomize(nn.Linear(2, 2))
    model, expected = torch.compile(module, backend="pumice", options=options), module(B)
    if is_warm:
        model(A)

    def work():
        if options is GPU:
            with pytest.raises(pumice.DeviceError):
                model(B)
            return
        warnings.filterwarnings("error", "part of the model ran in PyTorch")
        for _ in range(2):
            assert_matches(model(B), expected)

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(120)
    assert child.exitcode == 0
    assert_matches(model(B), expected)


@torch.no_grad()
def test_results_of_the_backend_can_be_resized():
    module = module_of(lambda self, x: (x * 2, (x + 1).bfloat16(), x.t().exp(), x.sum()))
    x = torch.randn(2, 3)
    for ours, theirs in zip(tree_leaves(backend(module)(x)), module(x), strict=True):
        count = theirs.numel()
        assert_matches(ours.resize_(100)[:count], theirs.resize_(100)[:count])
