"""The kernels of one token: a cache that its product writes, and attention for one query."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support import (
    BASE_TIER,
    DEVICE,
    FP16,
    FRAGMENTS,
    GPU,
    STAGED,
    assert_matches,
    check,
    kernels_of,
    randomize,
    save,
    tolerance_for,
)
from test_llm import SIZES
from torch import nn

import pumice
from pumice import llm
from pumice.sweep._packed import round_weights

HEAD, HEADS, CELLS = 32, 2, 200
LENGTH = torch.export.Dim("length", min=1, max=CELLS)


def by_halves(x):
    return torch.cat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1)


def by_neighbours(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


class Layer(nn.Module):
    def __init__(self, turn, is_one_matrix=False):
        super().__init__()
        widths = [3 * HEADS * HEAD] if is_one_matrix else [HEADS * HEAD] * 3
        self.turn, self.layers = turn, nn.ModuleList(nn.Linear(64, width) for width in widths)
        self.register_buffer("keys", torch.zeros(HEADS, CELLS, HEAD))
        self.register_buffer("values", torch.zeros(HEADS, CELLS, HEAD))

    def forward(self, x, angles, cells):
        cos, sin = angles.cos(), angles.sin()
        parts = [layer(x) for layer in self.layers]
        parts = parts[0].chunk(3, 1) if len(parts) == 1 else parts
        q, k, v = (part.unflatten(1, (HEADS, HEAD)).transpose(0, 1) for part in parts)
        self.keys.index_copy_(1, cells, k * cos + self.turn(k) * sin)
        self.values.index_copy_(1, cells, v)
        return q * 2, self.keys * 1, self.values * 1


def tokens(count):
    return torch.randn(count, 64), torch.randn(count, HEAD), torch.randperm(CELLS)[:count]


def exported(module):
    return save(module, tokens(5), dynamic_shapes=[{0: LENGTH}] * 3)


def scatters(path, **options):
    return sum(kernel["variant"] == "scatter" for kernel in kernels_of(path, **options))


@pytest.mark.parametrize(
    ("turn", "is_one_matrix", "left"),
    [
        (by_halves, False, 0),
        (by_halves, True, 0),
        (by_neighbours, False, 0),
        (lambda x: x.flip(-1), False, 1),
        (lambda x: x.roll(1, -2), False, 1),
    ],
)
def test_the_product_writes_the_cache(turn, is_one_matrix, left):
    module = randomize(Layer(turn, is_one_matrix))
    path = exported(module)
    assert scatters(path, **GPU) == left and scatters(path, **BASE_TIER) == 2
    for options in (GPU, FRAGMENTS, STAGED):
        model, eager = pumice.load(path, **options), copy.deepcopy(module)
        for inputs in map(tokens, (37, 1, 3)):
            assert_matches(model(*inputs), eager(*inputs), tolerance_for(options))


def test_with_low_bit_weights():
    module = randomize(Layer(by_halves))
    path = exported(module)
    assert round_weights(module, path, weights="int4")
    model = pumice.load(path, weights="int4", **FRAGMENTS)
    for inputs in map(tokens, (37, 1)):
        assert_matches(model(*inputs), module(*inputs), tolerance_for(FRAGMENTS))
    assert scatters(path, weights="int4", **FRAGMENTS) == 0


@pytest.mark.parametrize("count", [1, 9])
def test_a_bad_cell_leaves_the_cache_as_it_was(count):
    module, (x, angles, cells) = randomize(Layer(by_halves)), tokens(count)
    model = pumice.load(exported(module), **GPU)
    with pytest.raises(pumice.Error, match=f"index_copy.*index {CELLS} is out of range"):
        model(x, angles, cells.index_fill(0, torch.tensor(count - 1), CELLS))
    inputs = tokens(2)
    assert_matches(model(*inputs), module(*inputs))


def test_a_layer_has_five_barriers_for_a_token(tmp_path):
    def barriers(layers):
        module = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES | {"num_hidden_layers": layers}))
        llm.export(module.eval(), path := tmp_path / f"{layers}.pt2")
        return sum(kernel["barrier"] for kernel in kernels_of(path, target="nvidia-hopper"))

    assert barriers(3) - barriers(2) == 5


@pytest.mark.parametrize("options", [GPU, FP16], ids=["fp32", "fp16"])
@pytest.mark.parametrize(("keys", "head", "value"), [(7, 32, 32), (300, 20, 6), (2100, 8, 29)])
def test_one_query(keys, head, value, options):
    def attend(q, k, v, bias, seen):
        attention = F.scaled_dot_product_attention
        plain = attention(q, k, v), attention(q, k, v, is_causal=True)
        return *plain, attention(q, k, v, bias), attention(q, k, v, seen)

    inputs = [torch.randn(2, 1, *s) for s in [(1, head), (keys, head), (keys, value), (1, keys)]]
    seen = (torch.arange(keys) > keys * 0.6) & (torch.arange(keys) < keys - 1)
    path = check(attend, *inputs, seen[None], units=[options])
    variants = [k["variant"] for k in kernels_of(path, **options) if "attention" in k["variant"]]
    assert len(variants) == 4
    assert all(("vector" in own) == DEVICE["features"]["subgroups"] for own in variants)


def test_the_tile_of_one_query_takes_any_number():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v)

    k, v = torch.randn(2, 1, 1, 1500, 16)
    shapes = [{2: torch.export.Dim("queries", min=1, max=64)}, None, None]
    model = pumice.load(
        save(attend, (torch.randn(1, 1, 20, 16), k, v), dynamic_shapes=shapes), **GPU
    )
    for q in (torch.randn(1, 1, count, 16) for count in (1, 2, 4)):
        assert_matches(model(q, k, v), attend(q, k, v))


@pytest.mark.parametrize("buckets", ["lazy", "ahead"])
def test_a_token_of_several_texts_has_tiles_of_its_own(buckets, tmp_path):
    """In a process of its own, whose cache then holds each shader that it has compiled."""
    keys = torch.randn(1, 1, 300, 16)

    def attend(q):
        own = keys.expand(q.shape[0], -1, -1, -1)
        return F.scaled_dot_product_attention(q, own, own)

    sizes = {0: torch.export.Dim("texts", max=8), 2: torch.export.Dim("tokens", max=8)}
    path = save(attend, (torch.randn(2, 1, 4, 16),), dynamic_shapes=[sizes])
    script = f"""
import pathlib, numpy, pumice
model = pumice.load({str(path)!r}, buckets={buckets!r}, **{GPU})
for texts, tokens in [(2, 4), (8, 1), (4, 2), (7, 1)]:
    model(numpy.ones((texts, 1, tokens, 16), "float32"))
    print(len(list(pathlib.Path({str(tmp_path)!r}).rglob("*"))))
"""
    environment = os.environ | {"PUMICE_CACHE_DIR": str(tmp_path)}
    first, *later = subprocess.check_output([sys.executable, "-c", script], env=environment).split()
    assert len(set(later)) == 1
    assert (later[0] != first) == (buckets == "lazy")
