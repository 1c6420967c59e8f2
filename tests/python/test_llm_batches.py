"""Several texts decoded together, each in its own slot of the cache."""

import functools
import random
import shutil

import pytest
import torch
import torch.nn.functional as F
from support import BASE_TIER, CPU, FP16, FRAGMENTS, GPU, STAGED, check, kernels_of, new_path
from test_chat import greedy_with_window, reads, windowed  # noqa: F401
from test_llm import finished, greedy, new_module, saved

import pumice
from pumice import llm

SLOTS = 3


@functools.cache
def slotted(name, device="cpu"):
    folder = windowed()[1] if name == "windowed" else saved(name)[1]
    model = llm.load(folder, slots=SLOTS, **(CPU if device == "cpu" else GPU))
    assert model.slots == SLOTS
    return model


@pytest.mark.parametrize(
    ("name", "device"), [("llama", "cpu"), ("llama", "gpu"), ("gpt2", "cpu"), ("windowed", "gpu")]
)
def test_texts_that_join_and_leave_are_each_as_they_are_alone(name, device):
    model, rng = slotted(name, device), random.Random(0)
    longest, alone = 20, functools.partial(greedy, name)
    if name == "windowed":
        longest, alone = 150, greedy_with_window
    jobs = [
        (rng.choices(range(2, 260), k=rng.choice([1, 2, longest])), rng.randint(1, 12))
        for _ in range(8)
    ]
    replies = [model.stream(prompt, max_new_tokens=count) for prompt, count in jobs]
    waiting, going = replies[::-1], []
    while waiting or going:
        if waiting and len(going) < SLOTS and rng.random() < 0.7:
            going.insert(rng.randint(0, len(going)), waiting.pop())
        model.step(going)
        going = [reply for reply in going if not reply.stop_reason]
    assert [reply.tokens for reply in replies] == [alone(*job) for job in jobs]


def test_one_call_takes_all_texts_a_token_further(reads):  # noqa: F811
    model, prompts = slotted("llama"), ["first", "b", "the third", "d"]
    settings = {"max_new_tokens": 5, "top_p": 0.9, "seed": 1}
    alone = [model.generate(prompt, **settings) for prompt in prompts]
    reads.clear()
    assert model.generate_all(prompts, **settings) == alone
    assert reads.count((SLOTS, 1)) >= 4
    with pytest.raises(pumice.Error, match="4 texts cannot go on together in 3 slots"):
        model.step([model.stream(prompt) for prompt in prompts])


def test_conversations_keep_their_own_slots():
    model = slotted("llama")
    prompts = [[7, token, token, token] for token in (20, 30, 40)]
    for expected in (None, 3):
        for prompt in prompts:
            reply = model.stream(prompt, max_new_tokens=2)
            list(reply)
            assert expected in (None, reply.reused_tokens)


def test_a_short_text_that_begins_alike_takes_another_slot():
    model, long = slotted("llama"), [9, 9, 9, *range(20, 50)]
    replies = [finished(model.stream(own, max_new_tokens=1)) for own in (long, [9] * 4, long)]
    assert replies[2].reused_tokens == len(long) - 1


@pytest.mark.parametrize("options", [CPU, GPU])
def test_a_text_that_overflows_harms_no_other(options):
    module, folder = new_module("llama"), shutil.copytree(saved("llama")[1], new_path(""))
    module.model.embed_tokens.weight.data[259] = torch.nan
    module.save_pretrained(folder)
    model = llm.load(folder, slots=2, **options)
    good, bad = model.stream([7, 8], max_new_tokens=8), model.stream([20] * 30 + [259])
    model.step([good])
    while not good.stop_reason:
        model.step([good, bad])
    assert "not finite" in str(bad.error) and good.tokens == greedy("llama", [7, 8], 8)
    assert model.generate_all([[7, 8]] * 2, max_new_tokens=8) == [good.text] * 2


def from_rows(q, keys, values, rows, ends):
    visible = torch.arange(keys.shape[2]) < ends[:, None, None, None]
    return F.scaled_dot_product_attention(q, keys[rows], values[rows], visible, enable_gqa=True)


def rows_and_stacks(queries, rows):
    stacks = torch.randn(2, 5, 2, 70, 32)
    return torch.randn(3, 4, queries, 32), *stacks, torch.tensor(rows), torch.tensor([70, 1, 33])


@pytest.mark.parametrize("queries", [1, 37])
def test_attention_reads_the_rows_of_a_stack_where_they_lie(queries):
    units = [CPU, GPU, BASE_TIER, FP16, STAGED, FRAGMENTS]
    path = check(from_rows, *rows_and_stacks(queries, [4, -5, 4]), units=units)
    for target in ("nvidia-hopper", "android-baseline"):
        assert len(kernels_of(path, target=target)) == 2  # The other makes the mask.
    for options in (CPU, GPU):
        with pytest.raises(pumice.Error, match="out of range"):
            pumice.load(path, **options)(*rows_and_stacks(queries, [0, 5, 1]))


def test_rows_that_are_also_read_elsewhere_or_all_alike():
    def shared(q, keys, values, rows, _):
        picked = keys[rows]
        return F.scaled_dot_product_attention(q[:, :2], picked, values[rows[:1]]), picked

    def transposed(q, keys, values, rows, _):
        one = keys[rows[:1]].expand(3, -1, -1, -1)
        return F.scaled_dot_product_attention(
            q[:2, :3], *(x.transpose(0, 1) for x in (one, values[rows]))
        )

    for function in (shared, transposed):
        check(function, *rows_and_stacks(2, [3, 0, 1]))
