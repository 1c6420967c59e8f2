"""`pumice run` and `pumice devices`, with files as users bring them."""

import gzip
import io
import os
import subprocess
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from support import CPU, DEVICE, EXAMPLES, GPU, assert_matches, command, command_json, save
from torchvision import transforms

DIGITS, DIGIT = EXAMPLES / "digits.pt2", EXAMPLES / "digit.npy"
LABELS = EXAMPLES / "digit_labels.txt"


def refusal(*arguments, **options):
    done = command(*arguments, status=2, **{**CPU, **options})
    assert done.stdout == ""
    return done.stderr


@pytest.fixture(scope="module")
def digit_scores():
    return torch.export.load(DIGITS).module()(torch.from_numpy(np.load(DIGIT))).detach()


@pytest.fixture(scope="module")
def two_inputs():
    class Lookup(torch.nn.Module):
        def forward(self, table, ids):
            return {"rows": table[ids], "total": table.sum()}

    return save(Lookup(), (torch.randn(5, 3), torch.tensor([4, 0])))


@pytest.mark.parametrize("options", [GPU, CPU])
def test_digits(options, digit_scores, tmp_path):
    assert DIGITS.stat().st_size < 200_000
    command("run", DIGITS, "-i", DIGIT, "-o", tmp_path / "new folder é", **options)
    assert_matches(np.load(tmp_path / "new folder é" / "output_0.npy"), digit_scores)


def test_labels_with_a_byte_order_mark_and_crlf(digit_scores, tmp_path):
    names = LABELS.read_text().split()
    windows = tmp_path / "labels.txt"
    windows.write_bytes(("\ufeff" + "\r\n".join(names) + "\r\n\r\n").encode())
    lines = command("run", DIGITS, "-i", DIGIT, "--labels", windows, **CPU).stdout.splitlines()
    top = digit_scores[0].softmax(0).topk(5)
    assert lines == [f"{p:7.1%}  {names[i]}" for p, i in zip(*top, strict=True)]
    windows.write_text("a\nb\n")
    assert "has 2 labels" in refusal("run", DIGITS, "-i", DIGIT, "--labels", windows)


def test_named_inputs_and_the_preview(two_inputs, tmp_path):
    table, ids = tmp_path / "table.npy", tmp_path / "ids.npy"
    np.save(table, np.arange(15, dtype=np.float32).reshape(5, 3))
    np.save(ids, np.array([4, 0], dtype=np.int32))
    done = command("run", two_inputs, "-i", f"ids={ids}", "-i", table, **CPU)
    assert done.stdout == "rows  float32[2, 3]  12 13 14 0 1 2\ntotal  float32[]  105\n"
    assert "ids is int32, and is converted to int64" in done.stderr
    assert "no input called idz" in refusal("run", two_inputs, "-i", f"idz={ids}", "-i", table)
    assert "takes 2 inputs" in refusal("run", two_inputs, "-i", table)
    np.save(ids, np.array([40000, 0], dtype=">u2"))
    assert "index 40000 is out" in refusal("run", two_inputs, "-i", table, "-i", ids)
    ids.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "ids.npy is a Git LFS pointer" in refusal("run", two_inputs, "-i", table, "-i", ids)
    np.save(ids, np.array([4.0, 0.0]))
    assert "ids must be int64" in refusal("run", two_inputs, "-i", table, "-i", ids)


@pytest.mark.parametrize(
    "variant", [np.asfortranarray, lambda x: x.astype(">f4"), lambda x: x.astype(np.float64)]
)
def test_npy_variants(variant, digit_scores, tmp_path):
    np.save(tmp_path / "x.npy", variant(np.load(DIGIT)))
    command("run", DIGITS, "-i", tmp_path / "x.npy", "-o", tmp_path, **CPU)
    assert_matches(np.load(tmp_path / "output_0.npy"), digit_scores)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((1, 1, 8, 9), np.float32), "dimension 3 must be 8"),
        (np.zeros((8, 8), np.float32), "must have 4 dimensions"),
        (np.zeros((1025, 1, 8, 8), np.float32), "between 0 and 1024"),
        (np.zeros((1, 1, 8, 8), np.uint8), "it got uint8"),
        (np.zeros((1, 1, 8, 8), np.complex64), "it got complex64"),
        (np.zeros((1, 1, 8, 8), "U1"), "its dtype is '<U1'"),
        (np.array([{}]), "its dtype is '|O'"),
    ],
)
def test_wrong_arrays(array, message, tmp_path):
    np.save(tmp_path / "x.npy", array)
    assert message in refusal("run", DIGITS, "-i", tmp_path / "x.npy")


