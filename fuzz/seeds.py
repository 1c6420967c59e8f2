"""Writes the files that fuzz_readers starts from: python fuzz/seeds.py FOLDER."""

import io
import json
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


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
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
    np.save(folder / "rows.npy", np.ones((2, 3), np.float32))
    np.save(folder / "columns.npy", np.ones((2, 3, 2), ">i2", order="F"))
    (folder / "size").write_text("FloorDiv(Mul(Integer(2), Symbol('s1', integer=True)), 3)")
    (folder / "guard").write_text("not (L['x'].size()[0] % 4) == 0 or max(1, a**2 / 1.5) <= 7")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
