"""Decoders with a static cache, and pumice.llm on small models with random weights."""

import functools
import io
import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers as hf
from support import BASE_TIER, CPU, EXAMPLES, FP16, GPU, assert_matches, new_path, randomize
from transformers.integrations import executorch

import pumice
from pumice import llm
from pumice.llm import _decoding
from pumice.llm.__main__ import main
from pumice.llm._sampling import Sampler
from pumice.llm._text import TextDecoder

CONTEXT = 48
TOKENS = {"vocab_size": 260, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
SIZES = {
    **TOKENS,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": CONTEXT,
}
CONFIGS = {
    "llama": hf.LlamaConfig(**SIZES),
    "qwen3": hf.Qwen3Config(
        **SIZES, use_sliding_window=True, sliding_window=6, max_window_layers=1
    ),
    "gpt2": hf.GPT2Config(**TOKENS, n_embd=32, n_layer=2, n_head=2, n_positions=CONTEXT),
}
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)


def new_module(name):
    torch.manual_seed(0)
    return randomize(hf.AutoModelForCausalLM.from_config(CONFIGS[name]))


def byte_tokenizer(template=None):
    pieces = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ab", "cd"]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    )


@functools.cache
def saved(name):
    """A module, and the folder that holds it. Only Llama has a chat template."""
    module, folder = new_module(name), new_path("")
    module.save_pretrained(folder)
    byte_tokenizer(TEMPLATE if name == "llama" else None).save_pretrained(folder)
    return module, folder


@functools.cache
def loaded(name):
    return llm.load(saved(name)[1], **CPU)


def greedy(name, tokens, count):
    result = saved(name)[0].generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False)
    return result[0, len(tokens) :].tolist()


def finished(generation):
    pieces = list(generation)
    assert all(pieces) and "".join(pieces) == generation.text
    return generation


def assert_decodes_as(module, call, tolerance=None, keeps_all=False):
    """A prompt, single tokens, several more up to the cache's end, and then a new text."""
    for ends in ([0, 9, 10, 11, CONTEXT - 1, CONTEXT], [0, 1, 2]):
        tokens = torch.randint(TOKENS["vocab_size"], (1, ends[-1]))
        expected = module(tokens).logits.float()
        for start, end in itertools.pairwise(ends):
            logits = call(input_ids=tokens[:, start:end], cache_position=torch.arange(start, end))
            assert_matches(logits, expected[:, start if keeps_all else end - 1 : end], tolerance)


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, GPU) for name in CONFIGS), ("llama", BASE_TIER), ("llama", FP16)],
)
def test_one_file_reads_a_prompt_and_decodes(name, options):
    model = pumice.load(loaded(name).path, **options)
    assert_decodes_as(saved(name)[0], model, 1e-2 if options is FP16 else None)


def test_a_module_exports_in_its_own_dtype_and_with_its_own_paths():
    module, path = new_module("llama").half(), new_path()
    llm.export(module, path)
    assert_decodes_as(module, pumice.load(path, **CPU), 1e-2)
    plan = pumice.plan(path, **GPU).to_dict()
    assert {"lm_head", "model.layers.1.mlp.up_proj"} <= {op["module_path"] for op in plan["ops"]}
    assert plan["summary"]["state_bytes"] == 2 * 2 * (2 * CONTEXT * 16) * 2


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [4.0] * 4}


def gemma(rope, **sizes):
    """It has rotary embeddings of their own for each type of layer."""
    return hf.Gemma3TextConfig(
        **{**SIZES, "head_dim": 8, **sizes},
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=6,
        rope_parameters={"sliding_attention": {"rope_type": "default"}, "full_attention": rope},
    )


@pytest.mark.parametrize(
    "config",
    [
        hf.BloomConfig(**TOKENS, hidden_size=16, n_layer=1, n_head=2),
        hf.Phi3Config(
            **{**SIZES, "head_dim": 8, "max_position_embeddings": 4 * CONTEXT},
            original_max_position_embeddings=CONTEXT,
            rope_parameters=LONG_ROPE,
        ),
        gemma({"rope_type": "dynamic", "factor": 2.0}),
    ],
)
def test_models_whose_code_branches_on_the_position(config):
    module, path = randomize(hf.AutoModelForCausalLM.from_config(config)), new_path()
    llm.export(module, path, context_length=CONTEXT)
    assert_decodes_as(module, pumice.load(path, **CPU))


