"""`pumice pack`, and the files that it writes."""

import json
import pickle
import random
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support import CPU, GPU, assert_matches, command, memory_growth, new_path, randomize, save
from test_executorch import FILES, recorded_calls
from test_low_bit_weights import Tied, decoder, formats_in
from torch import nn

import pumice
from pumice.sweep._packed import read_index

STORED = Path(__file__).parents[1] / "stored"


def packed(path, **options):
    pumice.pack(path, output := new_path(".pumice"), **options)
    return output


@pytest.fixture(scope="module")
def language():
    torch.manual_seed(0)
    tokens = torch.randint(600, (5,))
    path = save(randomize(decoder(64)), (tokens,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    return path, tokens, packed(path, weights="int4")


class Computed(nn.Module):
    """One weight is worked out, one is cut up, and one is read as it is too."""

    def __init__(self):
        super().__init__()
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(64, 64))
        self.attention, self.shown = nn.MultiheadAttention(64, 2), nn.Linear(64, 64)

    def forward(self, x):
        y = self.normed(x.tanh())
        return self.shown(self.attention(y, x, x)[0]), self.shown.weight.sum(0)


@pytest.mark.parametrize("weights", ["model", "int8", "int4"])
@pytest.mark.parametrize("kind", ["decoder", "tied", "computed"])
def test_a_packed_file_gives_what_the_option_does(kind, weights):
    module = randomize({"decoder": decoder(64), "tied": Tied(), "computed": Computed()}[kind])
    x = torch.randn(5, 64) if kind == "computed" else torch.arange(5)
    path = save(module, (x,))
    for options in (GPU, CPU) if weights == "int4" else (CPU,):
        ours = pumice.load(packed(path, weights=weights), **options)
        theirs = pumice.load(path, weights=weights, **options)
        assert_matches(ours(x), theirs(x), 1e-6)
        assert formats_in(ours) == formats_in(theirs)


def test_every_command_takes_one(language, tmp_path):
    path, tokens, by_python = language
    output = tmp_path / "model.pumice"
    assert "wrote" in command("pack", path, "-o", output, weights="int4").stderr
    assert output.read_bytes() == by_python.read_bytes()
    np.save(tmp_path / "tokens.npy", tokens)
    command("run", output, "-i", tmp_path / "tokens.npy", "-o", tmp_path, **CPU)
    expected = pumice.load(path, weights="int4", **CPU)(tokens)
    assert_matches(torch.from_numpy(np.load(tmp_path / "output_0.npy")), expected)
    assert "int5 in groups of 32" in command("plan", output, target="mali").stdout
    command("check", output, "-i", tmp_path / "tokens.npy", **GPU)
    command("bench", output, "--counters-only", "--architecture", "apple")
    model = pumice.load(output.read_bytes(), **CPU)
    assert_matches(pickle.loads(pickle.dumps(model))(tokens), expected)
    assert_matches(pumice.load(packed(output), **CPU)(tokens), expected)


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(12)))
        self.register_buffer("cache", torch.zeros(1024, 1024))
        self.cache[500, 7] = 3

    def forward(self, x):
        self.cache[:1] += self.layers(x)
        return self.cache.sum(0)


def test_neither_the_file_nor_its_load_holds_the_floats():
    x = torch.ones(1, 1024)
    path = save(Cached(), (x,))
    output = packed(path, weights="int4")
    assert output.stat().st_size < 12 * 1024 * 1024 * 4.9 / 8 + 200_000
    assert_matches(pumice.load(output, **CPU)(x), pumice.load(path, weights="int4", **CPU)(x), 1e-6)
    (growth,) = memory_growth(f"pumice.load({str(output)!r}, device='cpu')")
    assert growth < path.stat().st_size / 2


def test_exemptions_are_kept_and_other_options_get_a_note(language):
    path, tokens, _ = language
    options = {"weights": "int4", "weight_group_size": 64, "weights_exempt_paths": ["1.down"]}
    output, expected = packed(path, **options), pumice.load(path, **options, **CPU)(tokens)
    assert_matches(pumice.load(output, **options, **CPU)(tokens), expected, 1e-6)
    with pytest.warns(UserWarning, match="packed as int4 in groups of 64, and stay so"):
        model = pumice.load(output, weights="int8", **CPU)
    assert_matches(model(tokens), expected, 1e-6)
    model.set_weights({"1.down.weight": torch.zeros(64, 128)})
    with pytest.raises(pumice.Error, match=r"1\.up\.weight is packed in few bits"):
        model.set_weights({"1.up.weight": torch.zeros(128, 64)})
    with pytest.warns(UserWarning, match="keeps no precision"):
        packed(path, precision="fp16")


