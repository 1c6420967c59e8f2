"""Finds the Core ML models in what the user named."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pumice
from pumice._files import writing

_SUFFIXES = (".mlpackage", ".mlmodelc", ".mlmodel")
_LONGEST_INDEX = 16 << 20


class Source(NamedTuple):
    name: str
    path: Path
    function: str | None = None
    """The only one that is used, where a package serves several methods."""


def find_models(path: Path, scratch: Path) -> list[Source]:
    """The model itself, or each Core ML partition of a .pte, unpacked under `scratch`."""
    if not path.exists():
        raise pumice.Error(f"cannot open {path}: there is no such file or folder")
    if path.suffix in _SUFFIXES:
        return [Source(path.name, path)]
    if path.is_dir():
        raise pumice.Error(f"{path} is not a .pte, .mlpackage or .mlmodelc")

    sources, others = [], set()
    for method in pumice.plan(path, compute_units="cpu_only").to_dict()["models"]:
        if "delegation" not in method:
            raise pumice.Error(f"{path} is a .pt2 archive, not a .pte, .mlpackage or .mlmodelc")
        for number, partition in enumerate(method["delegation"]["partitions"]):
            if partition["backend"] != "CoreMLBackend":
                others.add(partition["backend"])
                continue
            name = f"{method['name']}, partition {number}"
            try:
                model = _unpack(partition, scratch)
            except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
                raise pumice.Error(f"{path}: {name} is damaged: {error}") from error
            sources.append(Source(name, model, partition["function"]))
    if not sources:
        found = f" (its partitions are for {', '.join(sorted(others))})" if others else ""
        raise pumice.Error(f"{path} has no Core ML partitions{found}. `pumice plan` describes it")
    return sources


def _unpack(partition: dict[str, Any], scratch: Path) -> Path:
    """A payload is a folder: its files end to end, then a JSON index with its bytes reversed."""
    start, size = partition["offset"], partition["bytes"]
    folder = scratch / f"{Path(partition['file']).name} {start}"
    if not folder.exists():
        with open(partition["file"], "rb") as file:

            def read(offset: int, length: int) -> bytes:
                file.seek(start + offset)
                return file.read(length)

            tail = read(max(size - _LONGEST_INDEX, 0), min(size, _LONGEST_INDEX))
            index, _ = json.JSONDecoder().raw_decode(tail[::-1].decode(errors="replace"))
            unused = size
            for path, region in _files_under(dict(enumerate(index["nodes"])), -1, folder):
                offset, length = region["offset"], region["size"]
                unused -= length
                if min(offset, length, unused) < 0 or offset + length > size:
                    raise ValueError(f"{path.name!r} lies outside it")
                path.parent.mkdir(parents=True, exist_ok=True)
                with writing(path) as unpacked:
                    unpacked.write(read(offset, length))
    for suffix in _SUFFIXES:
        if (folder / f"model{suffix}").exists():
            return folder / f"model{suffix}"
    raise ValueError("it holds no model")


def _files_under(nodes: dict[int, Any], position: int, path: Path) -> Iterator[tuple[Path, Any]]:
    """Each node is taken out as it is visited, so that a cycle is an error. The root is last."""
    node = nodes.pop(position if position >= 0 else len(nodes) - 1)
    if node["kind"] == 0:
        yield path, node["dataRegion"]
        return
    for name, child in node["children"].items():
        if name in ("", "..") or Path(name).name != name or child < 0:
            raise ValueError(f"{name!r} is not a file's name")
        yield from _files_under(nodes, child, path / name)