def test_long_rope_in_any_type_of_layer_bounds_the_context():
    rope = {**LONG_ROPE, "original_max_position_embeddings": CONTEXT // 2}
    with pytest.raises(pumice.Error, match=f"only {CONTEXT // 2} positions"):
        llm.export(hf.Gemma3ForCausalLM(gemma(rope)), new_path(), context_length=CONTEXT)


def test_a_model_that_a_static_cache_would_break_is_refused():
    local = {"num_layers": 1, "attention_types": [[["local"], 1]], "window_size": 4}
    module = hf.GPTNeoForCausalLM(hf.GPTNeoConfig(**TOKENS, **local, hidden_size=32))
    with pytest.raises(pumice.Error, match="wrong results with a cache of fixed size"):
        llm.export(randomize(module), new_path(), context_length=CONTEXT)


@pytest.mark.parametrize(("strict", "decompose"), [(False, False), (True, True)])
def test_a_decoder_exported_by_transformers_own_helper(strict, decompose):
    module, path = new_module("llama"), new_path()
    module.generation_config.cache_implementation = "static"
    length = torch.export.Dim("length", max=CONTEXT - 1)
    program = executorch.TorchExportableModuleForDecoderOnlyLM(module, 1, CONTEXT).export(
        input_ids=torch.tensor([[5, 6, 7]]),
        cache_position=torch.arange(3),
        dynamic_shapes={"input_ids": {1: length}, "cache_position": {0: length}},
        strict=strict,
    )
    torch.export.save(program.run_decompositions() if decompose else program, path)
    assert_decodes_as(module, pumice.load(path, **GPU), keeps_all=True)


@pytest.mark.parametrize("name", CONFIGS)
def test_greedy_text_is_that_of_transformers(name, monkeypatch):
    monkeypatch.setattr(_decoding, "_PREFILL_TOKENS", 4)
    model = loaded(name)
    for prompt in ("Pumice floats", "x"):
        generation = finished(model.stream(prompt, max_new_tokens=24, chat=False))
        assert generation.prompt_tokens == model.tokenizer.encode(prompt)
        assert generation.tokens == greedy(name, generation.prompt_tokens, 24)
        assert generation.text == model.tokenizer.decode(
            generation.tokens, skip_special_tokens=True
        )


def test_the_chat_template_takes_text_or_messages():
    model = loaded("llama")
    said = [{"role": "system", "content": "{{ x }}"}, {"role": "user", "content": "Hi"}]
    for prompt, text in [("Hi", "<s>u:Hi</s><s>a:"), (said, "<s>s:{{ x }}</s><s>u:Hi</s><s>a:")]:
        assert model.stream(prompt).prompt_tokens == model.tokenizer.encode(text)
    with pytest.raises(pumice.Error, match="no chat template"):
        loaded("gpt2").stream(said)


def test_a_character_of_several_tokens_comes_whole():
    tokenizer = loaded("llama")._checkpoint.tokenizer
    decoder = TextDecoder(tokenizer, tokenizer.encode("é"))
    pieces = [decoder.add(token) for token in tokenizer.encode("a軽<s>🌋é")[:-1]]
    assert [*filter(None, pieces), decoder.rest()] == ["a", "軽", "🌋", "\N{REPLACEMENT CHARACTER}"]


def test_each_way_to_stop(monkeypatch):
    model = loaded("llama")
    first = finished(model.stream([7, 8], max_new_tokens=3))
    assert (first.stop_reason, len(first.tokens)) == ("max_new_tokens", 3)
    assert first.tokens_per_second > 0
    full = finished(model.stream(np.full(CONTEXT - 1, 7)))
    assert (full.stop_reason, len(full.tokens)) == ("context_length", 2)
    monkeypatch.setitem(model._checkpoint.settings, "eos_token_id", first.tokens[:1])
    ended = finished(model.stream([7, 8]))
    assert (ended.stop_reason, ended.tokens, ended.text) == ("end", first.tokens[:1], "")


def test_a_seed_repeats_a_sample():
    sample = functools.partial(loaded("gpt2").generate, "ab", max_new_tokens=20)
    assert sample(top_p=0.9, seed=1) == sample(top_p=0.9, seed=1) != sample(top_p=0.9, seed=2)
    assert sample(top_k=1) == sample(top_p=1e-6) == sample(temperature=1e-300) == sample()


@pytest.mark.parametrize(("top_k", "top_p"), [(None, None), (7, None), (None, 0.8), (20, 0.5)])
def test_samples_follow_the_distribution_of_transformers(top_k, top_p):
    logits = 2 * torch.randn(1, 50)
    scores = hf.TemperatureLogitsWarper(0.7)(None, logits)
    scores = hf.TopKLogitsWarper(top_k or 50)(None, scores)
    expected = hf.TopPLogitsWarper(top_p or 1.0)(None, scores).softmax(1)[0].numpy()
    sampler = Sampler({"temperature": 0.7, "top_k": top_k, "top_p": top_p}, seed=0)
    tokens, weights = sampler.candidates(logits[0].numpy())
    np.testing.assert_allclose(
        np.bincount(tokens, weights, 50) / weights.sum(), expected, atol=1e-6
    )
    draws = np.bincount([sampler(logits[0].numpy()) for _ in range(4000)], minlength=50)
    np.testing.assert_allclose(draws / 4000, expected, atol=0.03)


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("x" * 49, {}, "49 tokens, but the cache holds 48"),
        ("", {}, "empty"),
        ([260], {}, "token 260"),
        (b"x", {}, "must be text"),
        ("\udcff", {}, "cannot tokenize"),
        ("x", {"temperature": -1}, "temperature"),
        ("x", {"temperature": float("nan")}, "temperature"),
        ("x", {"top_k": 0}, "top_k"),
        ("x", {"top_p": 1.5}, "top_p"),
        ("x", {"seed": -1}, "seed"),
        ("x", {"max_new_tokens": 1.5}, "max_new_tokens"),
    ],
)
def test_a_bad_request_is_refused(prompt, settings, message):
    with pytest.raises(pumice.Error, match=message):
        loaded("gpt2").stream(prompt, **settings)


