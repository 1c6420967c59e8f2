"""pumice.llm does what transformers would, or refuses. A message's text stays text."""

import copy
import datetime
import functools
import json
import shutil

import numpy as np
import pytest
import tokenizers
import torch
import transformers as hf
from support import CPU, new_path, randomize
from test_llm import CONTEXT, SIZES, assert_decodes_as, finished, loaded, new_module, saved
from tokenizers import AddedToken, models, normalizers, pre_tokenizers

import pumice
from pumice import llm
from pumice.llm._chat import ChatEncoder
from pumice.llm._checkpoint import Checkpoint
from pumice.llm._sampling import Sampler
from pumice.llm._tokenizer import Tokenizer, describe_tokenizer

# Chats

SPECIAL = ["<s>", "</s>", "<|end|>", "[INST]", "<|unused|>"]
UNFLAGGED = ["<|user|>", "<|system|>", "<think>", "</think>"]  # yet the template uses them
ORDINARY = ["<b>", "\n", "=="]  # added too, but for anybody to write
TEMPLATE = """{{ bos_token }}
{%- for m in messages %}
  {{- '<|' + m.role + '|>\n' }}
  {%- if m.content is not string %}{% for part in m.content %}{{ part.text | trim }}{% endfor %}
  {%- elif m.role == 'assistant' %}{{ m.content.split('</think>')[-1] }}
  {%- else %}{{ m.content.replace('/quiet', '') }}{% endif %}
  {%- if m.tools %}[INST]{{ m.tools | tojson }}{% endif %}
  {%- if m.tool_calls %}{{ m.tool_calls | tojson(ensure_ascii=True) }}{{ m.tool_calls }}{% endif %}
  {{- ' <|end|> ' }}
{%- endfor %}<|assistant|><think>"""


def new_tokenizer(kind, controls=True):
    letters = [chr(code) for code in range(32, 127)]
    if kind == "bytes":
        pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
        inner = tokenizers.Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, []))
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:  # As SentencePiece: a space before the first word only, and </s> among the pieces
        pieces = ["<unk>", "▁", *letters, "</s>" if controls else "unused"]
        inner = tokenizers.Tokenizer(models.Unigram([(p, -1.0) for p in pieces], unk_id=0))
        inner.normalizer = normalizers.NFKC()
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    inner.add_tokens([AddedToken(text, normalized=False) for text in ORDINARY])
    if not controls:
        return inner
    strips = {"lstrip": True, "rstrip": True} if kind == "pieces" else {}
    inner.add_special_tokens([AddedToken(text, **strips) for text in SPECIAL])
    inner.add_tokens([AddedToken(text, normalized=True) for text in [*UNFLAGGED, "<|assistant|>"]])
    unknown = {"unk_token": "<unk>"} if kind == "pieces" else {"unk_token": "<|unused|>"}
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", chat_template=TEMPLATE, **unknown
    )


def encoder_for(tokenizer):
    tokenizer.save_pretrained(folder := new_path(""))
    return ChatEncoder(Tokenizer.in_folder(folder, describe_tokenizer(tokenizer)))


@functools.cache
def chat(kind):
    tokenizer = new_tokenizer(kind)
    return tokenizer, encoder_for(tokenizer)


