"""`model.method(name)`: the methods of a file share weights, and an instance's state."""

import copy
import itertools
import pickle
from pathlib import Path

import pytest
import torch
from support import (
    BASE_TIER,
    CPU,
    DEVICE,
    FP16,
    GPU,
    MIXED,
    assert_matches,
    memory_growth,
    new_path,
    randomize,
)
from torch import nn
from torch.export.pt2_archive._package import package_pt2

import pumice

# An entry that the first method lacks gets a note.
pytestmark = pytest.mark.filterwarnings("ignore:.*aten.add.* matches no op")
SIGNATURES = Path(__file__).parents[1] / "pte/signatures"
# Here the methods would each keep the total on another unit.
SPLIT = {**MIXED, "operator_blocklist": "aten.add_,aten.add"}
UNITS = {"gpu": GPU, "base": BASE_TIER, "split": SPLIT, "cpu": CPU}
everywhere = pytest.mark.parametrize("options", UNITS.values(), ids=UNITS)
on_both = pytest.mark.parametrize("options", [GPU, CPU], ids=["gpu", "cpu"])
METHODS = ("add", "read", "store")


class Ledger(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.layer = nn.Linear(width, width)
        self.register_buffer("total", torch.empty(width))
        self.register_buffer("rows", torch.empty(512, width))

    def add(self, x):
        self.total.add_(x.tanh().mean(0))
        return self.layer(x)

    def read(self, x):
        """By itself, all but `x` is constant here."""
        return self.layer(x * self.total.exp()) * self.rows.sum(0)

    def store(self, x):
        self.rows[100:108] = x * self.total
        return self.rows.mean(0)


def exported(module, method, x):
    module = copy.deepcopy(module)
    module.forward = getattr(module, method)
    return torch.export.export(module, (x,))


def save_methods(modules):
    """Exports the method of each name from its module."""
    path = new_path()
    programs = {
        name: exported(module, name, torch.randn(8, module.layer.in_features))
        for name, module in modules.items()
    }
    package_pt2(str(path), exported_programs=programs)
    return path


@pytest.fixture(scope="module")
def saved():
    torch.manual_seed(0)
    module = randomize(Ledger()).requires_grad_(False)
    return module, save_methods(dict.fromkeys(METHODS, module))


@pytest.fixture
def ledger(saved):
    return copy.deepcopy(saved[0]), saved[1]


def call(model, module, *names, tolerance=None):
    for name in names:
        x = torch.randn(8, 16)
        assert_matches(model.method(name)(x), getattr(module, name)(x), tolerance)


@everywhere
@pytest.mark.parametrize("order", itertools.permutations(METHODS), ids=" ".join)
def test_state_is_shared_in_whichever_order_methods_are_loaded(order, options, ledger):
    module, path = ledger
    model = pumice.load(path, method=order[0], **options)
    call(model, module, *order, "read", *order, "read")
    x = torch.randn(8, 16)
    assert_matches(model(x), getattr(module, order[0])(x))
    on_cpu = [name for name in METHODS if model.method(name).plan().to_dict()["summary"]["cpu"]]
    assert options is not SPLIT or on_cpu == ["add"]


def test_the_names_and_an_unknown_one(ledger):
    module, path = ledger
    model = pumice.load(path, method="read", **CPU)
    assert sorted(model.methods) == sorted(model.method("add").methods) == list(METHODS)
    assert "method add" in repr(model.method("add"))
    for name in ("forward", "", "Add"):
        with pytest.raises(pumice.Error, match=f'has no method "{name}". It has .*store'):
            model.method(name)
    call(model.method("store"), module, *METHODS)


def test_each_describes_and_plans_itself(ledger):
    model = pumice.load(ledger[1], method="add", **GPU)
    store = model.method("store")
    assert (model.outputs[0].shape, store.outputs[0].shape) == ((8, 16), (16,))
    for each, name in ((model, "add"), (store, "store")):
        assert [part["name"] for part in each.plan().to_dict()["models"]] == [name]


@on_both
def test_weights_are_held_once(options):
    weight_bytes = 4 * 2048 * 2048
    path = save_methods(dict.fromkeys(["add", "read"], randomize(Ledger(2048))))
    load = f"pumice.load({str(path)!r}, method='read', **{options})"
    _, shared, apart = memory_growth(
        # The first compiles all kernels, which takes memory too.
        f"x = numpy.ones((8, 2048), 'f'); first = {load}; first.method('add')(x); first(x);"
        f"model = {load}; model(x)",
        "model.method('add')(x)",
        f"other = {load}; other(x)",
    )
    path.unlink()
    assert shared < weight_bytes / 2
    assert apart > weight_bytes or (options is GPU and DEVICE["type"] != "software")


@everywhere
def test_a_reset_of_any_method_resets_all(options, saved):
    original, path = saved
    model = pumice.load(path, method="add", **options)
    for name in METHODS:
        call(model, copy.deepcopy(original), *METHODS, "read")
        model.method(name).reset()


@everywhere
def test_instances_have_their_own_state_for_methods_that_another_has_loaded(options, saved):
    original, path = saved
    first, second, third = (copy.deepcopy(original) for _ in range(3))
    model = pumice.load(path, method="read", **options)
    other = model.instance()
    call(other, second, "read")
    call(model, first, "add", "store", "read")
    call(other, second, "read", "store", "read")
    of_a_method = model.method("add").instance()
    x = torch.randn(8, 16)
    assert_matches(of_a_method(x), third.add(x))
    for each, module in ((of_a_method, third), (model, first), (other, second)):
        call(each, module, "read")


def test_an_overflow_in_one_method_keeps_the_state_of_all(ledger):
    module, path = ledger
    model = pumice.load(path, method="read", **FP16)
    call(model, module, *METHODS, tolerance=1e-2)
    x = torch.randn(8, 16) * 1e7
    with pytest.warns(match="beyond the range of float16"):
        assert_matches(model.method("add")(x), module.add(x))
    call(model, module, "store", "add")
    call(model, module, "read", tolerance=1e-2)


@on_both
@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))],
    ids=["copy", "deepcopy", "pickle"],
)
def test_a_duplicate_has_the_state_of_all_methods(duplicate, options, ledger):
    module, path = ledger
    model = pumice.load(path, method="add", **options)
    call(model, module, "store", "add")
    x = torch.randn(8, 16)
    for original, name in ((model, "add"), (model.method("store"), "store")):
        other, twin = duplicate(original), copy.deepcopy(module)
        call(other, twin, "read")
        assert_matches(other(x), getattr(twin, name)(x))
        call(other, twin, "read")
    call(model, module, "read")


