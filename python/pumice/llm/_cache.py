"""Finds a model's packed folder in the cache, and makes what is missing or out of date."""

import contextlib
import functools
import importlib.metadata
import logging
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pumice import _core
from pumice._code import digest_of
from pumice._core import Error
from pumice.llm import _source
from pumice.llm._errors import failing_as, require_packages
from pumice.llm._folder import FORMAT_VERSION, GENERATING, KINDS, Folder

if TYPE_CHECKING:
    from pumice.llm._packing import Packer

DEFAULT_CONTEXT_LENGTH = 2048
# Raise it when an exported graph, its self-check or the rounding of its weights changes.
_EXPORT_VERSION = 3
_LIBRARIES = ("gguf", "sentence-transformers", "torch", "transformers")

_log = logging.getLogger("pumice.llm")


class Recipe(NamedTuple):
    """All that decides a folder's contents, besides the model."""

    dtype: str
    context_length: int | None
    slots: int
    rounding: dict[str, list[str]]
    """The options of `pumice.pack`."""

    def for_kind(self, kind: str) -> "Recipe":
        """Without what makes no difference to it."""
        return self._replace(
            context_length=self.context_length if kind in GENERATING else None,
            slots=self.slots if kind == "decoder" else 1,
        )


def _installed() -> dict[str, str]:
    releases = {}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            releases[name] = importlib.metadata.version(name)
    return releases


class Entry:
    """The tokenizer and the settings come first, so a request is checked before any long work."""

    def __init__(self, name: str, recipe: Recipe) -> None:
        self._name, self._recipe = name, recipe
        self._revision = _source.revision_of_weights(name)
        self._texts = _source.revision_of_texts(name)
        found = self._find()
        is_current = found and found.manifest["source"]["texts"] == self._texts
        self.folder = found if found and is_current else self._describe(found)

    @functools.cached_property
    def _packer(self) -> "Packer":
        require_packages("the first run of a model", "llm", "torch", "transformers")
        _log.info("opening %s with PyTorch, which later runs do without", self._name)
        from pumice.llm._packing import Packer

        return Packer(self._name, self._recipe)

    def _stem(self, kind: str) -> str:
        label = re.sub(r"[^\w.-]", "_", Path(self._name).name)[:48]
        return f"{label}-{digest_of(self._name, self._recipe.for_kind(kind))[:12]}"

    def _siblings(self, *kinds: str) -> set[Path]:
        stems = {*map(self._stem, kinds)}
        return {path for stem in stems for path in _core.cache_folder("llm").glob(f"{stem}-*")}

    def _find(self) -> Folder | None:
        """It still serves once the libraries, or the download that it came from, are removed."""
        installed = _installed()
        for path in sorted(self._siblings(*KINDS)):
            with contextlib.suppress(Error, KeyError):
                folder = Folder.open(path)
                source = folder.manifest["source"]
                if (
                    path.name.startswith(self._stem(folder.manifest["kind"]))
                    and source["release"] == [_core.__version__, _EXPORT_VERSION]
                    and self._revision in (source["weights"], None)
                    and all(installed.get(k, v) == v for k, v in source["libraries"].items())
                    and (folder.model or self._revision)
                ):
                    return folder
        return None

    def _describe(self, found: Folder | None) -> Folder:
        """A language model's export outlasts a change to its tokenizer or its settings."""
        packer = self._packer
        if not os.path.exists(self._name):  # Opening it has fetched the latest commit.
            self._revision = _source.revision_of_weights(self._name)
        source: dict[str, Any] = {
            "release": [_core.__version__, _EXPORT_VERSION],
            "libraries": _installed(),
            "weights": self._revision,
        }
        manifest = {"format_version": FORMAT_VERSION, "files": {}, **packer.describe()}
        stem = self._stem(manifest["kind"])
        path = _core.cache_folder("llm") / f"{stem}-{digest_of(source)[:12]}"
        folder = Folder(path, manifest | {"source": source | {"texts": self._texts}})
        if found and found.model and found.path == path and manifest["kind"] in GENERATING:
            packer.adopt_exports(found, folder)
        with _writing():
            _core.prepare_cache_folder("llm")
            path.mkdir(mode=0o700, exist_ok=True)
            packer.save_tokenizer(folder)
            folder.commit()
        return folder

    def complete(self) -> None:
        """Exports the model into the folder, unless it is there."""
        if self.folder.model:
            return
        packer, path = self._packer, self.folder.path
        _log.info("exporting %s, once, to %s", self._name, path)
        with failing_as(f"export {self._name}"), _writing():
            packer.export(self.folder)
            if _source.revision_of_weights(self._name) != self._revision:
                shutil.rmtree(path)
                raise Error(f"{self._name} changed while it was being read; try again")
            self.folder.commit()
        del self._packer
        for outdated in self._siblings(self.folder.manifest["kind"]) - {path}:
            shutil.rmtree(outdated, ignore_errors=True)


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        folder = _core.cache_folder("llm")
        raise Error(f"cannot write to {folder} (PUMICE_CACHE_DIR moves it): {error}") from error
