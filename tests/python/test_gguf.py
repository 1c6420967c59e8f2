"""GGUF files, against what llama.cpp gives for them, and ggml's blocks against the gguf package."""

import json
import random
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from support import BASE_TIER, CPU, FRAGMENTS, GPU, assert_matches, command, save, tolerance_for
from test_low_bit_weights import formats_in

import pumice
from pumice import llm
from pumice._ggml import BLOCK_TYPES
from pumice.llm.__main__ import main
from pumice.llm._checkpoint import Checkpoint
from pumice.sweep._quantized import FromBlocks, Tied

FOLDER = Path(__file__).parents[1] / "gguf"
sys.path.append(str(FOLDER))
import gguf_files  # noqa: E402

EXPECTED = json.loads((FOLDER / "expected.json").read_text())
QUICK = ("llama3", "qwen3moe")


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_each_type_stays_in_its_bits_on_both_units(kind):
    depth = 512 if kind.endswith("K") else 96
    module = Tied(FromBlocks(kind, 37, depth, seed=1))
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    path = save(module, (torch.arange(9),), dynamic_shapes=shapes)
    for options in (CPU, GPU, BASE_TIER if kind[1] == "5" else FRAGMENTS):
        model = pumice.load(path, **options)
        assert set(formats_in(model).values()) == {kind}
        for tokens in (torch.tensor([36]), torch.arange(9) * 4):
            assert_matches(model(tokens), module(tokens), tolerance_for(options))


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_one_row_multiplies_the_codes_of_each_type(kind, tmp_path):
    module = FromBlocks(kind, 512, 1024, seed=1)
    path = save(module, (torch.ones(1, 1024),))
    done = command("plan", path, "--json", "--shaders", tmp_path, target="nvidia-hopper")
    assert f"#define CODE_BITS {4 if kind[1] == '4' else 8}\n" in (tmp_path / "0.comp").read_text()
    assert json.loads(done.stdout)["summary"]["weight_bytes"] < 1.03 * module.blocks.numel()


@pytest.mark.parametrize("name", gguf_files.MODELS)
def test_tokens_are_those_of_llama_cpp(name, tmp_path):
    checkpoint = Checkpoint(gguf_files.write(tmp_path / "a.gguf", name), None, "float32")
    for text, expected in zip(gguf_files.TEXTS, EXPECTED[name]["tokens"], strict=True):
        assert checkpoint.encode(text, chat=False)[0] == expected, text
    tokens = EXPECTED[name]["tokens"][3]
    assert checkpoint.tokenizer.decode(tokens, skip_special_tokens=True) == gguf_files.TEXTS[3]
    assert checkpoint.settings["eos_token_id"] == [2, 4]


@pytest.mark.parametrize(
    "name",
    [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in gguf_files.MODELS],
)
def test_logits_are_those_of_llama_cpp(name, tmp_path):
    path = gguf_files.write(tmp_path / "a.gguf", name)
    tokens, expected = torch.tensor([EXPECTED[name]["tokens"][0]]), EXPECTED[name]["logits"]
    positions, types = torch.arange(tokens.shape[1]), gguf.GGUFReader(path).tensors
    for options in (GPU, CPU) if name in QUICK else (CPU,):
        model = llm.load(path, **options).model
        model(tokens[:, :-1], positions[:-1])
        logits = model(tokens[:, -1:], positions[-1:])[0, 0, -len(expected) :]
        # llama.cpp reads GELU from a table of halves.
        assert_matches(logits, torch.tensor(expected), 2e-3 if name[0] == "g" else None)
        names = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}
        wanted = {
            names.get(t.tensor_type.name, t.tensor_type.name) for t in types if len(t.shape) > 1
        }
        assert {op.get("weights") for op in model.plan().to_dict()["ops"]} >= wanted


def test_the_command_takes_a_file_and_sees_it_change(tmp_path, capfd):
    def answer():
        assert main([str(tmp_path / "my model.GGUF"), "the sea", "-n", "6", "--device", "cpu"]) == 0
        return capfd.readouterr().out

    gguf_files.write(tmp_path / "my model.GGUF", "qwen3")
    first = answer()
    assert answer() == first
    gguf_files.write(tmp_path / "my model.GGUF", "gemma")
    assert answer() != first


def in_type(kind):
    size = gguf.quant_shape_to_byte_shape((512, 256), kind)
    return lambda _, tensors: tensors.update({"blk.0.ffn_up.weight": (np.zeros(size, "u1"), kind)})


EXTRA = np.ones(4, np.float32), gguf.GGMLQuantizationType.F32
FAULTS = {
    "blk.0.ffn_up.weight in Q3_K; accepted are": in_type(gguf.GGMLQuantizationType.Q3_K),
    "architecture 'mamba'; accepted are llama": lambda keys, _: keys.update(architecture="mamba"),
    "lacks llama.block_count": lambda keys, _: keys.pop("block_count"),
    "lacks the tensors of its 4000000000 layers": lambda k, _: k.update(block_count=4_000_000_000),
    "has 0 as llama.attention.head_count": lambda k, _: k.update({"attention.head_count": 0}),
    "lacks the tensor blk.0.attn_v.weight": lambda _, tensors: tensors.pop("blk.0.attn_v.weight"),
    r"of shape \[512, 256\], but its keys say": lambda k, _: k.update(feed_forward_length=256),
    "has the tensor blk.0.new.weight": lambda _, t: t.update({"blk.0.new.weight": EXTRA}),
    "32 as rope.dimension_count": lambda keys, _: keys.update({"rope.dimension_count": 32}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_what_is_unknown_or_inconsistent_is_named(message, tmp_path):
    path = gguf_files.write(tmp_path / "a.gguf", "llama3", change=FAULTS[message])
    with pytest.raises(pumice.Error, match=message):
        llm.load(path, **CPU)


def test_a_truncated_or_damaged_file_is_refused(tmp_path):
    path = gguf_files.write(tmp_path / "a.gguf", "llama3")
    data, draw = path.read_bytes(), random.Random(0)
    for length in (6, 30, 2000, len(data) // 2, len(data) - 100):
        path.write_bytes(data[:length])
        with pytest.raises(pumice.Error, match="truncated or damaged"):
            llm.load(path, **CPU)
    count = data.index(b"token_type") + len("token_type") + 8
    path.write_bytes(data[:count] + (1 << 60).to_bytes(8, "little") + data[count + 8 :])
    with pytest.raises(pumice.Error, match="truncated or damaged"):
        llm.load(path, **CPU)
    refused = 0
    for _ in range(40):
        damaged = bytearray(data)
        damaged[draw.randrange(data.index(b"rope_freqs"))] = draw.choice([0, 1, 9, 128, 255])
        path.write_bytes(damaged)
        try:
            Checkpoint(path, None, "float32")
        except pumice.Error:
            refused += 1
    assert refused > 5