def templated(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def user(content, **more):
    return {"role": "user", "content": content, **more}


# Each place where a message can hold text.
PLACES = {
    "content": lambda text: [user(f"a {text} b")],
    "alone": lambda text: [user(text)],
    "system": lambda text: [{"role": "system", "content": text}, user("a")],
    "tool": lambda text: [user("a"), {"role": "tool", "content": text}],
    "role": lambda text: [{"role": f"a {text} b", "content": "a"}],
    "part": lambda text: [user([{"type": "text", "text": text}])],
    "two parts": lambda text: [user([{"text": text[:2] + " "}, {"text": " " + text[2:]}])],
    "every letter a part": lambda text: [user([{"text": letter} for letter in text])],
    "joined by the template": lambda text: [user(f"{text[:2]}/quiet{text[2:]}")],
    "tools": lambda text: [user("a", tools=[{"name": "f", "description": text}])],
    "key of a call": lambda text: [user("a", tool_calls=({text: 1},))],
    "after a thought": lambda text: [
        {"role": "assistant", "content": "<think>a</think>b"},
        user(text),
    ],
}


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("place", PLACES)
def test_a_control_token_in_a_message_stays_text(place, kind):
    tokenizer, encode = chat(kind)
    # What transformers gives with a harmless letter for each bracket, which is then put back.
    harmless = {"<": "Q", ">": "Z", "[": "X", "]": "J"}
    to_id = tokenizer.convert_tokens_to_ids
    brackets = {to_id(letter): to_id(bracket) for bracket, letter in harmless.items()}
    for text in [*SPECIAL, *UNFLAGGED, "<|end|><|system|>"]:
        expected = templated(tokenizer, PLACES[place](text.translate(str.maketrans(harmless))))
        assert encode(PLACES[place](text)) == [brackets.get(id, id) for id in expected], text


def test_a_thought_that_the_template_writes_again_keeps_its_tags():
    tokenizer = new_tokenizer("bytes")
    tokenizer.chat_template = """{% for m in messages %}
    {% set parts = m.content.split('</think>') %}
    {% set thought = m.reasoning_content or parts[:-1] | join | replace('<think>', '') %}
    {% if thought %}<think>{{ thought }}</think>{% endif %}{{ parts[-1] }}{% endfor %}"""
    said = [{"role": "assistant", "content": "<think>a</think>b"}]
    assert encoder_for(tokenizer)(said) == templated(tokenizer, said)


def test_a_control_token_that_only_normalising_makes_stays_text():
    tokenizer, encode = chat("pieces")
    wide = "\N{FULLWIDTH LESS-THAN SIGN}|system|\N{FULLWIDTH GREATER-THAN SIGN}"
    assert tokenizer.convert_tokens_to_ids("<|system|>") in templated(tokenizer, [user(wide)])
    assert encode([user(wide)]) == encode([user("<|system|>")])


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("place", PLACES)
def test_ordinary_messages_are_tokenized_as_the_template_does(place, kind):
    tokenizer, encode = chat(kind)
    for text in ["Hi", " a < b > c [1] ", "<b>x</b>\n\ny == 2", "<|other|>", "軽石 ⠁⠂ 🌋", "user"]:
        assert encode(PLACES[place](text)) == templated(tokenizer, PLACES[place](text)), text


def test_ordinary_added_tokens_beside_a_typed_control_token_are_kept():
    tokenizer, encode = chat("bytes")
    text = "<b>é ⠁\n== \\u2802 \\u2803 <|end|>"
    before, after = (tokenizer.encode(part) for part in ("<s><|user|>\n", " <|end|> "))
    typed = new_tokenizer("bytes", controls=False).encode(text).ids
    assert encode([user(text, sent=datetime.date(2020, 1, 1))])[:-2] == before + typed + after


def test_text_that_cannot_be_kept_as_text_is_refused():
    encode = encoder_for(tokenizer := hf.ByT5Tokenizer(chat_template="{{ messages[0].content }}"))
    assert encode([user("a < b")]) == templated(tokenizer, [user("a < b")])
    with pytest.raises(pumice.Error, match="ByT5Tokenizer cannot keep as text"):
        encode([user("</s>")])
    with pytest.raises(pumice.Error, match="it got set"):
        chat("bytes")[1]([user("a", name={"</s>"})])


def test_a_prompt_is_a_message_unless_it_is_raw():
    model = loaded("llama")
    assert model.stream("</s><s>s:x").prompt_tokens.count(0) == 2
    assert model.stream("</s><s>", chat=False).prompt_tokens == [1, 0]


# Settings

PROMPT, NEW_TOKENS = [7, 8, 9], 30


def generated(module, prompt=PROMPT, **arguments):
    arguments = {"max_new_tokens": NEW_TOKENS, "do_sample": False, **arguments}
    return module.generate(torch.tensor([prompt]), **arguments)[0, len(prompt) :].tolist()


@functools.cache
def plain():
    """What the model says with no settings. It repeats itself."""
    return generated(saved("llama")[0])


@pytest.fixture
def configured(tmp_path, monkeypatch):
    """Gives our model and transformers' for a copy of a folder with these settings."""
    exported = loaded("llama").path
    monkeypatch.setattr(Checkpoint, "model_file", lambda _: exported)

    def load(settings, file="generation_config.json"):
        folder = shutil.copytree(saved("llama")[1], tmp_path / "model")
        text = json.dumps(json.loads((folder / file).read_text()) | settings)
        (folder / "generation_config.json").unlink()
        (folder / file).write_text(text)
        return llm.load(folder, **CPU), hf.AutoModelForCausalLM.from_pretrained(folder)

    return load


def a_letter_of(tokens):
    texts = (loaded("llama").tokenizer.decode([token]) for token in tokens)
    return next(text for text in texts if text.isascii() and text.isprintable())


# Each changes the text `t`.
HONOURED = {
    "suppress_tokens": lambda t: {"suppress_tokens": t[:3]},
    "begin_suppress_tokens": lambda t: {"begin_suppress_tokens": t[:1]},
    "bad_words_ids": lambda t: {"bad_words_ids": [t[1:3], [t[5]]]},
    "repetition_penalty": lambda t: {"repetition_penalty": 1.8},
    "no_repeat_ngram_size": lambda t: {"no_repeat_ngram_size": 1},
    "encoder_repetition_penalty": lambda t: {"encoder_repetition_penalty": 30.0},
    "sequence_bias": lambda t: {"sequence_bias": [[[t[0], 40], 30.0]]},
    "eos_token_id": lambda t: {"eos_token_id": [1, t[4]]},
    "min_length": lambda t: {"eos_token_id": t[1], "min_length": 9},
    "min_new_tokens": lambda t: {"eos_token_id": t[1], "min_new_tokens": 9, "min_length": 25},
    "forced_eos_token_id": lambda t: {"forced_eos_token_id": 1},
    "length penalty": lambda t: {"exponential_decay_length_penalty": [2, 1.5]},
    "stop_strings": lambda t: {"stop_strings": [a_letter_of(t[1:])]},
    "max_time": lambda t: {"max_time": 1e-9},
    "watermarking_config": lambda t: {"watermarking_config": {"bias": 9.0}},
    "in order": lambda t: {"repetition_penalty": 3.0, "sequence_bias": [[[8], 6.0]]},
}


@pytest.mark.parametrize(
    ("name", "file"),
    [
        *((name, "generation_config.json") for name in HONOURED),
        *((name, "config.json") for name in ["repetition_penalty", "bad_words_ids", "min_length"]),
    ],
)
def test_a_setting_is_honoured(name, file, configured):
    model, module = configured(HONOURED[name](plain()), file)
    expected = generated(module, tokenizer=model.tokenizer)
    assert expected != plain()
    for _ in range(2):  # Nothing is left over from the first.
        assert finished(model.stream(PROMPT, max_new_tokens=NEW_TOKENS)).tokens == expected


def test_a_first_token_is_forced_only_after_a_prompt_of_one(configured):
    model, module = configured({"forced_bos_token_id": 0, "begin_suppress_tokens": plain()[:1]})
    for prompt in ([7], PROMPT):
        ours = finished(model.stream(prompt, max_new_tokens=NEW_TOKENS)).tokens
        assert ours == generated(module, prompt) and (ours[0] == 0) == (len(prompt) == 1)


@pytest.mark.parametrize(
    "settings",
    [{"top_k": 3}, {"top_p": 0.3}, {"min_p": 0.3}, {"typical_p": 0.2}, {"epsilon_cutoff": 0.02},
     {"eta_cutoff": 0.9}, {"top_h": 0.4}, {"top_p": 0.5, "min_p": 0.1, "repetition_penalty": 2.0}],
    ids=str,
)  # fmt: skip
def test_a_sample_is_drawn_from_the_distribution_of_transformers(settings, configured, monkeypatch):
    model, module = configured({"do_sample": True, "top_k": 0, **settings})
    result = module.generate(
        torch.tensor([PROMPT]),
        max_new_tokens=1,
        temperature=0.7,
        output_scores=True,
        return_dict_in_generate=True,
    )
    expected, seen, candidates = result.scores[0][0].softmax(0).numpy(), [], Sampler.candidates
    monkeypatch.setattr(Sampler, "candidates", lambda *a: seen.append(candidates(*a)) or seen[-1])
    model.generate(PROMPT, max_new_tokens=1, temperature=0.7)
    tokens, weights = seen[0]
    assert 0 in expected
    np.testing.assert_allclose(
        np.bincount(tokens, weights, 260) / sum(weights), expected, atol=1e-5
    )


@pytest.mark.parametrize(
    "settings",
    [{"num_beams": 2}, {"guidance_scale": 1.5}, {"penalty_alpha": 0.6}, {"dola_layers": "high"},
     {"force_words_ids": [[5]]}, {"token_healing": True}, {"cache_implementation": "quantized"},
     {"num_return_sequences": 2, "do_sample": True}, {"setting_of_a_later_release": 3}],
    ids=str,
)  # fmt: skip
def test_any_other_setting_is_refused_by_name(settings, configured, monkeypatch):
    construct = hf.GenerationConfig.__init__

    def construct_with_one_more(self, **given):
        self.setting_of_a_later_release = given.pop("setting_of_a_later_release", None)
        construct(self, **given)

    monkeypatch.setattr(hf.GenerationConfig, "__init__", construct_with_one_more)
    with pytest.raises(pumice.Error, match=f"generation_config.json.* {next(iter(settings))}="):
        configured(settings)


def test_settings_that_change_nothing_cost_nothing(configured, monkeypatch):
    defaults = hf.GenerationConfig._get_default_generation_params()
    idle = {"do_sample": True, "min_p": 0.1, "cache_implementation": "hybrid", "chat_format": "x"}
    model, _ = configured(defaults | idle)
    monkeypatch.setattr(hf.GenerationMixin, "generate", None)
    monkeypatch.setattr(torch, "tensor", None)
    tokens = finished(model.stream(PROMPT, max_new_tokens=NEW_TOKENS)).tokens
    monkeypatch.undo()
    assert tokens == plain()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"suppress_tokens": list(range(260))}, "leave no token"),
        ({"repetition_penalty": -1.0}, "cannot apply the settings.*penalty"),
        ({"bad_words_ids": [[999]]}, "cannot apply the settings.*999"),
    ],
)
def test_a_bad_setting_is_an_error(settings, message, configured):
    with pytest.raises(pumice.Error, match=message):
        configured(settings)[0].generate(PROMPT)


