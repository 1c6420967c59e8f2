"""A packed folder: all that a model needs to run without PyTorch. docs/llm.md lays it out."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from pumice import _files
from pumice._core import Error
from pumice.llm._errors import failing_as

MANIFEST = "pumice.json"
EXPORTED, PACKED, SAMPLER = "model.pt2", "model.pumice", "sampler.pt2"
KINDS = {
    "decoder": "a language model",
    "encoder_decoder": "a language model",
    "speech": "a speech model",
    "embedding": "an embedding model",
}
GENERATING = ("decoder", "encoder_decoder")
FORMAT_VERSION = 1
_FIELDS = {
    "kind": str, "dtype": str, "context_length": int, "vocabulary": int, "tokenizer": dict,
    "settings": dict, "files": dict,
}  # fmt: skip


class Layout(NamedTuple):
    """Of a decoder's cache."""

    slots: int = 1
    """How many texts it holds."""
    spare: int = 0
    """If not 0, a layer with a window keeps that and this many tokens more. A call then reads at
    most so many, and a text can be taken back by as many."""


class Folder:
    """Its manifest is written last, and gives the size of each file that belongs to it."""

    def __init__(self, path: Path, manifest: dict[str, Any]) -> None:
        self.path, self.manifest = path, manifest

    @classmethod
    def open(cls, path: Path) -> "Folder":
        with failing_as(f"read {path / MANIFEST}"):
            manifest = json.loads((path / MANIFEST).read_bytes())
            if manifest["format_version"] > FORMAT_VERSION:
                raise Error(f"{path} was packed by a later release of Pumice")
            for field, kind in _FIELDS.items():
                if not isinstance(manifest.get(field), kind):
                    raise ValueError(f"its {field} is missing or damaged")
            if (
                manifest["kind"] not in KINDS
                or min(manifest["context_length"], manifest["vocabulary"]) < 1
            ):
                raise ValueError("its kind or its sizes are damaged")
            for name, size in manifest["files"].items():
                if Path(name).name != name:
                    raise ValueError(f"it names {name!r:.80}, which is outside its folder")
                if not (path / name).is_file() or (path / name).stat().st_size != size:
                    raise Error(f"{path / name} is missing, cut short or changed; copy it again")
            folder = cls(path, manifest)
            if (
                not all(type(n) is int and 0 <= n <= 1 << 16 for n in folder.layout)
                or not folder.layout.slots
            ):
                raise ValueError("its layout is damaged")
        return folder

    @property
    def layout(self) -> Layout:
        return Layout(**self.manifest.get("layout", {}))

    @property
    def model(self) -> Path | None:
        """A cached folder has none while only its tokenizer has been needed."""
        names = [name for name in (PACKED, EXPORTED) if name in self.manifest["files"]]
        return self.path / names[0] if names else None

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        with _files.writing(self.path / name, is_cached=True) as file:
            yield file
        self.include(name)

    def include(self, name: str) -> None:
        self.manifest["files"][name] = (self.path / name).stat().st_size

    def commit(self, is_cached: bool = True) -> None:
        with _files.writing(self.path / MANIFEST, is_cached) as file:
            file.write(json.dumps(self.manifest).encode())

    def copy_to(self, target: str | os.PathLike[str]) -> None:
        path = Path(target).expanduser()
        with failing_as(f"save to {target}"):
            path.mkdir(parents=True, exist_ok=True)
            if any(path.iterdir()):
                raise Error(f"{target} is not empty; name a new folder, or remove that one")
            with contextlib.ExitStack() as undo:
                for name in self.manifest["files"]:
                    undo.callback((path / name).unlink, missing_ok=True)
                    with (self.path / name).open("rb") as old, _files.writing(path / name) as new:
                        shutil.copyfileobj(old, new)
                manifest = {key: item for key, item in self.manifest.items() if key != "source"}
                Folder(path, manifest).commit(is_cached=False)
                undo.pop_all()
