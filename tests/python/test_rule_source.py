"""A model is the bytes that it was loaded from, whatever then happens to its files."""

import copy
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from support import CPU, DEVICE, GPU, MIXED, assert_matches, randomize, save

import pumice

EXTERNAL = Path(__file__).parents[1] / "pte/external"
DEFAULT = "_default_external_constant.ptd"
SPLIT = {**MIXED, "module_path_blocklist": ["last"]}


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(128, 128), torch.nn.Linear(128, 128)
        self.register_buffer("steps", torch.zeros(8192))

    def forward(self, x):
        self.steps.add_(1)
        return self.last(self.first(x).relu()), self.first.bias * 2, self.steps[:2].clone()


@pytest.fixture(scope="module")
def layers():
    module = randomize(Layers())
    rows = torch.export.Dim("rows", min=0)
    return module, save(module, (torch.ones(3, 128),), dynamic_shapes=({0: rows},))


def scrambled(contents):
    """As long, with other weights all through."""
    return contents[:1024] + bytes(byte ^ 1 for byte in contents[1024:])


def overwrite_unseen(path):
    times = path.stat()
    with path.open("r+b") as file:
        file.write(scrambled(path.read_bytes()))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


def replace(path):
    path.with_name("next").write_bytes(scrambled(path.read_bytes()))
    path.with_name("next").replace(path)


HARMLESS = {
    "removed": Path.unlink,
    "replaced": replace,
    "renamed": lambda path: path.rename(path.with_name("moved")),
    "touched": lambda path: (path.touch(), path.chmod(0o400)),
    "saved again": lambda path: path.write_bytes(path.read_bytes()),
}
HARMFUL = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 3),
    "overwritten": lambda path: path.write_bytes(scrambled(path.read_bytes())),
    "overwritten with its old size and times": overwrite_unseen,
    "overwritten so, and removed": lambda path: (overwrite_unseen(path), path.unlink()),
}
changes = pytest.mark.parametrize("change", [*HARMLESS, *HARMFUL])


def as_loaded_or_refused(change, use):
    try:
        use()
    except pumice.Error as error:
        assert change in HARMFUL and "was overwritten after it was loaded" in str(error)
        return False
    return True


@changes
@pytest.mark.parametrize(
    "options", [MIXED, SPLIT, CPU, {**CPU, "weights": "int8"}], ids=["gpu", "split", "cpu", "int8"]
)
def test_whatever_happens_to_a_pt2(change, options, layers, tmp_path):
    path = Path(shutil.copy(layers[1], tmp_path))
    model, twin = pumice.load(path, **options), pumice.load(layers[1], **options)
    {**HARMLESS, **HARMFUL}[change](path)

    def call(model, twin, rows):
        x = torch.randn(rows, 128)
        assert_matches(model(x), twin(x))

    def reset():
        model.reset()
        twin.reset()

    for rows in (3, 50):  # Calls need nothing of the file.
        call(model, twin, rows)
    for use in (lambda: call(model, twin, 0), reset, model.plan):
        as_loaded_or_refused(change, use)
        call(model, twin, 3)
    copied = as_loaded_or_refused(change, lambda: call(copy.copy(model), copy.copy(twin), 3))
    assert copied == (change in HARMLESS)


@changes
@pytest.mark.parametrize("options", [GPU, CPU], ids=["gpu", "cpu"])
@pytest.mark.parametrize("changed", ["kernels.pte", DEFAULT])
def test_whatever_happens_to_a_pte_or_its_weights(changed, change, options, tmp_path):
    folder = shutil.copytree(EXTERNAL, tmp_path / "external")
    model = pumice.load(folder / "kernels.pte", **options)
    x = torch.randn(model.inputs[0].shape)
    expected = pumice.load(EXTERNAL.parent / "convnet-plain.pte", **CPU)(x)
    {**HARMLESS, **HARMFUL}[change](folder / changed)
    assert_matches(model(x), expected)
    copied = as_loaded_or_refused(change, lambda: assert_matches(copy.copy(model)(x), expected))
    assert copied == (change in HARMLESS)


@pytest.mark.parametrize("options", [GPU, CPU], ids=["gpu", "cpu"])
@pytest.mark.parametrize("in_place", [True, False])
def test_a_file_that_keeps_changing_during_loads_and_calls(in_place, options, tmp_path):
    x, modules = torch.randn(3, 128), [randomize(Layers()) for _ in range(2)]
    versions = [save(module, (x,)).read_bytes() for module in modules]
    expected = [module(x)[0].detach() for module in modules]
    path, done = tmp_path / "model.pt2", threading.Event()
    path.write_bytes(versions[0])

    def keep_saving():
        while not done.wait(0.004):
            versions.reverse()
            written = path if in_place else path.with_name("next")
            written.write_bytes(versions[0])
            written.replace(path)

    thread = threading.Thread(target=keep_saving)
    thread.start()
    try:
        for _ in range(30):
            try:
                model = pumice.load(path, **options)
                results = [model(x)[0], copy.copy(model)(x)[0]]
            except pumice.Error:
                assert in_place
                continue
            assert any(all(torch.allclose(y, e, atol=1e-4) for y in results) for e in expected)
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_bytes_in_memory(kind, layers):
    module, path = layers
    buffer, x = bytearray(path.read_bytes()), torch.randn(3, 128)
    given = buffer if kind is bytearray else kind(buffer)
    assert pumice.plan(given, **CPU).to_dict()["ops"]
    model = pumice.load(given, **CPU)
    buffer[:] = bytes(len(buffer))
    del given
    expected = copy.deepcopy(module)(x)
    assert_matches(pickle.loads(pickle.dumps(model))(x), expected)
    assert_matches(model(x), expected)