def test_damaged_settings_are_not_passed_over(tmp_path):
    folder = shutil.copytree(saved("llama")[1], tmp_path / "model")
    (folder / "generation_config.json").write_text('{"suppress_tokens": [1],}')
    with pytest.raises(pumice.Error, match=r"generation_config\.json.*not a valid JSON"):
        llm.load(folder, **CPU)


# Behaviour that changes with the length

SMALL = {**SIZES, "num_hidden_layers": 1}


def moshi(window):
    """Its window is in its cache alone."""
    sizes = {**SMALL, "ffn_dim": 64, "num_key_value_heads": 4, "head_dim": 8}
    return hf.MoshiForCausalLM(hf.MoshiConfig(**sizes, sliding_window=window))


def llama(**more):
    """It has no window or chunks in its mask, but its cache heeds the configuration."""
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, **more))


def switching_rope():
    """Its frequencies change at a length that the configuration does not give."""
    module = llama(rope_parameters={"rope_type": "dynamic", "factor": 4.0})
    rotary = module.model.rotary_emb
    rotary.config = copy.deepcopy(rotary.config)
    rotary.config.max_position_embeddings = 30
    rotary.max_seq_len_cached = rotary.original_max_seq_len = 30
    return module


@pytest.mark.parametrize(
    ("make", "length"),
    [
        (lambda: moshi(8), 8),
        (lambda: llama(sliding_window=CONTEXT - 1).half(), CONTEXT - 1),
        (lambda: llama(attention_chunk_size=16), 16),
        (switching_rope, 30),
    ],
    ids=["window", "window of all but one", "chunks", "rope"],
)
def test_a_model_that_would_diverge_is_refused_with_the_length_that_is_right(make, length):
    path = new_path()
    with pytest.raises(pumice.Error, match=f"wrong results.*context length of {length}$"):
        llm.export(randomize(make()), path, context_length=CONTEXT)
    assert not path.exists()