def test_methods_that_are_pickled_together_still_share_state(ledger):
    module, path = ledger
    model = pumice.load(path, method="store", **CPU)
    add, read = pickle.loads(pickle.dumps([model.method("add"), model.method("read")]))
    x = torch.randn(8, 16)
    assert_matches((add(x), read(x)), (module.add(x), module.read(x)))


@on_both
@pytest.mark.parametrize("order", [("add", "read"), ("read", "add")], ids=" ".join)
def test_a_written_buffer_that_was_saved_with_two_values_is_refused(order, options):
    modules = {name: randomize(Ledger()).requires_grad_(False) for name in order}
    path = save_methods(modules)
    model = pumice.load(path, method=order[0], **options)
    call(model, modules[order[0]], order[0])
    for _ in range(2):
        with pytest.raises(pumice.Error, match=r"cannot share the buffer total.* option method"):
            model.method(order[1])
    call(model, modules[order[0]], order[0])
    call(pumice.load(path, method=order[1], **options), modules[order[1]], order[1])


@on_both
def test_weights_of_one_name_that_differ_stay_apart(options, ledger):
    module, _ = ledger
    other = copy.deepcopy(module)
    randomize(other.layer)
    other.total = module.total
    model = pumice.load(save_methods({"add": module, "read": other}), method="add", **options)
    call(model, module, "add")
    call(model, other, "read")


