"""The command reads an image as Pillow and torchvision would, or refuses, and makes up no score."""

import functools
import io
import re
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageOps, PngImagePlugin
from sklearn.datasets import load_digits
from support import CPU, EXAMPLES, GPU, assert_matches, command, new_path, randomize, save
from torch import nn
from torchvision.transforms.v2 import functional as vision

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
WIDTH, HEIGHT = 21, 13


@functools.cache
def identity(*shape, dtype=torch.float32, is_dynamic=False):
    sizes = ({2: torch.export.Dim("h", max=32), 3: torch.export.Dim("w", max=32)},)
    example = torch.zeros(shape, dtype=dtype)
    return save(torch.clone, (example,), dynamic_shapes=sizes if is_dynamic else None)


def noise(mode="RGB", size=(WIDTH, HEIGHT)):
    pixels = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 4), dtype=np.uint8)
    picture = Image.fromarray(pixels)
    return (picture if "A" in mode else picture.convert("RGB")).convert(mode)


def encoded(picture, format="PNG", **options):
    buffer = io.BytesIO()
    picture.save(buffer, format, **options)
    return buffer.getvalue()


def file_of(data, suffix=".image"):
    path = new_path(suffix)
    path.write_bytes(data)
    return path


def fed(model, data, *flags):
    """What the model is given for a file, and the notes."""
    path = file_of(data)
    done = command("run", model, "-i", path, "-o", path.parent / "out", *flags, **CPU)
    return np.load(path.parent / "out" / "output_0.npy"), done.stderr


def refusal(*arguments):
    done = command(*arguments, status=2, **CPU)
    assert done.stdout == ""
    return done.stderr


def assert_read_as_pillow(data):
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    expected = np.asarray(upright)
    pixels, notes = fed(identity(*expected.shape, dtype=torch.uint8), data)
    np.testing.assert_array_equal(pixels, expected)
    return notes


# Decoding


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png(colour, depth, before=b"", after=b"", is_interlaced=False):
    """Of random bytes, in forms that Pillow reads but does not write."""
    random, samples = np.random.default_rng(0), {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[colour]
    passes = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2),
              (0, 1, 1, 2)]  # fmt: skip
    rows = [
        b"\0" + random.bytes((len(range(x, WIDTH, dx)) * samples * depth + 7) // 8)
        for x, y, dx, dy in (passes if is_interlaced else [(0, 0, 1, 1)])
        for _ in range(y, HEIGHT, dy)
    ]
    header = struct.pack(">IIBBBBB", WIDTH, HEIGHT, depth, colour, 0, 0, is_interlaced)
    palette = (
        chunk(b"PLTE", random.bytes(3 << depth)) + chunk(b"tRNS", b"\0\x80") if colour == 3 else b""
    )
    pixels = chunk(b"IDAT", zlib.compress(b"".join(rows)))
    start = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header)
    return start + before + palette + pixels + after + chunk(b"IEND", b"")


LINEAR = chunk(b"gAMA", struct.pack(">I", 100_000))
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
COLOUR_CHUNKS = [
    b"",
    LINEAR,
    chunk(b"gAMA", struct.pack(">I", 55_556))
    + chunk(b"cHRM", struct.pack(">8I", 34570, 35850, 73470, 26530, 15960, 84040, 3660, 10)),
    chunk(b"sRGB", b"\0"),
    chunk(b"iCCP", b"name\0\0" + zlib.compress(PROFILE)) + LINEAR,
]


@pytest.mark.filterwarnings("ignore:Palette images with Transparency")
@pytest.mark.parametrize(
    ("colour", "depth"),
    [(0, 1), (0, 2), (0, 4), (0, 8), (2, 8), (2, 16), (3, 1), (3, 2), (3, 4), (3, 8), (4, 8),
     (4, 16), (6, 8), (6, 16)],
)  # fmt: skip
def test_each_kind_of_png_has_pillows_pixels(colour, depth):
    for index, chunks in enumerate(COLOUR_CHUNKS):
        notes = assert_read_as_pillow(png(colour, depth, chunks, is_interlaced=index % 2))
        assert len(notes.splitlines()) == 1


def test_16_bit_grey_keeps_its_range_and_precision():
    data = png(0, 16, LINEAR)
    expected = torch.tensor(np.asarray(Image.open(io.BytesIO(data))) / 65535).float()
    assert_matches(fed(identity(1, HEIGHT, WIDTH), data)[0], expected[None], 1e-6)


def inserted(data, marker, extra):
    return data.replace(marker, extra + marker, 1)


