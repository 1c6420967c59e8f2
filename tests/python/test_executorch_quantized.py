"""ExecuTorch's files that are quantised, or delegated to XNNPACK.

The scripts of tests/pte wrote them, with what ExecuTorch's runtime gives where it can run them.
"""

import shutil
import struct

import pytest
import torch
from pte_files import FILES, recorded_calls, recorded_steps
from support import BASE_TIER, CPU, FP16, GPU, assert_matches, command_json
from torch.utils._pytree import tree_leaves

import pumice

NAMES = sorted(
    f"{folder}/{path.stem}"
    for folder in ("xnnpack", "quantized")
    for path in (FILES / folder).glob("*.pte")
)
TARGET = {"target": "nvidia-hopper"}


def replay(model, name, tolerance=None):
    for inputs, outputs in recorded_calls(name):
        results = tree_leaves(model(*inputs))
        for result, expected, step in zip(results, outputs, recorded_steps(name), strict=True):
            if not step:
                assert_matches(result, expected, tolerance)
                continue
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
            steps = ((result - expected) / step).abs()
            assert steps.max() < 1.001
            assert steps.mean() < 0.1


def plan_of(name):
    return pumice.plan(FILES / f"{name}.pte", **TARGET).to_dict()


@pytest.mark.parametrize("units", [GPU, CPU], ids=["gpu", "cpu"])
@pytest.mark.parametrize("name", NAMES)
def test_it_matches_within_a_step(name, units):
    model = pumice.load(FILES / f"{name}.pte", **units)
    replay(model, name, 1e-2 if name.endswith("fp16") else None)


@pytest.mark.parametrize("name", ["xnnpack/roundings-int8", "xnnpack/llama-8da4w"])
def test_on_the_base_tier(name):
    replay(pumice.load(FILES / f"{name}.pte", **BASE_TIER), name)


@pytest.mark.parametrize("name", ["xnnpack/convnet-per_channel", "xnnpack/linears-8da4w"])
def test_with_half_precision_products(name):
    model = pumice.load(FILES / f"{name}.pte", **FP16)
    for inputs, outputs in recorded_calls(name):
        assert_matches(tree_leaves(model(*inputs)), outputs, 1e-2)


def test_the_files_have_every_node_that_a_partitioner_makes():
    schema = (FILES.parents[1] / "src/frontends/schemas/xnnpack.fbs").read_text()
    members = schema.partition("union Kind {")[2].partition("}")[0]
    kinds = {member.partition(":")[0].strip() for member in members.split(",")}
    found = {
        kind
        for name in NAMES
        for partition in plan_of(name)["models"][0]["delegation"]["partitions"]
        for kind in partition["ops"]
    }
    assert kinds - found == {"ArgMaxPooling2d"}


def test_channels_last_costs_no_dispatch():
    plans = [plan_of(name)["summary"] for name in ("batches-plain", "xnnpack/convnet-fp32")]
    assert plans[1]["dispatches"] <= plans[0]["dispatches"]
    assert (plans[1]["cpu"], plans[1]["partitions"]) == (0, 1)


def test_it_finds_the_axes_that_vary():
    model = pumice.load(FILES / "xnnpack/convnet-per_channel.pte", **CPU)
    assert model.inputs[0].shape == (-1, 3, -1, -1)
    with pytest.raises(pumice.Error, match="dimension 0 must be between 1 and 4"):
        model(torch.zeros(5, 3, 8, 8))


def test_weights_and_scales_come_from_any_weights_file_beside_it(tmp_path):
    name = "xnnpack/external-8da4w"
    path = shutil.copy(FILES / f"{name}.pte", tmp_path / "model.pte")
    with pytest.raises(pumice.Error, match=r"from a \.ptd file, and none beside it"):
        pumice.load(path, **CPU)
    shutil.copy(FILES / f"{name}.ptd", tmp_path / "foundation.ptd")
    replay(pumice.load(path, **CPU), name)


def test_the_command_checks_it():
    assert command_json("check", FILES / "xnnpack/pictures-per_channel.pte", **GPU)["passed"]


class Table:
    """A FlatBuffers table whose fields can be overwritten, by their places in xnnpack.fbs."""

    def __init__(self, data, pointer):
        self.data = data
        self.start = pointer + self.read("I", pointer)

    def read(self, form, at):
        return struct.unpack_from(f"<{form}", self.data, at)[0]

    def place(self, field):
        offset = self.read("H", self.start - self.read("i", self.start) + 4 + 2 * field)
        assert offset, "the field is absent"
        return self.start + offset

    def set(self, field, form, value):
        struct.pack_into(f"<{form}", self.data, self.place(field), value)

    def table(self, field):
        return Table(self.data, self.place(field))

    def item(self, field, position):
        return Table(self.data, self.table(field).start + 4 + 4 * position)


def node(graph, position):
    return graph.item(1, position)


def value(graph, position):
    return graph.item(2, position).table(1)


# Its graph starts: quantise tensor 0 to tensor 1, then a product with the weight in tensor 2.
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda g: node(g, 0).set(0, "B", 21), "node ArgMaxPooling2d, which is not supported"),
        (lambda g: node(g, 0).set(0, "B", 200), "node kind 200, which is not supported"),
        (lambda g: node(g, 0).table(1).set(1, "I", 99), "has no tensor 99"),
        (lambda g: node(g, 0).table(1).set(1, "I", 0), "sets tensor 0, which is constant or set"),
        (lambda g: value(g, 1).table(0).set(0, "h", 13), "type 13 PackedFloat32"),
        (lambda g: value(g, 1).table(0).set(0, "h", 6), "quantisation of XNNPACK tensor 1"),
        (lambda g: value(g, 1).table(2).set(0, "f", 0.0), "has the scale 0"),
        (lambda g: value(g, 0).set(0, "h", 2), r"float16\[3, 10\] where its call has float32"),
        (lambda g: g.set(3, "I", 9), "does not have the arguments that it is called with"),
        (lambda g: g.item(8, 1).set(1, "Q", 1 << 60), "cut short or damaged: a weight needs"),
        (lambda g: g.item(8, 1).set(1, "Q", 3), "cut short or damaged: a weight needs"),
    ],
)
def test_an_inconsistent_payload_is_refused(change, words):
    data = bytearray((FILES / "xnnpack/linears-int4.pte").read_bytes())
    payload = data.index(b"XH00") - 4
    change(Table(data, payload + struct.unpack_from("<I", data, payload + 10)[0]))
    with pytest.raises(pumice.Error, match=words):
        pumice.load(bytes(data), **CPU)
