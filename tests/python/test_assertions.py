"""What is an error in PyTorch refuses the call, and never becomes a value."""

import pytest
import torch
import torch.nn.functional as F
from support import CPU, GPU, MIXED, as_module, assert_matches, save
from torch import nn, tensor
from torch._higher_order_ops import while_loop
from torch.export import Dim

import pumice


def check_refusal(function, good, bad, message, gpu=GPU, **export_options):
    """Calls with `bad` fail here as they do in PyTorch, and those with `good` still work."""
    with pytest.raises((RuntimeError, IndexError, ZeroDivisionError)):
        as_module(function)(*bad)
    path = save(function, good[0], **export_options)
    for options in (gpu, CPU):
        model = pumice.load(path, **options)
        with pytest.raises(pumice.Error, match=message):
            model(*bad)
        for inputs in good:
            assert_matches(model(*inputs), as_module(function)(*inputs))


def asserting(statement):
    def function(x):
        statement(x)
        return x + 1

    return function


@pytest.mark.parametrize(
    ("statement", "message", "gpu"),
    [
        (lambda x: torch._assert_async((x > 0).all(), "too small"), "too small", GPU),
        (lambda x: torch._assert_async(x.min().clamp(min=0)), "assertion of the model", GPU),
        (lambda x: torch._check(x.min().item() > 0), "assertion failed", GPU),
        (lambda x: torch._check(x.min().item() * 0.1 > 0.05), "assertion failed", GPU),
        (lambda x: torch._check((x > 0).all().item()), "assertion failed", GPU),
        (lambda x: torch._check(x.min().long().item() > 0), "assertion failed", MIXED),
        (lambda x: torch.sym_constrain_range(x[1].long().item(), min=0), "least value|u0", MIXED),
    ],
)
def test_checks_that_the_model_makes(statement, message, gpu):
    check_refusal(asserting(statement), [(tensor([1.0, 2]),)], (tensor([1.0, -2]),), message, gpu)


@pytest.mark.parametrize(
    "divide",
    [
        torch.floor_divide,
        torch.remainder,
        torch.fmod,
        lambda a, b: torch.div(a.int(), b.int(), rounding_mode="trunc"),
        lambda a, b: a.clone().div_(b[1], rounding_mode="floor"),
    ],
)
def test_integer_division_by_zero(divide):
    a = tensor([[7, -7], [8, 0]])
    check_refusal(divide, [(a, tensor([2, -3]))], (a, tensor([2, 0])), "divides an integer by zero")


