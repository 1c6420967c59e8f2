"""A model is exported once, and from then on starts without PyTorch."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import CPU, GPU
from test_llm import TEMPLATE, byte_tokenizer, finished, greedy, loaded, new_module, saved

import pumice
from pumice import llm
from pumice.llm import _cache
from pumice.llm.__main__ import main
from pumice.llm._folder import Folder
from pumice.llm._packing import Packer

STORED = Path(__file__).parents[1] / "stored"
_WITHOUT_PYTORCH = """
import runpy, sys
sys.modules.update(torch=None, transformers=None)
sys.addaudithook(lambda event, _: event.startswith("socket.") and sys.exit("it used the network"))
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


def without_pytorch(module, *arguments, **environment):
    """Runs a command that can neither import torch or transformers, nor open a socket."""
    words = [sys.executable, "-c", _WITHOUT_PYTORCH, module, *map(str, arguments)]
    done = subprocess.run(words, capture_output=True, env=os.environ | environment)
    assert b"Validation Error" not in done.stdout + done.stderr
    return done.returncode, done.stdout.decode(), done.stderr.decode()


@pytest.fixture
def exports(monkeypatch):
    """Counts them, and copies GPT-2's in place of each."""
    original, made = loaded("gpt2")._checkpoint.folder, []

    def export(_, folder):
        for name in ("model.pt2", "sampler.pt2"):
            shutil.copy(original.path / name, folder.path)
            folder.include(name)
        made.append(folder.path)

    monkeypatch.setattr(Packer, "export", export)
    return made


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(saved("gpt2")[1], tmp_path / "a módel [1]")


def test_a_later_run_needs_neither_pytorch_nor_the_network():
    expected = loaded("llama").generate("Hi é", max_new_tokens=8)
    flags = "-n", 8, "--device", GPU["device"]
    status, text, notes = without_pytorch("pumice.llm", saved("llama")[1], "Hi é", *flags)
    assert (status, text) == (0, expected + "\n"), notes
    assert "tokens per second" in notes and "exporting" not in notes


def test_a_name_on_the_hub_follows_the_commit_that_was_fetched(tmp_path, monkeypatch, exports):
    repository = tmp_path / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for count, commit in enumerate(("a" * 40, "b" * 40), 1):
        shutil.copytree(saved("gpt2")[1], repository / "snapshots" / commit)
        (repository / "refs/main").write_text(commit)
        for _ in range(2):
            expected = llm.load("someone/tiny", **CPU).generate("ab", max_new_tokens=5)
        assert len(exports) == count

    run = "pumice.llm", "someone/tiny", "ab", "-n5", "--device=cpu"
    for hub in (tmp_path, tmp_path / "emptied"):
        assert without_pytorch(*run, HF_HUB_CACHE=str(hub))[:2] == (0, expected + "\n")


def test_the_first_run_says_what_it_does(folder, capfd):
    assert main([str(folder), "ab", "-n1", "--device=cpu", "--weights=int8"]) == 0
    notes = "".join(line for line in capfd.readouterr().err.splitlines() if line[:8] == "pumice: ")
    assert notes.index("exporting") < notes.index("tracing") < notes.index("packing")
    assert llm.load(folder, weights="int8", **CPU).path.stat().st_mode & 0o777 == 0o600


