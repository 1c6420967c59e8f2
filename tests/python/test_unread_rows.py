"""Layers before a selection of rows compute only those."""

import pytest
import torch
import torch.nn.functional as F
from support import CPU, FP16, GPU, assert_matches, check, command, kernels_of, randomize, save
from torch import nn

import pumice

TEXTS, TOKENS, WIDTH = 3, 20, 32


class Tail(nn.Module):
    def __init__(self, select, between=lambda x: x):
        super().__init__()
        self.select, self.between, self.norm = select, between, nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 96), nn.Linear(48, WIDTH)
        self.place = nn.Parameter(torch.randn(TOKENS, WIDTH))

    def forward(self, x):
        gate, up = self.up(self.norm(x + self.place[: x.shape[1]])).chunk(2, -1)
        return self.select(x + self.down(self.between(F.silu(gate) * up)))


def rows_of_products(path, **options):
    kernels = kernels_of(path, **GPU, **options)
    problems = [k["problem"].split(";")[0] for k in kernels if "matmul" in k["variant"]]
    return [int(problem.split("x")[-4]) for problem in problems]


SELECTIONS = {
    "first": (lambda x: x[:, 0], TEXTS),
    "last": (lambda x: x[:, -1:], TEXTS),
    "strided": (lambda x: x[:, 1::3], TEXTS * 7),
    "one_text": (lambda x: x[1], TOKENS),
    "twice": (lambda x: (x[:, 2].tanh(), x[:, 2] * 2), TEXTS),
    "most": (lambda x: x[:, 1:], TEXTS * TOKENS),
    "columns": (lambda x: x[..., :4], TEXTS * TOKENS),
    "two_places": (lambda x: x[:, 0] + x[:, 1], TEXTS * TOKENS),
    "and_all": (lambda x: (x[:, 0], x), TEXTS * TOKENS),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_selections(name):
    select, rows = SELECTIONS[name]
    path = check(randomize(Tail(select)), torch.randn(TEXTS, TOKENS, WIDTH), units=[CPU, GPU, FP16])
    assert rows_of_products(path) == [rows, rows]
    command("check", path, **GPU)


BETWEEN = {
    "flip_columns": (lambda x: x.flip(-1), TEXTS),
    "softmax": (lambda x: x.softmax(-1), TEXTS),
    "flip_tokens": (lambda x: x.flip(1), TEXTS * TOKENS),
    "centre_tokens": (lambda x: x - x.mean(1, keepdim=True), TEXTS * TOKENS),
    "shift": (lambda x: F.pad(x, (0, 0, 1, -1)), TEXTS * TOKENS),
    "running_sum": (lambda x: x.cumsum(1), TEXTS * TOKENS),
    "regrouped": (lambda x: x.transpose(0, 1).reshape(x.shape), TEXTS * TOKENS),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_work_across_rows_keeps_them(name):
    between, rows = BETWEEN[name]
    module = randomize(Tail(lambda x: x[:, -1], between))
    path = check(module, torch.randn(TEXTS, TOKENS, WIDTH), units=[CPU, GPU])
    assert rows_of_products(path)[1] == TEXTS
    assert rows_of_products(path)[0] == rows


@pytest.mark.parametrize("options", [CPU, GPU], ids=["cpu", "gpu"])
def test_dynamic_sizes(options):
    module = randomize(Tail(lambda x: x[:, -1]))
    sizes = {0: torch.export.Dim("texts", max=64), 1: torch.export.Dim("tokens", max=TOKENS)}
    path = save(module, (torch.randn(2, 9, WIDTH),), dynamic_shapes=[sizes])
    assert rows_of_products(path) == [2, 2]
    model = pumice.load(path, **options)
    for x in (torch.randn(*shape, WIDTH) for shape in [(1, 1), (1, TOKENS), (9, 1), (33, 7)]):
        assert_matches(model(x), module(x))


def test_work_on_the_operand_stays_in_the_epilogue_before_it():
    gains, weight = torch.randn(WIDTH), torch.randn(WIDTH, 600)

    def attend(x):
        return (F.scaled_dot_product_attention(x, x, x) * gains @ weight)[:, -1]

    path = check(attend, torch.randn(1, TOKENS, WIDTH), units=[GPU])
    assert rows_of_products(path) == [1]
    assert len(kernels_of(path, **GPU)) == 2


def test_a_size_from_data_selects_nothing_beforehand():
    def select(x):
        count = (x[0, :, 0] > 100).sum().item()
        torch._check(count >= 0)
        torch._check(count < TOKENS)
        return x[:, count]

    check(randomize(Tail(select)), torch.randn(TEXTS, TOKENS, WIDTH), units=[CPU, GPU])