def test_division_by_a_size_or_a_number_that_is_zero():
    shapes = ({0: Dim("n", min=2, max=9)},)
    good, bad = [(torch.arange(5),)], (torch.arange(3),)
    check_refusal(lambda x: x % (x.shape[0] - 3), good, bad, "by zero", dynamic_shapes=shapes)
    check_refusal(lambda x: x * (1 / (x.shape[0] - 3)), good, bad, "by zero", dynamic_shapes=shapes)
    with pytest.raises(pumice.Error, match="divides an integer by zero"):
        pumice.load(save(lambda x: x // 0, bad), **GPU)(*bad)


def test_a_check_that_the_sizes_decide_needs_no_kernel():
    def function(x):
        return x // 3 + x % (x.shape[0] - 3)

    path = save(function, (torch.arange(5),), dynamic_shapes=({0: Dim("n", max=9)},))
    assert len(pumice.plan(path, target="nvidia-hopper").to_dict()["kernels"]) == 1


def test_nothing_is_divided_by_zero_if_there_is_nothing_to_divide():
    check_refusal(
        lambda a, b: a[a > 0] // b,
        [(tensor([4, 6]), tensor([2])), (tensor([-4, -6]), tensor([0]))],
        (tensor([4, 6]), tensor([0])),
        "by zero",
        MIXED,
    )


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("bad", [-1, 3, 2**32])
def test_one_hot_out_of_range(bad, decompose):
    good = [(tensor([0, 2]),)]
    check_refusal(
        lambda i: F.one_hot(i, 3), good, (tensor([0, bad]),), "[cC]lass", decompose=decompose
    )


EXTREMES = [
    torch.max,
    torch.argmin,
    torch.aminmax,
    lambda x: x.amin(0),
    lambda x: x.max(0),
    lambda x: torch.linalg.vector_norm(x, torch.inf),
]


@pytest.mark.parametrize("extreme", EXTREMES)
def test_the_extreme_of_nothing(extreme):
    def of_data(x):
        chosen = x[x > 5]
        return tuple(torch.utils._pytree.tree_leaves(extreme(chosen)))

    good = [(tensor([7.0, 1, 9]),), (tensor([7.0, 1, 2]),)]
    check_refusal(of_data, good, (torch.ones(3),), "is empty|assertion failed", MIXED)


def test_the_extreme_of_an_empty_input():
    good, shapes = [(torch.randn(3, 2),)], ({0: Dim("n")},)
    check_refusal(lambda x: x.argmax(0), good, (torch.ones(0, 2),), "empty", dynamic_shapes=shapes)


def put(x, values):
    y = x.clone()
    y[x > 0] = values
    return y


@pytest.mark.parametrize(
    ("function", "good", "bad", "message"),
    [
        (lambda p: F.binary_cross_entropy(p, p * 0), [0.0, 0.5], [0.5, 1.5], "from 0 to 1"),
        (lambda q: q.quantile(q, interpolation="lower"), [0.0, 1.0], [0.5, 1.1], "from 0 to 1"),
        (lambda x: put(x, torch.ones(2)), [1.0, 2, -1], [1.0, -2, -1], "one for each"),
        (lambda x: x.histc(3), [1.0, 2], [1.0, torch.inf], "finite"),
    ],
)
def test_values_that_an_op_does_not_take(function, good, bad, message):
    check_refusal(function, [(tensor(good),)], (tensor(bad),), message)


def test_repeats_that_do_not_fit_the_output_size():
    """PyTorch means to raise for these, but may crash first."""
    path = save(lambda n: n.repeat_interleave(n, output_size=3), (tensor([1, 2]),))
    model = pumice.load(path, **CPU)
    for counts, message in [([2, 2], "add up"), ([4, -1], "negative")]:
        with pytest.raises(pumice.Error, match=message):
            model(tensor(counts))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, a, b):
        return self.calls.add_(1) + a // b


@pytest.mark.parametrize("options", [GPU, CPU])
def test_a_refused_call_changes_no_state(options):
    model = pumice.load(save(Counter(), (tensor([4]), tensor([2]))), **options)
    with pytest.raises(pumice.Error, match=r"aten.floor_divide.*by zero"):
        model(tensor([4]), tensor([0]))
    assert model(tensor([4]), tensor([2])).tolist() == [3]


def checked_row(x, i):
    row = i.item()
    torch._check(row >= 0)
    torch._check(row < 3)
    return x[row] * 2


@pytest.mark.parametrize(
    ("branch", "bad", "gpu"),
    [
        (lambda x, i: x.sum() + 7 // i, 0, GPU),
        (lambda x, i: asserting(lambda _: torch._assert_async(i > 0, "no"))(x).sum(), 0, GPU),
        (lambda x, i: x[x > i].max(), 9, MIXED),
        (lambda x, i: x[x > i].median(0)[0], 9, MIXED),
        (checked_row, 10**6, MIXED),
    ],
)
def test_a_branch_that_is_not_taken_refuses_nothing(branch, bad, gpu):
    def function(taken, x, i):
        return torch.cond(taken, branch, lambda x, i: x.sum(), (x, i))

    x, yes, no = tensor([1.0, 2, 3]), tensor(True), tensor(False)
    good = [(yes, x, tensor(1)), (no, x, tensor(bad))]
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        path = save(function, good[0])
    for options in (gpu, CPU):
        model = pumice.load(path, **options)
        with pytest.raises(pumice.Error):
            model(yes, x, tensor(bad))
        assert_matches(model(*good[0]), branch(x, tensor(1)))
        assert_matches(model(*good[1]), x.sum())


def test_a_branch_on_a_size_guards_a_division_by_it():
    def function(x):
        return torch.cond(x.shape[0] > 3, lambda x: x // (x.shape[0] - 3), torch.neg, (x,))

    path = save(function, (torch.arange(5),), dynamic_shapes=({0: Dim("n", max=9)},))
    for options in (GPU, CPU):
        model = pumice.load(path, **options)
        assert model(torch.arange(3)).tolist() == [0, -1, -2]
        assert model(torch.arange(5)).tolist() == [0, 0, 1, 1, 2]


def test_checks_in_and_before_a_loop():
    def function(steps, stride):
        torch._assert_async(stride > 0, "it would never end")

        def body(i, total):
            return i + stride, total + 12 // (3 - i)

        return while_loop(lambda i, _: i < steps, body, (tensor(0), tensor(0)))[1]

    path = save(function, (tensor(2), tensor(1)))
    for options in (GPU, CPU):
        model = pumice.load(path, **options)
        with pytest.raises(pumice.Error, match="divides an integer by zero"):
            model(tensor(5), tensor(1))
        with pytest.raises(pumice.Error, match="it would never end"):
            model(tensor(5), tensor(0))
        assert model(tensor(3), tensor(1)).item() == 4 + 6 + 12


def test_a_plain_assert_under_torch_compile():
    # Dynamo knows Python's own assert, and pytest would rewrite one that stood in this file.
    names = {}
    exec("def function(x):\n assert (x > 0).all(), 'not positive'\n return x.log()", names)
    function = names["function"]
    compiled = torch.compile(function, backend="pumice", options=MIXED, fullgraph=True)
    assert_matches(compiled(tensor([1.0, 2])), function(tensor([1.0, 2])))
    with pytest.raises(RuntimeError, match="not positive"):
        compiled(tensor([1.0, -2]))