JPEG = encoded(noise(), "JPEG", quality=95)
PROGRESSIVE = encoded(noise(), "JPEG", progressive=True)
PADDED = inserted(JPEG, b"\xff\xdb", b"\0\0\0")
ADOBE = b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\x07"
JPEGS = {
    "plain": JPEG,
    "progressive": PROGRESSIVE,
    "grey": encoded(noise("L"), "JPEG"),
    "not subsampled": encoded(noise(), "JPEG", subsampling=0, icc_profile=PROFILE),
    "stored as RGB": encoded(noise(), "JPEG", keep_rgb=True),
    "padding before a marker": PADDED,
    "padding before the end": JPEG[:-2] + bytes(40) + JPEG[-2:],
    "data after the end": JPEG + b"a film",
    "JFIF 2.01": JPEG.replace(b"JFIF\0\1", b"JFIF\0\2"),
    "unknown Adobe transform": JPEG[:2] + ADOBE + JPEG[20:],
    "zeros in the scan's header": JPEG.replace(b"\x03\x11\0\x3f\0", b"\x03\x11\0\0\0"),
}


@pytest.mark.parametrize("name", JPEGS)
def test_each_kind_of_jpeg_has_pillows_pixels(name):
    assert (JPEGS[name] == JPEG) == (name == "plain")
    assert_read_as_pillow(JPEGS[name])


def exif(orientation, order="<"):
    tags = Image.Exif()
    tags.endian = order
    tags.update({0x10F: "a maker", 0x112: orientation})
    return tags.tobytes()


def with_text(key, text):
    info = PngImagePlugin.PngInfo()
    info.add_itxt(key, text, zip=True)
    return encoded(noise(), pnginfo=info)


ORIENTED = {
    "JPEG": lambda n: encoded(noise(), "JPEG", exif=exif(n)),
    "JPEG, big-endian": lambda n: encoded(noise(), "JPEG", exif=exif(n, ">")),
    "JPEG, XMP": lambda n: encoded(noise(), "JPEG", xmp=b'<a tiff:Orientation="%d"/>' % n),
    "JPEG, both": lambda n: encoded(noise(), "JPEG", exif=exif(n), xmp=b'tiff:Orientation="3"'),
    "PNG": lambda n: encoded(noise(), exif=exif(n)),
    "PNG, after the pixels": lambda n: png(2, 8, after=chunk(b"eXIf", exif(n)[6:])),
    "PNG, XMP": lambda n: with_text("XML:com.adobe.xmp", f"<tiff:Orientation>{n}</"),
    "PNG, as text": lambda n: with_text("Raw profile type exif", f"\nexif\n 52\n{exif(n).hex()}\n"),
}


@pytest.mark.parametrize("name", ORIENTED)
def test_an_image_is_turned_upright(name):
    for orientation in range(10):
        notes = assert_read_as_pillow(ORIENTED[name](orientation))
        assert (f"EXIF orientation {orientation}" in notes) == (2 <= orientation <= 8)


@pytest.mark.filterwarnings("ignore:.*EXIF")
def test_exif_that_points_outside_itself_is_passed_over():
    assert_read_as_pillow(encoded(noise(), "JPEG", exif=b"Exif\0\0II*\0\xf0\xff\xff\xff"))


UNREADABLE = {
    **{f"the {name} format.*Convert it": lambda name=name: encoded(noise(), name)
       for name in ["WebP", "GIF", "BMP", "TIFF", "PPM"]},
    "the AVIF format.*Convert it": lambda: b"\0\0\0\x18ftypavif\0\0\0\0mif1miaf",
    "the HEIC format.*Convert it": lambda: b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
    "CMYK JPEG.*Convert it": lambda: encoded(noise("CMYK"), "JPEG"),
    "JPEG.*Premature end": lambda: JPEG[:-60],
    "JPEG .*Premature end": lambda: PADDED[:-60],  # after a harmless warning
    "JPEG t.*Premature end": lambda: PROGRESSIVE[: PROGRESSIVE.rindex(b"\xff\xc4")],
    "premature end of data segment": lambda: JPEG[:-60] + JPEG[-2:],
    "JPEG that cannot be read": lambda: JPEG[:30],
    "damaged PNG: it is truncated": lambda: png(2, 8)[:-60],
    "damaged PNG: IDAT": lambda: png(2, 8)[:100] + b"\0\0" + png(2, 8)[102:],
}  # fmt: skip


@pytest.mark.parametrize("message", UNREADABLE)
def test_what_cannot_be_read_is_named(message):
    said = refusal("run", identity(1, 3, 8, 8), "-i", file_of(UNREADABLE[message]()))
    assert re.search(rf"model\.image: .*{message}", said), said