def test_logits_that_overflowed_are_an_error():
    with pytest.raises(pumice.Error, match="not finite"):
        Sampler({"temperature": 0})(np.array([1, np.nan, 2], np.float32))


def test_a_generation_that_lost_the_cache_says_so():
    earlier = loaded("llama").stream("a", max_new_tokens=30)
    next(earlier)
    loaded("llama").generate("b", max_new_tokens=1)
    with pytest.raises(pumice.Error, match="one at a time"):
        list(earlier)


def test_what_is_not_a_whole_decoder_is_refused(tmp_path):
    def refused(model, message, **settings):
        with pytest.raises(pumice.Error, match=message):
            llm.load(model, **settings)

    refused(tmp_path / "absent", "no folder")
    refused(tmp_path, "no config.json")
    refused(loaded("gpt2").path, "is a file")
    refused(saved("gpt2")[1], "only 48 positions", context_length=49)
    refused(tmp_path, "precision must be", precision="fp8")
    new_module("gpt2").save_pretrained(tmp_path / "bare")
    refused(tmp_path / "bare", "tokenizer")
    hf.Speech2TextConfig().save_pretrained(tmp_path)
    refused(tmp_path, "has an encoder of the type speech_to_text")
    byte_tokenizer().save_pretrained(tmp_path)
    new_module("llama").model.save_pretrained(tmp_path)
    refused(tmp_path, "lacks weights.*lm_head")
    (tmp_path / "model.safetensors").write_text("version https://git-lfs")
    refused(tmp_path, "cannot read the weights")

    recurrent = hf.MambaForCausalLM(hf.MambaConfig(**TOKENS, hidden_size=8, num_hidden_layers=1))
    with pytest.raises(pumice.Error, match="other than keys and values"):
        llm.export(recurrent, tmp_path / "model.pt2")


def test_the_command_prints_the_text_and_its_speed():
    expected = loaded("llama").generate("Hi é", max_new_tokens=8)
    arguments = [saved("llama")[1], "Hi é", "-n", 8, "--device", GPU["device"]]
    done = subprocess.run(
        [sys.executable, "-m", "pumice.llm", *map(str, arguments)], capture_output=True
    )
    assert (done.returncode, done.stdout.decode()) == (0, expected + "\n"), done.stderr
    assert b"tokens per second" in done.stderr and b"exporting" not in done.stderr


def test_the_commands_input_and_statuses(capfd, monkeypatch):
    def run(*arguments):
        capfd.readouterr()
        return main([str(saved("llama")[1]), *arguments]), *capfd.readouterr()

    sampled = loaded("llama").generate("é", chat=False, top_k=5, seed=3, max_new_tokens=4)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("é".encode("utf-8-sig"))))
    flags = ["--raw", "--top-k=5", "--seed=3", "-n4", "--compute-units=cpu_only"]
    assert run("-", *flags)[:2] == (0, sampled + "\n")

    status, text, notes = run("a long prompt", "--system", "be brief", "--context-length", "8")
    assert (status, text) == (2, "") and "the cache holds 8" in notes
    assert run("x", "--precision", "fp8")[0] == 2
    assert run("x", "--device", "no such card")[0] == 3


def test_the_cpp_example_runs_the_token_loop(tmp_path):
    libraries = Path(shutil.which("pumice")).resolve().parents[1] / "src"
    flags = [f"-I{EXAMPLES.parent}/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
    source, program = EXAMPLES / "cpp_llm" / "generate.cpp", tmp_path / "generate"
    subprocess.run(["g++", "-std=c++20", source, *flags, "-lpumice", "-o", program], check=True)
    printed = subprocess.check_output(
        [program, loaded("gpt2").path, "10", str(GPU["device"])], input="7 8 9\n", text=True
    )
    assert list(map(int, printed.split())) == greedy("gpt2", [7, 8, 9], 10)