def test_a_saved_folder_runs_elsewhere(tmp_path):
    model, copy = loaded("llama"), tmp_path / "new/packed"
    assert main([str(saved("llama")[1]), "--save", str(copy)]) == 0
    assert not any(str(saved("llama")[1]).encode() in own.read_bytes() for own in copy.iterdir())
    elsewhere = {"PUMICE_CACHE_DIR": str(tmp_path / "cache")}
    status, text, notes = without_pytorch(
        "pumice.llm", copy, "Hi", "-n8", "--device=cpu", **elsewhere
    )
    assert (status, text) == (0, model.generate("Hi", max_new_tokens=8) + "\n"), notes

    with pytest.raises(pumice.Error, match="is not empty"):
        model.save(copy)
    with pytest.raises(pumice.Error, match="packed with the context_length 48"):
        llm.load(copy, context_length=16)
    with pytest.raises(pumice.Error, match="packed with the slots 1"):
        llm.load(copy, slots=4)
    assert main([str(copy), "--weights=int4", "--save", str(tmp_path / "other")]) == 2
    status, _, notes = without_pytorch("pumice.llm", saved("llama")[1], "Hi", **elsewhere)
    assert status == 2 and "install pumice[llm]" in notes


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m: m | {"format_version": 2}, "a later release"),
        (lambda m: m | {"kind": "other"}, "kind"),
        (lambda m: m | {"vocabulary": "x"}, "vocabulary"),
        (lambda m: m | {"layout": {"slots": 0}}, "layout"),
        (lambda m: m | {"tokenizer": {}}, "cannot open"),
        (lambda m: m | {"settings": {}}, "settings"),
        (lambda m: m | {"files": {"../model.pt2": 1}}, "outside its folder"),
        (lambda m: m | {"files": m["files"] | {"model.pt2": 1}}, "cut short"),
        (lambda m: [], "cannot read"),
    ],
)
def test_a_damaged_folder_is_refused(damage, message, tmp_path):
    loaded("gpt2").save(tmp_path)
    manifest = tmp_path / "pumice.json"
    manifest.write_text(json.dumps(damage(json.loads(manifest.read_text()))))
    with pytest.raises(pumice.Error, match=message):
        llm.load(tmp_path, **CPU).generate("ab")


@pytest.mark.parametrize("options", [CPU, GPU])
def test_a_folder_of_the_first_version(options, tmp_path):
    """Its expected.json has the tokens that transformers gave."""
    shutil.unpack_archive(STORED / "packed_folder_1.tar.xz", tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_text())
    model = llm.load(tmp_path, **options)
    assert model.slots == 2
    for settings in ({}, {"top_k": 1, "logit_bias": {5: -1}}):
        reply = finished(model.stream(expected["prompt"], max_new_tokens=12, **settings))
        assert reply.tokens == expected["tokens"]


def test_changed_weights_or_a_damaged_file_are_exported_again(folder, exports):
    first = llm.load(folder, **CPU).path
    assert llm.load(f"{folder}/", precision="fp16", **CPU).path == first
    assert len(exports) == 1

    first.write_bytes(first.read_bytes()[:1000])
    assert llm.load(folder, **CPU).path == first
    new_module("gpt2").save_pretrained(folder)
    assert llm.load(folder, **CPU).path.exists() and not first.exists()
    assert len(exports) == 3

    weights = folder / "model.safetensors"
    times = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
    llm.load(folder, **CPU)
    assert len(exports) == 4


def test_a_model_that_changes_while_it_is_read_is_refused(folder, monkeypatch):
    monkeypatch.setattr(Packer, "export", lambda *_: (folder / "model.safetensors").touch())
    with pytest.raises(pumice.Error, match="changed while it was being read"):
        llm.load(folder, **CPU)


def test_each_recipe_and_release_has_its_own_entry(folder, exports, monkeypatch):
    recipes = [{}, {"dtype": "float16"}, {"context_length": 16}, {"slots": 2}, {"weights": "int8"}]
    recipes += [{"weights": "int4"}, {"weights": "int4", "weight_group_size": 64}]
    for recipe in 2 * recipes:
        llm.load(folder, **recipe, **CPU)
    assert len({*exports}) == len(exports) == len(recipes)

    libraries = _cache._installed() | {"transformers": "99"}
    for place, name, value in [
        (pumice._core, "__version__", "99"),
        (_cache, "_installed", lambda: libraries),
    ]:
        monkeypatch.setattr(place, name, value)
        assert llm.load(folder, **CPU).path.parent == exports[-1] not in exports[:-1]


def test_a_new_template_or_setting_counts_with_no_new_export(folder, exports):
    assert not llm.load(folder, **CPU).has_chat_template
    byte_tokenizer(TEMPLATE).save_pretrained(folder)
    assert llm.load(folder, **CPU).has_chat_template
    (usual,) = greedy("gpt2", [7, 8], 1)
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [usual]}))
    assert usual not in finished(llm.load(folder, **CPU).stream([7, 8])).tokens
    assert len(exports) == 1 and Folder.open(exports[0]).model