def test_truncated_array(tmp_path):
    (tmp_path / "x.npy").write_bytes(DIGIT.read_bytes()[:-4])
    assert "x.npy: it is truncated" in refusal("run", DIGITS, "-i", tmp_path / "x.npy")


@pytest.fixture(scope="module")
def image_model():
    return save(lambda x: x + 0, (torch.randn(1, 3, 56, 56),))


@pytest.mark.parametrize(
    ("name", "mode", "size"),
    [("a.png", "RGB", (150, 97)), ("b.PNG", "RGBA", (40, 90)), ("c.png", "L", (64, 64)),
     ("d.JPG", "RGB", (131, 200)), ("e.jpeg", "L", (90, 70)), ("f.png", "P", (80, 100))],
)  # fmt: skip
def test_images_match_torchvision(image_model, name, mode, size, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 4), dtype=np.uint8)
    picture = Image.fromarray(noise if mode == "RGBA" else noise[..., :3]).convert(mode)
    picture.save(tmp_path / name)
    pixels = transforms.ToTensor()(Image.open(tmp_path / name).convert("RGB"))[None]
    for flags, side, mean, std in [
        ((), 64, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        (("--resize", 60, "--crop", 56, "--mean", 0.5, "--std", "1,2,4"), 60, 0.5, [1, 2, 4]),
    ]:
        command("run", image_model, "-i", tmp_path / name, "-o", tmp_path, *flags, **CPU)
        cropped = transforms.CenterCrop(56)(transforms.Resize(side)(pixels))
        expected = transforms.Normalize(mean, std)(cropped)
        assert_matches(np.load(tmp_path / "output_0.npy"), expected)


def test_bad_images(image_model, two_inputs, tmp_path):
    path = tmp_path / "a.png"
    Image.new("RGB", (70, 70)).save(path)
    assert "does not suit the input" in refusal("run", two_inputs, "-i", path, "-i", path)
    assert "smaller than the crop" in refusal("run", image_model, "-i", path, "--resize", 20)
    path.write_bytes(path.read_bytes()[:50])
    assert "damaged PNG" in refusal("run", image_model, "-i", path)


def saved_by(function, *arguments):
    buffer = io.BytesIO()
    function(*arguments, buffer)
    return buffer.getvalue()


def repacked(change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(DIGITS) as old, zipfile.ZipFile(buffer, "w", compression) as new:
        for name in old.namelist():
            new.writestr(f"elsewhere/{name}", change(name, old.read(name)))
    return buffer.getvalue()


def archive_of(*names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            archive.writestr(name, "pt2")
    return buffer.getvalue()


FOREIGN = {
    "PyTorch 2.7 or older": lambda: archive_of("serialized_exported_program.json"),
    "PyTorch 2.8": lambda: archive_of(
        "m/archive_format", "m/models/model.json", "m/data/weights/model.pt"
    ),
    "AOTInductor": lambda: archive_of("m/archive_format", "m/data/aotinductor/model/a.so"),
    "the file is empty": lambda: b"",
    "not a .pt2 archive": lambda: b"hello, world",
    "truncated": lambda: DIGITS.read_bytes()[:-1000],
    "Git LFS pointer": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "NumPy array": DIGIT.read_bytes,
    "state dict": lambda: saved_by(torch.save, torch.nn.Linear(2, 2).state_dict()),
    "TorchScript": lambda: archive_of("m/data.pkl", "m/constants.pkl", "m/code/__torch__.py"),
    "has a model inside it": lambda: archive_of("model.pt2"),
    "gzip": lambda: gzip.compress(DIGITS.read_bytes()),
    "web page": lambda: b"<!DOCTYPE html>",
    "ONNX": lambda: b"\x08\x09\x12\x07pytorch",
    "damaged": lambda: repacked(lambda name, data: data[:-9] if "models/" in name else data),
    "outside its": lambda: repacked(lambda name, data: data[:4] if "/weight_" in name else data),
}


@pytest.mark.parametrize("message", FOREIGN)
def test_foreign_and_damaged_files(message, tmp_path):
    (tmp_path / "m.pt2").write_bytes(FOREIGN[message]())
    text = refusal("run", tmp_path / "m.pt2", "-i", DIGIT)
    assert "m.pt2" in text
    assert message in text


def test_an_output_is_written_whole_or_not_at_all(tmp_path):
    out = tmp_path / "out"
    command("run", DIGITS, "-i", DIGIT, "-o", out, **CPU)
    before = (out / "output_0.npy").read_bytes()
    np.save(tmp_path / "x.npy", np.zeros((100, 1, 8, 8), np.float32))
    script = (
        'trap "" XFSZ; ulimit -f 1; pumice run "$0" -i x.npy -o out'  # as if the disk were full
    )
    done = subprocess.run(["bash", "-c", script, DIGITS], cwd=tmp_path, capture_output=True)
    assert (done.returncode, b"cannot write" in done.stderr) == (2, True)
    assert [path.read_bytes() for path in out.iterdir()] == [before]


def test_an_output_that_is_a_link_stays_one(tmp_path):
    (tmp_path / "real.npy").touch()
    (tmp_path / "output_0.npy").symlink_to("real.npy")
    command("run", DIGITS, "-i", DIGIT, "-o", tmp_path, **CPU)
    assert np.load(tmp_path / "real.npy").shape == (1, 10)


def test_missing_file(tmp_path):
    assert "No such file" in refusal("run", tmp_path / "m.pt2")
    assert "not a file" in refusal("run", tmp_path)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_archive_zipped_again(compression, digit_scores, tmp_path):
    (tmp_path / "renamed.zip").write_bytes(repacked(compression=compression))
    command("run", tmp_path / "renamed.zip", "-i", DIGIT, "-o", tmp_path, **CPU)
    assert_matches(np.load(tmp_path / "output_0.npy"), digit_scores)


def test_all_unknown_ops_are_listed_at_once():
    path = save(
        lambda x: torch.special.airy_ai(x).relu() + torch.linalg.eigvals(x), (torch.randn(3, 3),)
    )
    text = refusal("run", path, "-i", DIGIT)
    assert "aten.special_airy_ai.default" in text
    assert "aten.linalg_eigvals.default" in text
    assert "float32[3, 3]" in text


def test_bad_options():
    assert "model, fp16" in refusal("run", DIGITS, "-i", DIGIT, precision="half")
    assert "android-baseline" in refusal("run", DIGITS, "-i", DIGIT, target="phone")
    assert "--frobnicate" in refusal("run", DIGITS, "--frobnicate")
    assert DEVICE["name"] in command("run", DIGITS, status=3, device="no such card").stderr


def test_devices():
    document = command_json("devices")
    assert document["format_version"] == 1
    keys = {"index", "name", "vendor", "architecture", "type", "driver", "features", "limits"}
    assert all(keys <= set(device) for device in document["devices"])
    assert f"{DEVICE['index']}: {DEVICE['name']}" in command("devices").stdout


def test_a_machine_with_no_driver():
    names = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES", "VK_ADD_DRIVER_FILES")
    environment = os.environ | dict.fromkeys(names, "/nonexistent.json")

    def run(*words):
        return subprocess.run(["pumice", *words], env=environment, capture_output=True, text=True)

    done = run("run", DIGITS, "-i", DIGIT)
    assert (done.returncode, done.stderr.count("\n")) == (0, 1)
    assert "no GPU, so the CPU is used" in done.stderr
    assert run("run", DIGITS, "-i", DIGIT, "--compute-units", "gpu_only").returncode == 3
    assert run("plan", DIGITS, "--target", "nvidia-hopper").stderr == ""
    assert run("devices").returncode == 0
