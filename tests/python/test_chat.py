"""Conversations: what the cache keeps, how a text stops, and the command's loop."""

import functools
import io
import itertools
import json
import os
import random
import signal
import sys
import types

import pytest
import torch
import transformers as hf
from support import CPU, GPU, new_path, randomize
from test_llm import SIZES, TEMPLATE, byte_tokenizer, finished, greedy, loaded, saved

import pumice
from pumice import llm
from pumice.llm import _terminal
from pumice.llm.__main__ import main
from pumice.llm._text import Cutter

LONG, WINDOW = 400, 8


@functools.cache
def windowed():
    """One of its two layers has a window, and its context is far longer."""
    torch.manual_seed(0)
    config = hf.Gemma3TextConfig(
        **SIZES | {"max_position_embeddings": LONG},
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=WINDOW,
        tie_word_embeddings=False,
    )
    module, folder = randomize(hf.Gemma3ForCausalLM(config)), new_path("")
    module.save_pretrained(folder)
    byte_tokenizer(TEMPLATE).save_pretrained(folder)
    return hf.Gemma3ForCausalLM.from_pretrained(folder), folder


def greedy_with_window(prompt, count):
    tokens = windowed()[0].generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return tokens[0, len(prompt) :].tolist()


@pytest.fixture
def reads(monkeypatch):
    """The shape of the tokens in each call of a decoder on the CPU."""
    shapes, call = [], pumice.Model.__call__
    monkeypatch.setattr(
        pumice.Model, "__call__", lambda *given: shapes.append(given[1].shape) or call(*given)
    )
    return shapes


def test_a_turn_reads_only_its_new_tokens(reads):
    # Random bytes would not be tokenized again as they were drawn.
    model = loaded("llama")
    letters = dict.fromkeys(model.tokenizer.encode("abcdefgh"), 50)
    chat = model.chat("Be", max_new_tokens=4, logit_bias=letters)
    first = finished(chat.stream("Hi"))
    reads.clear()
    second = finished(chat.stream("Go"))
    assert second.reused_tokens == len(first.prompt_tokens) + 3
    assert reads == [(1, len(second.prompt_tokens) - second.reused_tokens), *[(1, 1)] * 3]
    assert [own["content"] for own in chat.messages] == ["Be", "Hi", first.text, "Go", second.text]

    fresh = llm.load(saved("llama")[1], **CPU)
    assert fresh.generate(chat.messages[:-1], max_new_tokens=4, logit_bias=letters) == second.text
    with pytest.raises(llm.ContextError):
        chat.say("x" * 30)
    assert len(chat.messages) == 5
    chat.clear()
    assert chat.say("Hi") == first.text


@pytest.mark.parametrize("options", [CPU, GPU])
def test_a_window_keeps_little_and_any_earlier_text_leaves_no_trace(options):
    model = llm.load(windowed()[1], **options)
    lengths = {tuple(own.shape)[2] for own in model.model.state().values()}
    assert lengths == {WINDOW + 64, LONG}
    text = random.Random(0).choices(range(2, 260), k=LONG - 6)
    # On, a little back, back beyond what the ring holds, and up to the context's end.
    for end, reused in [(100, 0), (190, 100), (170, 169), (90, 0), (LONG - 6, 90), (3, 0)]:
        reply = finished(model.stream(text[:end], max_new_tokens=6))
        assert (reply.tokens, reply.reused_tokens) == (greedy_with_window(text[:end], 6), reused)


def test_new_weights_end_the_reuse():
    model = llm.load(saved("llama")[1], **CPU)
    model.generate([7, 8, 9], max_new_tokens=1)
    name = "model.layers.0.self_attn.k_proj.weight"
    model.model.set_weights({name: torch.ones_like(saved("llama")[0].get_parameter(name))})
    assert finished(model.stream([7, 8, 9], max_new_tokens=1)).reused_tokens == 0


def test_a_stop_string_is_found_wherever_the_pieces_are_cut():
    rng = random.Random(0)
    for _ in range(500):
        stop, text = ("".join(rng.choices("ab", k=k)) for k in (rng.randint(1, 4), 12))
        cuts, cutter = [0, *sorted(rng.sample(range(12), 4)), 12], Cutter([stop, "z"])
        passed = "".join(cutter.add(text[a:b]) for a, b in itertools.pairwise(cuts))
        assert cutter.is_found == (stop in text)
        assert passed + ("" if cutter.is_found else cutter.held) == text.partition(stop)[0]