def test_a_compressed_archive_is_packed_too(language):
    path, tokens, output = language
    again = new_path()
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(again, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    ours, theirs = (pumice.load(own, **CPU) for own in (packed(again, weights="int4"), output))
    assert_matches(ours(tokens), theirs(tokens), 1e-6)


@pytest.mark.parametrize("name", ["llama-plain", "llama-vulkan", "encoder-vulkan"])
def test_an_executorch_file_is_packed(name):
    path = FILES / f"{name}.pte"
    ours, theirs = (
        pumice.load(packed(path, weights="int4"), **CPU),
        pumice.load(path, weights="int4", **CPU),
    )
    for inputs, _ in recorded_calls(name.split("-")[0]):
        assert_matches(ours(*inputs), theirs(*inputs), 1e-6)


def test_weights_files_go_into_it():
    for path in (FILES / "external").glob("*.pte"):
        theirs = pumice.load(path, weights="int8", **CPU)
        inputs = [torch.randn(own.shape) for own in theirs.inputs]
        assert_matches(
            pumice.load(packed(path, weights="int8"), **CPU)(*inputs), theirs(*inputs), 1e-6
        )
        return
    pytest.fail("there is no such file")


def test_methods_share_one_copy_of_their_planes():
    module, paths = randomize(nn.Linear(256, 256)), [new_path(), new_path()]
    programs = {f"rows{n}": torch.export.export(module, (torch.ones(n, 256),)) for n in (1, 3)}
    torch.export.pt2_archive._package.package_pt2(paths[0], exported_programs=programs)
    output, x = packed(paths[0], weights="int4"), torch.randn(3, 256)
    first, second = read_index(output.read_bytes())["weights"].values()
    assert first == second
    expected = pumice.load(paths[0], weights="int4", method="rows3", **CPU)(x)
    assert_matches(pumice.load(output, method="rows1", **GPU).method("rows3")(x), expected)


def test_a_failure_leaves_the_old_file_and_the_model(language, tmp_path):
    module, output = nn.Linear(64, 64), tmp_path / "model.pumice"
    module.weight.data[60, 0] = float("nan")
    output.write_text("old")
    command("pack", save(module, (torch.ones(64),)), "-o", output, weights="int4", status=2)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
    own = Path(shutil.copy(language[0], tmp_path))
    command("pack", own, "-o", own, weights="int4", status=2)
    with pytest.raises(pumice.Error, match="is the model that is being packed"):
        pumice.pack(own, own, weights="int4")
    assert own.read_bytes() == language[0].read_bytes()


def with_index(data, index):
    start, text = (
        len(data) - 16 - int.from_bytes(data[-16:-8], "little"),
        json.dumps(index).encode(),
    )
    return data[:start] + text + len(text).to_bytes(8, "little") + data[-8:]


def test_damage_is_named(language):
    data = language[2].read_bytes()
    for length in (8, 20, len(data) // 2, len(data) - 1):
        with pytest.raises(pumice.Error, match="truncated"):
            pumice.load(data[:length], **CPU)
    with pytest.raises(pumice.Error, match="version 2, and this release reads version 1"):
        pumice.load(data[:8] + b"\x02" + data[9:], **CPU)
    for key, value in [("code_bits", 7), ("group_size", 0), ("scales", "x"), ("planes", [1 << 40])]:
        index = read_index(data)
        next(iter(index["weights"]["model"].values()))[key] = value
        with pytest.raises(pumice.Error, match="packed model is damaged"):
            pumice.load(with_index(data, index), **CPU)
    index = read_index(data)
    index["files"][0]["size"] = 1 << 36
    with pytest.raises(pumice.Error, match="out of range"):
        pumice.load(with_index(data, index), **CPU)


def test_any_value_in_its_index_gives_a_result_or_an_error(language):
    _, tokens, output = language
    data, draw, refused = output.read_bytes(), random.Random(0), 0
    values = [None, -1, 0, 1, 8, 4097, 2**31, 2**64 - 1, 0.5, "", True, [], {}, len(data) - 70]
    for _ in range(200):
        holder = index = read_index(data)
        while True:
            key = draw.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not holder[key] or not isinstance(holder[key], dict | list) or draw.random() < 0.1:
                break
            holder = holder[key]
        holder[key] = draw.choice(values)
        try:
            pumice.load(with_index(data, index), **CPU)(tokens)
        except pumice.Error:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize("options", [GPU, CPU])
def test_a_file_of_version_1(options):
    stored = np.load(STORED / "packed_1.npz")
    model = pumice.load(STORED / "packed_1.pumice", **options)
    assert {text[:4] for text in formats_in(model).values()} == {"int4", "int5", "int6", "int8"}
    assert_matches(model(torch.from_numpy(stored["tokens"])), torch.from_numpy(stored["expected"]))
