"""Model files that PyTorch would never write."""

import json
import zipfile

from support import new_path

LEAF = {"type": None, "context": None, "children_spec": []}


def tensor(name):
    return {"as_tensor": {"name": name}}


def metadata(sizes, strides=None, offset=0):
    return {
        "dtype": 7,
        "sizes": [size if isinstance(size, dict) else {"as_int": size} for size in sizes],
        "strides": [{"as_int": stride} for stride in strides or [0] * len(sizes)],
        "storage_offset": {"as_int": offset},
    }


def node(target, result, *arguments):
    inputs = [{"name": "", "arg": tensor(a) if isinstance(a, str) else a} for a in arguments]
    outputs = [tensor(result)]
    return {"target": f"torch.ops.{target}", "inputs": inputs, "outputs": outputs, "metadata": {}}


def chain(count, target, *arguments):
    """From x to y, by the same op again and again."""
    names = ["x", *map(str, range(count - 1)), "y"]
    return [node(target, names[i + 1], names[i], *arguments) for i in range(count)]


def program(nodes, sizes=(2,), results=LEAF):
    """It takes x, has the weight w and gives y."""

    def tuple_of(*children, kind="builtins.tuple"):
        return {"type": kind, "context": "[]", "children_spec": children}

    arguments = tuple_of(tuple_of(LEAF), tuple_of(kind="builtins.dict"))
    call = {"in_spec": json.dumps([1, arguments]), "out_spec": json.dumps([1, results])}
    inputs = [
        {"parameter": {"arg": {"name": "w"}, "parameter_name": "w"}},
        {"user_input": {"arg": tensor("x")}},
    ]
    module = {
        "graph": {
            "inputs": [tensor("w"), tensor("x")],
            "nodes": nodes,
            "outputs": [tensor("y")],
            "tensor_values": {"x": metadata(sizes, [1] * len(sizes))},
        },
        "signature": {
            "input_specs": inputs,
            "output_specs": [{"user_output": {"arg": tensor("y")}}],
        },
        "module_call_graph": [{"signature": call}],
    }
    return {"schema_version": {"major": 8}, "graph_module": module, "range_constraints": {}}


ADD = program([node("aten.add.Tensor", "y", "x", "w")])


def archive(document=ADD, weight=None, data=bytes(8), claims=None, **entry):
    """`claims` are sizes that the list of entries gives in place of the true ones."""
    path = new_path()
    weight = weight or metadata([2], [1])
    config = {"w": {"path_name": "w", "use_pickle": False, "tensor_meta": weight, **entry}}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        file.writestr("archive_format", "pt2")
        file.writestr("byteorder", "little")
        text = document if isinstance(document, str) else json.dumps(document)
        file.writestr("models/model.json", text)
        file.writestr("data/weights/model_weights_config.json", json.dumps({"config": config}))
        file.writestr("data/constants/model_constants_config.json", '{"config": {}}')
        file.writestr("data/weights/w", data)
        for name, size in (claims or {}).items():
            file.getinfo(name).file_size = size
    return path
