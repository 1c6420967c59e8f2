"""torch.compile(model, backend="pumice")."""

import copy
import math
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch
from support import CPU, GPU, MIXED, assert_matches, randomize
from torch import nn

import pumice
from pumice import backend


@pytest.fixture(autouse=True)
def fresh_and_without_gradients():
    torch.compiler.reset()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "part of the model ran in PyTorch")
        yield


def compiled(function, options=CPU, **settings):
    return torch.compile(function, backend="pumice", options=options, **settings)


def graphs():
    return backend.report().to_dict()["graphs"]


def left_in_pytorch():
    assert any(graph["pumice_ops"] for graph in graphs())
    return [op["op"] for graph in graphs() for op in graph["pytorch_ops"]]


def test_it_is_found_with_no_import():
    program = (
        "import torch\n"
        "print(torch.compile(lambda x: x * 2 + 1, backend='pumice')(torch.ones(2)).tolist())\n"
        "import pumice.backend; print(pumice.backend.report())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == "[3.0, 3.0]\ngraph 0: 2 ops in Pumice, 0 in PyTorch\n"


@pytest.mark.parametrize("options", [GPU, CPU])
def test_changing_shapes_compile_twice(options):
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    module = randomize(nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 5)))
    model = compiled(module, options)
    for batch, side in [(2, 8), (3, 9), (5, 12), (2, 8)]:
        x = torch.randn(batch, 3, side, side)
        assert_matches(model(x), module(x))
    assert (len(graphs()), left_in_pytorch()) == (2, [])


def test_integers_and_empty_tensors():
    def function(x, n, shift):
        return x[:n].reshape(n * x.shape[1]) * n / math.sqrt(n + 1) + shift, n + x.shape[0]

    model = compiled(function, dynamic=True)
    for rows, n, shift in [(6, 4, 5), (9, 2, -3), (7, 7, 0), (4, 0, 1), (0, 0, 2)]:
        x = torch.randn(rows, 3)
        assert_matches(model(x, n, shift), function(x, n, shift))
    assert left_in_pytorch() == []


def test_ops_that_cannot_run_stay_in_pytorch_and_are_named():
    def function(x):
        wave = torch.special.airy_ai(x.tanh())
        return (
            torch.linalg.inv(x.t() + 5 * torch.eye(4)).sum() + wave * torch.linalg.eigvals(x).abs()
        )

    x = torch.randn(4, 4)
    model = compiled(function)
    with pytest.warns(UserWarning, match="special_airy_ai.default: Pumice does not have") as caught:
        assert_matches(model(x), function(x))
    assert caught[0].filename == __file__
    assert len(left_in_pytorch()) == 2 and "linalg_eig" in str(backend.report())


def test_sizes_from_data_and_checks_of_matrices_stay_in_pumice():
    def function(x):
        rows = x[x[:, 0] > 0]
        return rows.exp().T, rows.round().unique().sum(), torch.linalg.inv(x[:4] + 4 * torch.eye(4))

    model = torch.compile(function, backend="pumice", options=GPU, fullgraph=True)
    for x in (torch.randn(9, 4), torch.randn(20, 4), -torch.rand(20, 4)):
        assert_matches(model(x), function(x))
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        model(-4 * torch.eye(20, 4))


def test_a_size_from_data_may_cross_an_op_that_stays_in_pytorch():
    def function(x):
        return torch.special.airy_ai(x[x[:, 0] > 0].exp().T).sin(), x.cos()

    x = torch.randn(9, 4)
    with pytest.warns(UserWarning, match="from outside its part"):
        assert_matches(
            torch.compile(function, backend="pumice", options=CPU, fullgraph=True)(x), function(x)
        )
    assert "aten.exp.default" not in left_in_pytorch()


def test_graph_breaks_keep_writes_aliases_and_strides():
    def function(x):
        x.add_(1)
        y = x.t() * 2
        row = y[1]
        torch._dynamo.graph_break()
        row.mul_(3)
        return (y.t().view(-1) if y.sum() > 0 else y), y.is_contiguous()

    model = compiled(function)
    for x in (torch.rand(3, 4), -5 - torch.rand(3, 4)):
        other = x.clone()
        assert_matches(model(x), function(other))
        assert_matches(x, other)
    assert len(graphs()) > 1