# Sizes and normalising

HALVES = [0.5], [0.25]
# The input's shape, the image's size, flags; then the shorter side, the crop, and mean and std.
PREPARED = [
    ((1, 3, 16, 16), (16, 16), "", None, None, IMAGENET),
    ((1, 3, 16, 24), (24, 16), "", None, None, IMAGENET),
    ((1, 1, 16, 16), (16, 16), "", None, None, None),
    ((1, 16, 16), (16, 16), "--mean 0.5 --std 0.25", None, None, HALVES),
    ((1, 1, 16, 16), (16, 16), "--mean 0.5", None, None, ([0.5], [1])),
    ((1, 16, 16, 3), (16, 16), "--mean 0 --std 1", None, None, ([0], [1])),
    ((1, 3, 16, 16), (16, 16), "--crop 16", None, None, IMAGENET),
    ((1, 3, 16, 16), (16, 16), "--resize 20", 20, (16, 16), IMAGENET),
    ((1, 3, 16, 16), (30, 16), "", 18, (16, 16), IMAGENET),
    ((1, 1, 16, 16), (40, 50), "", 18, (16, 16), None),
    ((1, 3, 16, 64), (128, 32), "", 18, (16, 64), IMAGENET),
    ((1, 3, 16, 24), (16, 24), "", 27, (16, 24), IMAGENET),
    ("dynamic", (21, 30), "", None, None, IMAGENET),
    ("dynamic", (21, 30), "--crop 14", 16, (14, 14), IMAGENET),
    ("dynamic", (21, 40), "", 18, (16, 16), IMAGENET),
]


@pytest.mark.parametrize(("shape", "size", "flags", "side", "crop", "normal"), PREPARED, ids=str)
def test_an_image_is_prepared_as_the_note_says(shape, size, flags, side, crop, normal):
    model = identity(1, 3, 16, 16, is_dynamic=True) if shape == "dynamic" else identity(*shape)
    is_grey, picture = shape[-3] == 1, noise(size=size)
    expected = vision.pil_to_tensor(picture.convert("L" if is_grey else "RGB")) / 255
    if side:
        expected = vision.center_crop(vision.resize(expected, side), crop)
    if normal:
        expected = vision.normalize(expected, *normal)
    expected = expected.permute(1, 2, 0) if shape[-1] == 3 else expected
    given, notes = fed(model, encoded(picture), *flags.split())
    assert_matches(given, expected if len(shape) == 3 else expected[None])
    steps = {"resized": side, "cropped": crop, "kept": not side, "grey": is_grey}
    for words, applies in {**steps, "mean": normal, "0.485": normal is IMAGENET}.items():
        assert (words in notes.partition(".image: ")[2]) == bool(applies), notes


def test_the_shipped_model_reads_its_own_images():
    module = torch.export.load(EXAMPLES / "digits.pt2").module()
    for image in load_digits().images[:10]:
        picture = Image.fromarray((image * 255 / 16).round().astype(np.uint8))
        expected = module(vision.pil_to_tensor(picture)[None] / 255).detach()
        assert_matches(fed(EXAMPLES / "digits.pt2", encoded(picture))[0], expected)


COMMANDS = {
    "run": [],
    "check": [],
    "profile": ["--seconds", 0],
    "tune": ["--budget", 0],
    "bench": ["--seconds", 0, "--processes", 1],
}
FLAGS = [("--mean", 0), ("--std", 1), ("--resize", 8), ("--crop", 8)]


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_notes_an_image_and_refuses_flags_without_one(name):
    run = functools.partial(command, name, EXAMPLES / "digits.pt2", *COMMANDS[name], **GPU)
    notes = run("-i", file_of(encoded(noise("L", (8, 8))))).stderr
    assert notes.count("kept at 8 by 8, as grey from 0 to 1\n") == 1
    for flag in FLAGS:
        said = run("-i", EXAMPLES / "digit.npy", *flag, status=2).stderr
        assert f"{flag[0]} is for a JPEG or PNG" in said
    if name != "run":  # The others make inputs up.
        assert "--mean is for a JPEG or PNG" in run("--mean", 0, status=2).stderr


