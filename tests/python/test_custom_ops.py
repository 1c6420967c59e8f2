"""A user's own ops, and graphs that were traced on CUDA or under autocast."""

import pytest
import torch
import torch.nn.functional as F
from support import CPU, GPU, assert_matches, check, randomize, save
from torch import nn

import pumice

aten = torch.ops.aten


@torch.library.custom_op("pumice_tests::snake", mutates_args=())
def snake(x: torch.Tensor, rate: float) -> torch.Tensor:
    return torch.from_numpy(x.numpy() + (x * rate).sin().numpy() ** 2)


@torch.library.custom_op("pumice_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


snake.register_fake(lambda x, rate: torch.empty_like(x))
opaque.register_fake(torch.empty_like)
torch._decomp.register_decomposition(torch.ops.pumice_tests.snake.default)(
    lambda x, rate: x + (x * rate).sin() ** 2
)
LIBRARY = torch.library.Library("pumice_tests", "FRAGMENT")
LIBRARY.define("composite(Tensor x) -> Tensor")
LIBRARY.impl("composite", lambda x: snake(x, 2.0).flip(0), "CompositeImplicitAutograd")


def with_own_ops(x):
    return snake(x + 1, 0.5) * torch.ops.pumice_tests.composite(x)


@torch.no_grad()
def test_ops_with_a_decomposition_run_on_the_gpu():
    torch.compiler.reset()
    x = torch.randn(5, 7)
    backend = torch.compile(with_own_ops, backend="pumice", options=GPU)
    for model in (pumice.compile(with_own_ops, x, **GPU), backend):
        assert_matches(model(x), with_own_ops(x))


def test_all_that_is_missing_is_in_one_error_that_says_what_to_do():
    def lacking(x):
        return torch.special.airy_ai(opaque(snake(x, 1.0))), torch.linalg.eigvals(x)

    with pytest.raises(pumice.Error) as refusal:
        pumice.compile(lacking, torch.randn(3, 3), **CPU)
    message = str(refusal.value)
    assert all(word in message for word in ("opaque", "airy_ai", "eig", "register a decomposition"))
    assert "snake" not in message


def on_cuda(function, *inputs):
    """The file of a trace with CUDA's ops. A tensor on the meta device takes them too."""
    program = torch.export.export(_Call(function), tuple(x.to("meta") for x in inputs))
    program.example_inputs = None
    path = save(torch.neg, (torch.ones(1),))
    torch.export.save(program, path)
    return path


class _Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def test_cudas_attention_ops():
    def fused(q, k, v, bias):
        return (
            aten._scaled_dot_product_efficient_attention(q, k, v, bias, False)[0],
            aten._scaled_dot_product_efficient_attention(q, k, v, None, False, 0, True)[0],
            aten._scaled_dot_product_cudnn_attention(q, k, v, bias, False, scale=0.2)[0],
            aten._scaled_dot_product_flash_attention(q, k, v, 0, True)[0],
        )

    q, k, v, bias = (torch.randn(1, 2, *sizes) for sizes in [(5, 8), (16, 8), (16, 8), (5, 16)])
    attend = F.scaled_dot_product_attention
    expected = (
        attend(q, k, v, bias), attend(q, k, v, is_causal=True), attend(q, k, v, bias, scale=0.2),
        attend(q, k, v, torch.ones(5, 16).tril(11).bool()),
    )  # fmt: skip
    assert_matches(pumice.load(on_cuda(fused, q, k, v, bias), **GPU)(q, k, v, bias), expected)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter, self.norm, self.layer = nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.Linear(6, 6)

    def layers(self, x):
        y = self.layer(self.norm(self.filter(x)))
        return torch.einsum("bcl,bcm->blm", y, x), F.layer_norm(y + x[..., 2:], (6,)), y.float() * 3

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.layers(x)


@torch.no_grad()
def test_autocast_within_a_model_and_around_its_export():
    module, x = randomize(Mixed()), torch.randn(2, 4, 8)
    check(module, x, units=(GPU, CPU), tolerance=0.02)
    module.forward = module.layers
    with torch.autocast("cpu", torch.bfloat16):
        path, expected = save(module, (x,)), module(x)
    assert_matches(pumice.load(path, **GPU)(x), expected, 0.02)