def written_then_viewed(x):
    x[0] += 1
    return x * 2, x[1:, x.shape[1] // 2 :]


def viewed_then_written(x):
    rows, columns = (x * 2)[0].expand(3, -1), (x + 1)[:, 1:3]
    torch.compiler.disable(lambda: rows[0].add_(1))()
    return rows, columns, columns.contiguous().mul_(2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 2, x[:, x.shape[1] // 2 :]),
        lambda x: (x.sin(), x.t()[-2], x.cos(), *x.chunk(2, 1)),
        lambda x: ((x * 2)[:, 1:].as_strided((2, 2), (1, 2)), x.as_strided((2,), (1,), 1) * 2),
        written_then_viewed,
        viewed_then_written,
    ],
    ids=["slice", "several", "as_strided", "written first", "written later"],
)
def test_views_have_the_right_elements_and_memory(function):
    model = compiled(function)
    for width, margin in [(4, 0), (6, 0), (10, 0), (8, 2), (6, 3)]:
        ours = torch.randn(3 + margin, width + margin)
        theirs = ours.clone()
        results, expected = model(ours[margin:, margin:]), function(theirs[margin:, margin:])
        assert_matches(results, expected)
        for whole in (ours, theirs):
            whole.add_(1)
        assert_matches(results, expected)
    assert left_in_pytorch() == []


def test_a_view_of_a_buffer_crosses_a_graph_break():
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cos", torch.randn(16, 4))

        def forward(self, x, position):
            y = x * 2
            rows = self.cos[position : position + x.shape[0]]
            y = y.tanh()
            torch._dynamo.graph_break()
            return y * rows

    module = Rotary()
    model = compiled(module)
    for position, length in [(0, 3), (3, 2), (5, 4), (9, 2)]:
        x = torch.randn(length, 4)
        assert_matches(model(x, position), module(x, position))
    assert {graph["parts"] for graph in graphs()} == {1}


# In this file's own functions, pytest would rewrite the statement.
PLAIN = {}
exec("def plain_assert(x):\n  assert (x > 0).all()\n  return x.log()", PLAIN)


def assert_with_no_result(x):
    torch._assert_async(x.min() > 0, "not positive")
    return x


def assert_between_ops_of_pytorch(x):
    y = torch.fft.fft(x)
    torch._assert_async(x.min() > 0)
    return torch.fft.ifft(y).real * 2


def check_of_an_item(x):
    torch._check((x <= 0).sum().item() == 0)
    return x * 2


@pytest.mark.filterwarnings("ignore:some ops stay")
@pytest.mark.parametrize("options", [MIXED, CPU])
@pytest.mark.parametrize(
    "function",
    [PLAIN["plain_assert"], assert_with_no_result, assert_between_ops_of_pytorch, check_of_an_item],
)
def test_a_failed_assertion_raises(function, options):
    model, x = compiled(function, options, fullgraph=True), torch.rand(4) + 1
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"(?i)assert|positive|nonzero"):
            model(-x)
        assert_matches(model(x), function(x))
    assert any(graph["pumice_ops"] for graph in graphs())


@pytest.mark.parametrize("shared_with_numpy", [False, True])
def test_weights_changed_after_compiling(shared_with_numpy):
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).eval()
    array = module[0].bias.detach().numpy() if shared_with_numpy else torch.zeros(1)
    x, model = torch.randn(3, 4), compiled(module)
    for change in [
        lambda: None,
        lambda: module[0].weight.data[2, 1].add_(1),
        lambda: array.__setitem__(0, 7),
        lambda: module[1].running_mean.add_(1),
        lambda: setattr(module[2].weight, "data", torch.randn(2, 4)),
        lambda: module.load_state_dict(randomize(copy.deepcopy(module)).state_dict()),
        lambda: setattr(module[0], "weight", nn.Parameter(torch.randn(4, 4))),
        lambda: module[2].bias.mul_(2),
    ]:
        change()
        assert_matches(model(x), module(x))
    assert left_in_pytorch() == []


