"""Files are untrusted: each of these is refused by name, in little memory and time."""

import json
import pickle
import subprocess

import numpy as np
import pytest
from hostile import ADD, LEAF, archive, chain, metadata, node, program
from support import CPU, command

import pumice


def nested(depth, wrap, innermost):
    for _ in range(depth):
        innermost = wrap(innermost)
    return innermost


def with_op(target, *arguments, sizes=(2,)):
    return archive(program([node(target, "y", "x", *arguments)], sizes))


def dynamic(text, hint=2):
    return {"as_expr": {"expr_str": text, "hint": {"as_int": hint}}}


def with_size(size):
    return with_op("aten.relu.default", sizes=[size])


def in_tuple(child):
    return {"type": "builtins.tuple", "context": "null", "children_spec": [child]}


REFUSALS = {
    "limit of 100000 ops": lambda: archive(
        program([node("aten.relu.default", "y", "x")] * 100_001)
    ),
    "limit of 128 MiB": lambda: archive(claims={"models/model.json": 129 << 20}),
    "limit of 10000000 values": lambda: archive("[" + "{}," * 6_000_000),
    "deeper than the limit of 256": lambda: archive("[" * 1_000_000),
    "it nests deeper than the limit of 32": lambda: with_op(
        "aten.view.default", {"as_ints": nested(40, lambda x: [x], [])}
    ),
    "results nest deeper": lambda: archive(program([], results=nested(40, in_tuple, LEAF))),
    "inflate beyond the limit": lambda: archive(claims={"data/weights/w": 300 << 20}),
    "data/weights/w is damaged": lambda: archive(claims={"data/weights/w": 1 << 20}),
    "rank 17, above the limit of 16": lambda: with_op("aten.relu.default", sizes=[1] * 17),
    "rank 40 is above the limit": lambda: with_op("aten.view.default", {"as_ints": [2] + [1] * 39}),
    "limit of 64 GiB": lambda: archive(weight=metadata([1 << 40])),
    "larger than the limit": lambda: with_op("aten.relu.default", sizes=[1 << 62, 1 << 62]),
    "impossible shape": lambda: archive(weight=metadata([-5])),
    "reaches outside its 8 bytes": lambda: archive(weight=metadata([2], [2**63 - 1])),
    "reaches outside": lambda: archive(weight=metadata([2], [-1], offset=1)),
    "outside its 8": lambda: archive(weight=metadata([2], [1], offset=2**63 - 1)),
    "where an integer belongs": lambda: archive(weight=metadata([1e300])),
    "more than the limit of 17592186044416 elements": lambda: with_op(
        "aten.repeat.default", {"as_ints": [1 << 30, 1 << 30]}
    ),
    "to stay inside its input": lambda: with_op(
        "aten.as_strided.default", {"as_ints": [2]}, {"as_ints": [1 << 40]}
    ),
    "stay inside its input": lambda: with_op(
        "aten.as_strided.default", {"as_ints": [2]}, {"as_ints": [1]}, {"as_int": -1}
    ),
    "its stride is beyond the limit": lambda: with_op(
        "aten.conv1d.default", "x", {"as_none": True}, {"as_ints": [2**63 - 1]}, sizes=(1, 1, 1)
    ),
    "tensors whose sizes fit together": lambda: archive(
        program(
            [
                node("aten.repeat.default", "more", "x", {"as_ints": [7, 1, 1]}),
                node("aten._adaptive_avg_pool2d_backward.default", "y", "more", "x"),
            ],
            sizes=(2, 2, 2),
        )
    ),
    "nested too deeply": lambda: with_size(dynamic("(" * 100_000)),
    "outside the range": lambda: with_size(dynamic("s0", hint=0)),
    "used before it is defined": lambda: with_op("aten.add.Tensor", "y"),
    "primitive operations": lambda: archive(
        program(chain(20, "aten.tensor_split.sections", {"as_int": 60_000}))
    ),
}


def capped(*words):
    """With 1 GB of address space, and five seconds of processor time."""
    script = 'ulimit -v 1000000 -t 5; exec pumice "$@"'
    return subprocess.run(["bash", "-c", script, "-", *words], capture_output=True, text=True)


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    done = capped("run", REFUSALS[message](), "--compute-units", "cpu_only")
    assert done.returncode == 2, done.stderr
    assert message in done.stderr


def test_the_plain_file_of_these_tests_runs():
    model = pumice.load(archive(data=np.float32([1, 2]).tobytes()), **CPU)
    assert model(np.float32([10, 20])).tolist() == [11, 22]


def test_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (tmp_path / "sprung", "w")

    with pytest.raises(pumice.Error, match="saved as a pickle, which is never loaded"):
        pumice.load(archive(data=pickle.dumps(Trap()), use_pickle=True), **CPU)
    assert not (tmp_path / "sprung").exists()


def test_no_text_from_a_file_reaches_a_shader(tmp_path):
    name = json.dumps("INTRUDER */\n#error\n")
    document = json.loads(json.dumps(ADD).replace('"x"', name).replace('"y"', name[:-1] + 'y"'))
    [op] = document["graph_module"]["graph"]["nodes"]
    op["name"] = "INTRUDER"
    op["metadata"] = {"nn_module_stack": "INTRUDER,INTRUDER,INTRUDER"}
    command("plan", archive(document), "--shaders", tmp_path, target="nvidia-hopper")
    written = [path.read_bytes() for path in tmp_path.iterdir()]
    assert any(b"void main" in text for text in written)
    assert not any(b"INTRUDER" in text for text in written)


def test_a_message_that_is_not_utf8_is_still_an_error():
    with pytest.raises(pumice.Error, match="cannot open caf"):
        pumice.load("caf\udce9.pt2", **CPU)