def test_methods_of_a_pte_that_are_constants():
    model, x = pumice.load(SIGNATURES / "methods.pte", **GPU), torch.randn(2, 4)
    assert sorted(model.methods) == ["forward", "get_max_length", "get_scale", "halve"]
    assert model.method("get_max_length")() == 16
    assert_matches((model.method("halve")(x), model(x)), (x.cumsum(1) / 2, x.relu() + 1))


@everywhere
@pytest.mark.parametrize("first", ["add", "read"])
@pytest.mark.parametrize("file", ["tally", "tally_unnamed"])
def test_a_pte_shares_its_mutable_buffers(file, first, options):
    model = pumice.load(SIGNATURES / f"{file}.pte", method=first, **options)
    total, x = torch.zeros(2, 4), torch.randn(2, 4)
    for _ in range(2):
        assert_matches(model.method("add")(x), total.add_(x) * 2)
        assert_matches(model.method("read")(x), total * x)
    assert_matches(pickle.loads(pickle.dumps(model)).method("read")(x), total * x)
    assert_matches(model.instance().method("read")(x), torch.zeros(2, 4))


@pytest.mark.parametrize(("first", "second"), [("add", "read"), ("read", "add")])
def test_a_pte_that_does_not_say_what_is_shared_is_refused(first, second):
    model, x = pumice.load(SIGNATURES / "tally_apart.pte", method=first, **CPU), torch.ones(2, 4)
    with pytest.raises(pumice.Error, match="does not say whether read has the same"):
        model.method(second)
    assert_matches(model(x), 2 * x if first == "add" else 0 * x)


@pytest.mark.filterwarnings("error:.*matches no op")
def test_an_option_that_suits_one_method_gets_no_note_from_another(ledger):
    module, path = ledger
    call(pumice.load(path, method="add", **SPLIT), module, "add", "read")


@everywhere
def test_weights_that_are_given_reach_methods_loaded_before_and_after(ledger, options):
    module, path = ledger
    model = pumice.load(path, method="store", **options)
    for loaded in ("add", "read"):
        model.set_weights({"layer.weight": module.layer.weight.normal_(0, 0.2)})
        call(model, module, "store", "add", loaded)
    model.set_weights({"layer.bias": module.layer.bias.normal_()})
    call(pickle.loads(pickle.dumps(model)), copy.deepcopy(module), "read", "add")
    call(model, module, "read", "add")


@pytest.mark.parametrize("is_loaded", [False, True])
def test_weights_that_are_given_leave_an_unrelated_module_alone(is_loaded):
    ours, theirs = (randomize(Ledger()).requires_grad_(False) for _ in range(2))
    x, path = torch.randn(8, 16), new_path()
    layers = {"ours": ours.layer, "theirs": theirs.layer}
    package_pt2(
        str(path), exported_programs={k: torch.export.export(v, (x,)) for k, v in layers.items()}
    )
    model = pumice.load(path, method="ours", **GPU)
    if is_loaded:
        model.method("theirs")
    model.set_weights({"bias": ours.layer.bias.normal_()})
    model.method("theirs").set_weights({"weight": theirs.layer.weight.normal_()})
    for each in (model, pickle.loads(pickle.dumps(model))):
        for name, layer in layers.items():
            assert_matches(each.method(name)(x), layer(x))

    theirs.layer.bias.copy_(ours.layer.bias)
    package_pt2(
        str(path), exported_programs={k: torch.export.export(v, (x,)) for k, v in layers.items()}
    )
    model = pumice.load(path, method="ours", **CPU)
    steps = [lambda: model.method("theirs"), lambda: model.set_weights({"bias": x[0]})]
    steps[not is_loaded]()
    with pytest.raises(pumice.Error, match="does not say whether they share"):
        steps[is_loaded]()