def test_a_stop_string_ends_the_text_and_is_left_out():
    model = loaded("gpt2")
    settings = {"logit_bias": dict.fromkeys(model.tokenizer.encode("abc"), 50), "top_k": 3}
    whole = model.generate("x", seed=0, max_new_tokens=20, **settings)
    reply = finished(model.stream("x", seed=0, stop=["zz", whole[7:10]], **settings))
    assert (reply.text, reply.stop_reason) == (whole.partition(whole[7:10])[0], "stop")
    held = finished(model.stream("x", seed=0, max_new_tokens=20, stop=whole[-1] + "z", **settings))
    assert held.text == whole


def test_a_reply_follows_a_schema():
    schema = {"properties": {"a": {"enum": ["é", 7]}, "b": {"type": "boolean"}}}
    schema |= {"type": "object", "required": ["a", "b"], "additionalProperties": False}
    for options in (CPU, GPU):
        model = llm.load(saved("llama")[1], **options)
        for seed in range(3):
            found = json.loads(model.generate("x", json_schema=schema, temperature=1, seed=seed))
            assert found["a"] in ("é", 7) and type(found["b"]) is bool and len(found) == 2
    tagged = {"oneOf": [{"$ref": "#/$defs/a"}, {"const": 1}], "$defs": {"a": {"enum": [2]}}}
    assert model.generate("x", json_schema=tagged) in ("1", "2")
    with pytest.raises(pumice.Error, match="cannot follow the JSON schema"):
        model.stream("x", json_schema={"$ref": "#/absent"})


@pytest.fixture
def converse(capfd, monkeypatch):
    def run(typed, *flags, model="llama"):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed)))
        capfd.readouterr()
        return main([str(saved(model)[1]), "--device=cpu", *flags]), *capfd.readouterr()

    return run


def test_the_command_holds_a_conversation(converse):
    chat = loaded("llama").chat("S", max_new_tokens=2)
    replies = [chat.say("é"), chat.say("a\nb")]
    typed = "é\r\n\r\na\\\r\nb\r\n/clear\r\né\r\n/exit\r\nunread".encode("utf-8-sig")
    status, text, notes = converse(typed, "--system=S", "-n2")
    assert (status, text) == (0, "".join(f"{own}\n" for own in [*replies, replies[0]]))
    assert notes.count("from the cache") == 2
    assert "no chat template" in converse(b"a\n", "-n1", model="gpt2")[2]
    assert converse(b"\xff\n")[0] == 2


def test_a_full_context_is_explained_and_the_conversation_goes_on(converse):
    status, _, notes = converse(b"a\nb\n/clear\nc\n")
    lines = notes.splitlines()
    assert status == 2 and len(lines) == 5
    assert "the cache of 48 tokens is full; /clear" in lines[0] and lines[3] == lines[0]
    assert "does not fit in the context of 48 tokens" in lines[2]


def test_ctrl_c_ends_a_reply_and_not_the_conversation(converse, monkeypatch):
    add, replies = llm.Generation._add, []

    def interrupted(reply, token):
        replies.extend({reply} - {*replies})
        if (len(replies), len(reply.tokens)) == (1, 2):
            os.kill(os.getpid(), signal.SIGINT)
        return add(reply, token)

    monkeypatch.setattr(llm.Generation, "_add", interrupted)
    assert converse(b"a\nb\n", "-n8")[0] == 0
    first, second = replies
    assert (first.stop_reason, len(first.tokens)) == ("closed", 3)
    assert second.reused_tokens and second.tokens == greedy("llama", second.prompt_tokens, 8)


def test_ctrl_c_while_typing_drops_only_that_line(monkeypatch):
    typed = iter(["a\\", KeyboardInterrupt, "b", EOFError])

    def read(_):
        if isinstance(line := next(typed), str):
            return line
        raise line

    monkeypatch.setattr("builtins.input", read)
    monkeypatch.setattr(sys, "stdin", types.SimpleNamespace(isatty=lambda: True))
    assert [*_terminal._messages()] == ["b"]