@pytest.mark.parametrize("exported", [lambda weight: weight, torch.Tensor.detach])
def test_a_write_through_an_earlier_dlpack_view_is_seen(exported):
    module, x = nn.Linear(4, 4).requires_grad_(False), torch.randn(3, 4)
    view, model = np.from_dlpack(exported(module.weight)), compiled(module)
    for _ in range(3):
        assert_matches(model(x), module(x))
        view += 1


def test_a_changed_weight_needs_no_load_and_stays_quantised(monkeypatch):
    module, x, options = nn.Linear(64, 64), torch.randn(3, 64), {**CPU, "weights": "int4"}
    model, steps = compiled(module, options), []
    for _ in range(6):
        module.weight.normal_()
        steps.append((module.weight.clone(), pumice.compile(module, (x,), **options)(x)))
    assert_matches(model(x), steps[-1][1])
    assert (model(x) - module(x)).norm() > 0.03 * module(x).norm()
    monkeypatch.delattr("pumice._core.Session")
    for weight, expected in steps:
        module.weight.copy_(weight)
        assert_matches(model(x), expected)


def test_modules_that_share_a_weight_keep_their_own_on_several_threads(monkeypatch):
    base, x = nn.Linear(4, 4), torch.randn(2, 4)
    modules = [nn.Sequential(base, nn.Linear(4, 4)) for _ in range(2)]
    models, run = [compiled(module) for module in modules], pumice._model._Loaded.run
    models[0](x)
    with ThreadPoolExecutor(1) as pool:
        other = []

        def overtaken(*args):
            if not other:
                other.append(pool.submit(torch.no_grad()(models[1]), x))
                wait(other, timeout=0.5)
            return run(*args)

        monkeypatch.setattr(pumice._model._Loaded, "run", overtaken)
        assert_matches(models[0](x), modules[0](x))
        assert_matches(other[0].result(), modules[1](x))


def test_unchanged_weights_are_neither_read_nor_loaded_again(monkeypatch):
    first, second, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(2, 4)
    expected, models = [first(x), second(x)], [compiled(first), compiled(second)]
    assert_matches([model(x) for model in models], expected)
    monkeypatch.delattr("pumice._core.checksum")
    monkeypatch.delattr("pumice._core.Session")
    assert_matches([model(x) for model in models], expected)


def test_buffers_are_updated():
    module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).train()
    eager, model = copy.deepcopy(module), compiled(module)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "some ops stay")
        for x in torch.randn(3, 5, 3):
            assert_matches(model(x), eager(x))
    assert_matches(module.state_dict(), eager.state_dict())


def test_a_call_that_needs_gradients_runs_in_pytorch_with_one_warning():
    layer = nn.Linear(3, 3)

    def function(x):
        y = layer(x)
        torch._dynamo.graph_break()
        return y.sin().sum()

    model = compiled(function)
    with torch.enable_grad(), pytest.warns(UserWarning, match="needs gradients") as caught:
        for x in (torch.randn(2, 3), torch.randn(5, 3)):
            ours, theirs = (torch.autograd.grad(f(x), layer.weight) for f in (model, function))
            assert_matches(ours, theirs)
    assert sum("gradients" in str(warning.message) for warning in caught) == 1
    assert not any(graph["pumice_ops"] for graph in graphs())
    with torch.inference_mode():
        assert_matches(model(x), function(x))
    assert any(graph["pumice_ops"] for graph in graphs())


def test_bad_input_raises_what_pytorch_does():
    module = nn.Embedding(5, 2)
    model = compiled(module)
    with pytest.raises(IndexError):
        model(torch.tensor([5]))
    assert_matches(model(torch.tensor([4])), module(torch.tensor([4])))
    with pytest.raises(Exception, match="no option precison"):
        compiled(lambda x: x + 1, {"precison": "fp16"})(torch.ones(1))


def test_a_transformer_with_a_changing_length():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=30, num_hidden_layers=1, **sizes)
    module = randomize(transformers.BertModel(config))
    model = compiled(module, dynamic=True)
    for length in (5, 9):
        ids = torch.randint(30, (2, length))
        mask = (torch.arange(length) < torch.tensor([[length], [3]])).long()
        assert_matches(model(ids, attention_mask=mask), module(ids, attention_mask=mask))
    assert left_in_pytorch() == []