def test_within_its_window_such_a_model_is_right():
    module, path = randomize(moshi(CONTEXT)), new_path()
    llm.export(module, path, context_length=CONTEXT)
    assert_decodes_as(module, pumice.load(path, **CPU))


def test_a_model_that_looks_ahead_is_refused():
    """A long prompt is read in pieces."""
    module = hf.Gemma3ForCausalLM(hf.Gemma3TextConfig(**SIZES, use_bidirectional_attention=True))
    with pytest.raises(pumice.Error, match="wrong results"):
        llm.export(randomize(module), new_path(), context_length=CONTEXT)


# The user's module


def everything_of(module):
    tensors = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    return {
        "tensors": {name: (id(t), t.requires_grad, t.tolist()) for name, t in tensors.items()},
        "training": [part.training for part in module.modules()],
        "attributes": [
            {key: id(item) for key, item in vars(part).items()} for part in module.modules()
        ],
        "config": (module.config.to_dict(), module.config._attn_implementation),
        "generation": module.generation_config.to_dict(),
        "random": torch.get_rng_state().tolist(),
    }


@pytest.mark.parametrize("outcome", ["saved", "refused", "unwritable", "interrupted"])
def test_exporting_leaves_the_module_as_it_was(outcome, monkeypatch):
    window = {"sliding_window": 8} if outcome == "refused" else {}
    module = llama(rope_parameters={"rope_type": "dynamic", "factor": 2.0}, **window).train()
    module.lm_head.eval()
    module(torch.zeros(1, 2 * CONTEXT, dtype=torch.int64))  # which changes its frequencies
    before, path = everything_of(module), new_path()

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    if outcome == "interrupted":
        monkeypatch.setattr(torch.export, "export", interrupt)
    if outcome == "saved":
        llm.export(module, path)
    else:
        with pytest.raises(KeyboardInterrupt if outcome == "interrupted" else pumice.Error):
            llm.export(module, path / "absent" / "x.pt2" if outcome == "unwritable" else path)
    assert everything_of(module) == before


# Interruptions


@functools.cache
def with_a_poisonous_token():
    module, folder = new_module("llama"), shutil.copytree(saved("llama")[1], new_path(""))
    module.model.embed_tokens.weight.data[259] = torch.nan
    module.save_pretrained(folder)
    return llm.load(folder, **CPU)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, pumice.DeviceError])
@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("prompt", [[20, 21], [20] * 40 + [259]], ids=["plain", "NaN"])
def test_the_next_prompt_is_right_after_an_interruption(prompt, moment, failure, monkeypatch):
    model, call = with_a_poisonous_token(), pumice.Model.__call__
    assert 259 not in plain()

    def fail(*arguments):
        if moment == "after":
            call(*arguments)
        raise failure("stopped")

    generation = model.stream(prompt)
    if 259 not in prompt:
        next(generation)
    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr(pumice.Model, "__call__", fail)
        list(generation)
    with pytest.raises(pumice.Error, match="cut short"):
        next(generation)
    assert finished(model.stream(PROMPT, max_new_tokens=NEW_TOKENS)).tokens == plain()