def test_bytes_lie_in_no_folder(monkeypatch):
    monkeypatch.chdir(EXTERNAL)
    with pytest.raises(pumice.Error, match="none beside it"):
        pumice.load((EXTERNAL / "kernels.pte").read_bytes(), **CPU)


@pytest.mark.parametrize(
    ("right", "others", "refusal"),
    [
        ("cats.ptd", ["dogs.pte", "dogs.ptd", DEFAULT], None),
        ("cats.base.ptd", ["dogs.ptd"], None),
        ("cats.base.ptd", ["dogs.pte", DEFAULT], None),
        (DEFAULT, ["cats.old.ptd"], "have different values"),
        (DEFAULT, ["dogs.pte", "dogs.ptd"], None),
        (None, ["dogs.ptd"], "dogs.ptd has, but that may be another model's.* as cats.ptd"),
        (None, ["dogs.pte", "dogs.ptd"], "dogs.ptd has, but that may be another model's"),
        (None, ["cats.v2.pte", "cats.v2.ptd"], "cats.v2.ptd has, but that may be another model's"),
        (None, ["dogs.pte", DEFAULT], "may belong to dogs.pte"),
        (DEFAULT, ["dogs.ptd"], "have different values"),
        ("cats.a.ptd", ["cats.b.ptd"], "have different values"),
    ],
)
def test_no_weights_are_picked_by_guess(right, others, refusal, tmp_path):
    weights = (EXTERNAL / DEFAULT).read_bytes()
    for name in filter(None, ["cats.pte", right, *others]):
        contents = weights if name == right else weights[:-600] + bytes(600)
        is_program = name.endswith(".pte")
        (tmp_path / name).write_bytes(
            (EXTERNAL / "kernels.pte").read_bytes() if is_program else contents
        )
    if refusal:
        with pytest.raises(pumice.Error, match=refusal):
            pumice.load(tmp_path / "cats.pte", **CPU)
        return
    model = pumice.load(tmp_path / "cats.pte", **CPU)
    x = torch.randn(model.inputs[0].shape)
    expected = pumice.load(EXTERNAL.parent / "convnet-plain.pte", **CPU)(x)
    assert_matches(model(x), expected)
    assert_matches(copy.copy(model)(x), expected)


def test_a_link_to_a_program_is_no_rival_for_its_weights(tmp_path):
    shutil.copy(EXTERNAL / "kernels.pte", tmp_path)
    shutil.copy(EXTERNAL / DEFAULT, tmp_path)
    (tmp_path / "latest.pte").symlink_to("kernels.pte")
    models = [pumice.load(tmp_path / name, **CPU) for name in ("kernels.pte", "latest.pte")]
    x = torch.randn(models[0].inputs[0].shape)
    assert_matches(models[0](x), models[1](x))


@pytest.mark.parametrize("option", ["target", "tuning"])
def test_a_pickle_holds_the_files_that_its_options_name(option, layers, tmp_path):
    path = tmp_path / "private" / "chosen.json"
    path.parent.mkdir()
    contents = DEVICE if option == "target" else {"format_version": 1, "devices": {}}
    path.write_text(json.dumps(contents))
    model = pumice.load(layers[1], **MIXED, **{option: path})
    path.unlink()
    stored = pickle.dumps(model)
    assert b"/private/" not in stored
    x, twin = torch.randn(3, 128), pickle.loads(stored)
    assert_matches(twin(x), model(x))
    assert_matches(copy.copy(twin)(x), model(x))


MEASURE = """
import re, sys, pumice
def number(file, name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/" + file).read())[1])
peak, read = number("status", "VmHWM"), number("io", "rchar")
model = {}
print(1024 * (number("status", "VmHWM") - peak), number("io", "rchar") - read)
"""


def measure(statement, path):
    """The growth in memory and the bytes that were read, each over the size of the file."""
    code = MEASURE.format(statement.replace("PATH", repr(str(path))))
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    return [int(number) / path.stat().st_size for number in done.stdout.split()]


@pytest.mark.parametrize("options", [GPU, {**CPU, "weights": "int8"}], ids=["gpu", "int8"])
def test_a_weight_is_read_once_for_all_of_its_strided_slices(options):
    class Heads(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first = torch.nn.Parameter(torch.randn(512, 16, 512))
            self.second = torch.nn.Parameter(torch.randn(512, 16, 512))

        def forward(self, x):
            for head in range(16):
                x = x @ self.first[:, head] @ self.second[:, head]
            return x

    path = save(Heads(), (torch.ones(1, 512),))
    assert measure(f"pumice.load(PATH, **{options})", path)[1] < 2


def test_weights_are_streamed():
    class Stacked(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.Parameter(torch.randn(32, 1024, 1024))

        def forward(self, x):
            for index in range(32):
                x = torch.nn.functional.linear(x, self.weights[index])
            return x

    path = save(Stacked(), (torch.ones(1, 1024),))
    peak, read = measure("pumice.plan(PATH, target='android-baseline')", path)
    assert peak < 0.2 and read < 0.05
    peak, read = measure("pumice.load(PATH, compute_units='cpu_only')", path)
    assert 0.9 < peak < 1.2 and 0.9 < read < 1.2
    peak, read = measure("pumice.load(PATH, compute_units='cpu_only', weights='int4')", path)
    assert peak < 1.3 and read < 1.2  # The CPU keeps the rounded weights, and not the saved too.
