"""Models with an encoder, through pumice.llm."""

import functools
import os

import pytest
import torch
import transformers as hf
from support import CPU, GPU, new_path, randomize
from test_llm import CONTEXT, TOKENS, byte_tokenizer, finished
from test_packed_folders import without_pytorch

import pumice
from pumice import llm

_SHARED = TOKENS | {"pad_token_id": 0, "decoder_start_token_id": 0, "d_model": 32}
_T5 = _SHARED | {"d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 3}
_BART = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
CONFIGS = {
    "t5": hf.T5Config(**_T5, num_decoder_layers=1, relative_attention_num_buckets=8),
    "flan-t5": hf.T5Config(**_T5, feed_forward_proj="gated-gelu", tie_word_embeddings=False),
    "umt5": hf.UMT5Config(**_T5),
    "bart": hf.BartConfig(
        **_SHARED,
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in _BART.items()},
        max_position_embeddings=CONTEXT,
    ),
}


@functools.cache
def saved(name):
    torch.manual_seed(0)
    module, folder = randomize(hf.AutoModelForSeq2SeqLM.from_config(CONFIGS[name])), new_path("")
    # Without the last, a random model says one token over and over.
    module.generation_config.update(forced_eos_token_id=1, min_length=9, no_repeat_ngram_size=1)
    module.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return module, folder


def greedy(module, tokens, count):
    found = module.generate(torch.tensor([tokens]), max_new_tokens=count, num_beams=1)
    return found[0, 1:].tolist()


@pytest.mark.parametrize("name", CONFIGS)
def test_greedy_text_is_that_of_transformers(name):
    module, folder = saved(name)
    for options in (CPU, GPU):
        model = llm.load(folder, context_length=CONTEXT, **options)
        for prompt in ("Pumice floats", "x" * CONTEXT, "y", "y"):
            reply = finished(model.stream(prompt, max_new_tokens=16))
            assert reply.tokens == greedy(module, reply.prompt_tokens, 16)


def test_the_source_is_encoded_once_and_no_step_projects_it(monkeypatch):
    model = llm.load(saved("bart")[1], context_length=CONTEXT, **CPU)
    calls, call = [], pumice.Model.__call__
    monkeypatch.setattr(pumice.Model, "__call__", lambda *a: calls.append(len(a)) or call(*a))
    text = model.generate("abc", max_new_tokens=6)
    assert calls == [2, *[3] * 6]
    paths = {op["module_path"] for op in model.model.plan().to_dict()["ops"]}
    projections = {path.rpartition(".")[2] for path in paths if "encoder_attn." in path}
    assert projections == {"q_proj", "out_proj"} and not any(".encoder." in p for p in paths)

    flags = "abc", "-n6", "--device=cpu", "--context-length", CONTEXT
    assert without_pytorch("pumice.llm", saved("bart")[1], *flags)[:2] == (0, text + "\n")
    with pytest.raises(llm.ContextError):
        model.stream("x" * (CONTEXT + 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["google/flan-t5-small", *["google-t5/t5-small"] * ("PUMICE_TEST_FULL" in os.environ)]
)
def test_a_pretrained_model_translates(name):
    model = llm.load(name, context_length=64, **CPU)
    reply = finished(model.stream("translate English to German: The house is old."))
    module = hf.AutoModelForSeq2SeqLM.from_pretrained(name)
    assert "Haus" in reply.text and reply.tokens == greedy(module, reply.prompt_tokens, 63)
