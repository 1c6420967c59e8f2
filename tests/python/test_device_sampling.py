"""The GPU's sampler gives what the host's does, which is compared with transformers elsewhere."""

import functools

import numpy as np
import pytest
from support import BASE_TIER, GPU, new_path
from test_llm import finished, loaded, saved

import pumice
from pumice import _saving, llm
from pumice.llm._device_sampling import NO_TOKEN, NOT_FINITE, DeviceSampler
from pumice.llm._edits import Rules
from pumice.llm._export._sampler import trace_sampler
from pumice.llm._sampling import Sampler

VOCABULARY, ROWS = 5003, 4
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.8},
    {"temperature": 1, "top_k": 40},
    {"temperature": 1.3, "top_k": 500},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 2, "min_p": 0.05},
    {"temperature": 1, "top_k": 30, "top_p": 0.6, "min_p": 0.2},
    {"temperature": 1e-300, "top_k": 1 << 31},
]


@functools.cache
def exported():
    with (path := new_path()).open("wb") as file:
        _saving.save_methods(trace_sampler(VOCABULARY, ROWS), file)
    return path


def edits_for(rng):
    history = rng.integers(VOCABULARY, size=rng.integers(2, 300)).tolist()
    settings = {"eos_token_id": [1], "repetition_penalty": 1.5, "frequency_penalty": 0.5}
    rules = Rules(settings | {"logit_bias": {VOCABULARY - 1: 4}}, VOCABULARY, history[:1], 1, 999)
    bits = rng.integers(-(2**31), 2**31, -(-VOCABULARY // 32), np.int32)
    return [None, rules.edits(history, None), rules.edits(history, bits)][rng.integers(3)]


@pytest.mark.parametrize("options", [GPU, BASE_TIER])
def test_it_draws_the_tokens_that_the_host_does(options):
    on_device, rng = DeviceSampler(exported(), VOCABULARY, options), np.random.default_rng(0)
    for turn in range(3 * len(SETTINGS)):
        chosen = [SETTINGS[turn % len(SETTINGS)], *rng.choice(SETTINGS, 3 * (turn >= 16))]
        logits = rng.normal(0, 3, (len(chosen), 1, VOCABULARY)).astype(np.float32)
        edits = [edits_for(rng) for _ in chosen]
        ours, theirs = ([Sampler(own, turn) for own in chosen] for _ in range(2))
        expected = [draw(row[0], own) for draw, row, own in zip(theirs, logits, edits, strict=True)]
        assert on_device(logits, ours, edits) == expected, chosen


@pytest.mark.parametrize("settings", SETTINGS[:5], ids=str)
def test_a_row_with_no_answer_says_so_and_spares_the_others(settings):
    logits = np.zeros((ROWS, 1, VOCABULARY), np.float32)
    logits[0, 0, 77], logits[1, 0, 9], logits[2], logits[3, 0, 5] = np.nan, np.inf, -np.inf, 99
    tokens = DeviceSampler(exported(), VOCABULARY, GPU)(logits, [Sampler(settings)] * 4, [None] * 4)
    assert tokens == [NOT_FINITE, NOT_FINITE, NO_TOKEN, 5]


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.9, "repetition_penalty": 1.3}], ids=str)
def test_only_tokens_leave_the_gpu(settings, monkeypatch):
    settings = {"max_new_tokens": 12, "seed": 5, **settings}
    expected = finished(loaded("llama").stream("Hi", **settings)).tokens
    model = llm.load(saved("llama")[1], **GPU)
    monkeypatch.setattr(Sampler, "__call__", None)
    monkeypatch.setattr(pumice.DeviceArray, "__array__", None)
    assert finished(model.stream("Hi", **settings)).tokens == expected
    for name in ("likeliest", "edit", "draw", "draw_from_few", "draw_from_ranked"):
        pumice.plan(exported(), method=name, compute_units="gpu_only", target="android-baseline")
