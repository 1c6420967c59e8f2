"""Writes the files that a fuzz target starts from: python fuzz/seeds.py NAME FOLDER."""

import importlib
import io
import json
import shutil
import sys
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import Dim


class Stateful(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(3))
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x: Any) -> Any:
        self.total.add_(x[0])
        return x * self.weight


class Nested(torch.nn.Module):  # type: ignore[misc]
    def forward(self, pair: Any, count: int, mode: str) -> Any:
        return {"rows": pair[0].view(-1, 2)[:count], "rest": (pair[1].shape[0], None, mode)}


class Branches(torch.nn.Module):  # type: ignore[misc]
    def forward(self, x: Any) -> Any:
        with torch.no_grad():
            y = x[x > 0].sum()
        return torch.cond(y > 0, torch.sin, lambda x: x + 1, (x,))


class Loop(torch.nn.Module):  # type: ignore[misc]
    def forward(self, x: Any) -> Any:
        return torch.while_loop(lambda x: x < 9, lambda x: (x * 2,), (x,))


def programs() -> list[Any]:
    export, rows = torch.export.export, Dim("rows", max=50)
    stateful = export(Stateful(), (torch.ones(2, 3),))
    sizes = (({0: 2 * rows}, {0: rows + 1}), Dim.DYNAMIC, None)
    return [
        stateful,
        stateful.run_decompositions(),
        export(Nested(), ((torch.ones(8), torch.ones(5)), 2, "fast"), dynamic_shapes=sizes),
        export(Branches(), (torch.ones(3),)),
        export(Loop(), (torch.ones(()),)),
    ]


def write_op_seeds(folder: Path) -> None:
    """Each kind of call in the op suite, as a graph by itself."""
    sys.path.append(str(Path(__file__).parents[1] / "tests/python"))
    for case in importlib.import_module("op_cases").CASES.values():
        saved = io.BytesIO()
        torch.export.save(torch.export.export(case.function.eval(), case.inputs), saved)
        with zipfile.ZipFile(saved) as archive:
            graph = json.loads(archive.read("archive/models/model.json"))["graph_module"]["graph"]
        for node in graph["nodes"]:
            text = json.dumps(node["inputs"])
            tensors = {
                name: {"dtype": meta["dtype"], "sizes": meta["sizes"], "strides": []}
                for name, meta in graph["tensor_values"].items()
                if json.dumps({"name": name}) in text
            }
            alone = {
                "inputs": [{"as_name": name} for name in tensors],
                "nodes": [node | {"metadata": {}}],
                "outputs": [],
                "tensor_values": tensors,
            }
            ranks = "".join(str(len(meta["sizes"])) for meta in tensors.values())
            path = folder / f"{node['target']}-{len(node['inputs'])}-{ranks}.json"
            path.write_text(json.dumps(alone, separators=(",", ":")))


def write_file_seeds(folder: Path) -> None:
    for number, program in enumerate(programs()):
        program.example_inputs = None
        for node in program.graph.nodes:
            node.meta["stack_trace"] = 'File "model.py", line 1'
        saved = io.BytesIO()
        torch.export.save(program, saved)
        with zipfile.ZipFile(saved) as archive:
            document = json.loads(archive.read("archive/models/model.json"))
            (folder / f"{number}.json").write_text(json.dumps(document, separators=(",", ":")))
            if number == 0:
                (folder / "stored.pt2").write_bytes(saved.getvalue())
                with zipfile.ZipFile(folder / "deflated.pt2", "w", zipfile.ZIP_DEFLATED) as again:
                    for name in archive.namelist():
                        again.writestr(name, archive.read(name))
    shutil.copy(Path(__file__).parents[1] / "tests/stored/packed_1.pumice", folder)
    np.save(folder / "rows.npy", np.ones((2, 3), np.float32))
    np.save(folder / "columns.npy", np.ones((2, 3, 2), ">i2", order="F"))
    (folder / "size").write_text("FloorDiv(Mul(Integer(2), Symbol('s1', integer=True)), 3)")
    (folder / "guard").write_text("not (L['x'].size()[0] % 4) == 0 or max(1, a**2 / 1.5) <= 7")


if __name__ == "__main__":
    write = {"lowering": write_op_seeds, "readers": write_file_seeds}.get(sys.argv[1])
    if write:
        write(Path(sys.argv[2]))