@pytest.mark.parametrize(
    ("dtype", "flags", "message"),
    [
        (torch.uint8, "--mean 0.5", "--mean is for a floating-point input"),
        (torch.uint8, "--std 0.5", "--std is for a floating-point input"),
        (torch.float32, "--mean 1,2,3", "--mean takes 1 value for this model; it got 3"),
        (torch.float32, "--mean nan", "--mean takes finite numbers"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(dtype, flags, message):
    model = identity(1, 1, 8, 8, dtype=dtype)
    assert message in refusal("run", model, "-i", file_of(JPEG), *flags.split())


# Labels


class Head(nn.Module):
    def __init__(self, ending, classes):
        super().__init__()
        self.layer, self.ending = nn.Linear(4, classes), ending

    def forward(self, x):
        return self.ending(self.layer(x))


def as_it_is(y):
    return y


def softmax(y):
    return y.softmax(-1)


def cosines(y):
    return nn.functional.normalize(y) @ torch.eye(7)


# What follows a linear layer, and how its result becomes probabilities, if it does.
HEADS = {
    "logits": (as_it_is, softmax),
    "scaled, pooled logits": (lambda y: (y / 2 + 1).relu().mean(0), softmax),
    "softmax": (softmax, as_it_is),
    "softmax by hand": (lambda y: y.exp() / y.exp().sum(-1, keepdim=True), as_it_is),
    "softmax, sliced": (lambda y: y.softmax(-1)[:, 1:], as_it_is),
    "ensemble": (lambda y: (y.softmax(-1) + (2 * y).softmax(-1)) / 2, as_it_is),
    "sigmoid": (torch.sigmoid, as_it_is),
    "sigmoid in place, reshaped": (lambda y: y.sigmoid_()[:1].flatten().double(), as_it_is),
    "sigmoid, pooled": (lambda y: y.sigmoid().mean(0), as_it_is),
    "sigmoid, second of two": (lambda y: (y.sum(), y.sigmoid().amax(0)), as_it_is),
    "one sigmoid": (lambda y: y[:, :1].sigmoid(), as_it_is),
    "log_softmax": (lambda y: y.log_softmax(-1), torch.exp),
    "log_softmax, sliced": (lambda y: y.log_softmax(-1)[:, 1:], torch.exp),
    "log_sigmoid": (nn.functional.logsigmoid, torch.exp),
    "log of a sigmoid": (lambda y: y.sigmoid().log(), torch.exp),
    "one score": (lambda y: y[:, :1], None),
    "tanh": (torch.tanh, None),
    "sigmoid by hand": (lambda y: 1 / (1 + (-y).exp()), None),
    "a rating": (lambda y: 5 * y.sigmoid(), None),
    "similarities": (lambda y: (z := nn.functional.normalize(y)) @ z.T, None),
    "cosines": (cosines, None),
    "cosines with a temperature": (lambda y: 10 * cosines(y), softmax),
    "counts": (lambda y: (y > 0).sum(0), None),
    "NaN": (lambda y: y + torch.tensor([0, torch.nan, 0, 0, 0, 0, 0]), None),
}


@pytest.mark.parametrize(
    ("name", "decompose"),
    [*((name, False) for name in HEADS), ("logits", True), ("log_softmax, sliced", True)],
)
def test_a_percentage_is_the_models_own_probability(name, decompose):
    ending, to_probabilities = HEADS[name]
    module, x = randomize(Head(ending, 7)), 2 * torch.randn(2, 4)
    with torch.no_grad():
        scores = module(x)
    scores = torch.atleast_2d(scores[-1] if isinstance(scores, tuple) else scores)
    labels = file_of("".join(f"{i}é\n" for i in range(scores.shape[-1])).encode())
    np.save(inputs := new_path(".npy"), x)
    model = save(module, (x,), decompose=decompose)
    done = command("run", model, "-i", inputs, "--labels", labels, **CPU)

    lines = [line.split() for line in done.stdout.splitlines() if not line.startswith("row")]
    order = scores.sort(descending=True, stable=True).indices[:, :5]
    assert [label for _, label in lines] == [f"{i}é" for i in order.flatten()]
    assert {text.endswith("%") for text, _ in lines} == {to_probabilities is not None}
    expected = (100 * to_probabilities(scores) if to_probabilities else scores).gather(1, order)
    shown = [float(text.rstrip("%")) for text, _ in lines]
    np.testing.assert_allclose(shown, expected.flatten(), atol=0.051 if to_probabilities else 1e-3)
    assert ("softmax" in done.stderr) == (to_probabilities is softmax)


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "shift-jis"])
def test_labels_in_another_encoding_are_refused(encoding):
    labels = file_of("".join(f"{i}°\n" for i in range(10)).encode(encoding))
    arguments = EXAMPLES / "digits.pt2", "-i", EXAMPLES / "digit.npy", "--labels", labels
    assert "not UTF-8 text, at line 1" in refusal("run", *arguments)
