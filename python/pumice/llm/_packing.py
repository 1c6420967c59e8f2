"""Fills a packed folder from a model of any kind."""

import contextlib
import logging
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from pumice import _core, _files, _saving
from pumice._core import Error
from pumice._model import _warn_of_notes
from pumice.llm._cache import DEFAULT_CONTEXT_LENGTH, Recipe
from pumice.llm._errors import require_count, require_packages
from pumice.llm._export import trace_decoder
from pumice.llm._export._encoder_decoder import trace_encoder_decoder
from pumice.llm._export._sampler import trace_sampler
from pumice.llm._folder import EXPORTED, GENERATING, PACKED, SAMPLER, Folder, Layout
from pumice.llm._pretrained import PretrainedModel
from pumice.llm._tokenizer import describe_tokenizer

_log = logging.getLogger("pumice.llm")


def fitting_context_length(config: Any, wanted: int | None) -> int:
    config = config.get_text_config()
    most: int | None = getattr(
        config, "max_position_embeddings", getattr(config, "max_seq_len", None)
    )
    rotary = getattr(config, "rope_parameters", None) or {}
    # There is one set of parameters, or one for each type of layer. Beyond LongRoPE's first length,
    # what is cached would have to change.
    most = min(
        (
            own["original_max_position_embeddings"]
            for own in (rotary, *rotary.values())
            if isinstance(own, dict) and own.get("rope_type") == "longrope"
        ),
        default=most,
    )
    if wanted is None:
        return min(most or DEFAULT_CONTEXT_LENGTH, DEFAULT_CONTEXT_LENGTH)
    require_count("context_length", wanted, least=2)
    if most and wanted > most:
        raise Error(f"context_length is {wanted}, but this model has only {most} positions")
    return int(wanted)


class Packer:
    def __init__(self, name: str, recipe: Recipe) -> None:
        self._recipe = recipe
        self._saved: Any
        if os.path.isfile(name):
            require_packages("a GGUF file", "llm", "gguf")
            from pumice.llm._gguf import GgufModel

            self._saved = GgufModel(name)
        else:
            self._saved = PretrainedModel(name)
        if self._saved.kind == "embedding":
            require_packages("an embedding model", "serve", "sentence_transformers")
            from pumice.llm._export._embedder import SentenceModel

            self._saved = SentenceModel(name, recipe.dtype)

    def describe(self) -> dict[str, Any]:
        """The manifest, but for what exporting adds."""
        saved, wanted = self._saved, self._recipe.context_length
        if saved.kind == "speech":
            length = saved.config.max_target_positions
        elif saved.kind == "embedding":
            length = saved.context_length
        else:
            length = fitting_context_length(saved.config, wanted)
        return {
            "kind": saved.kind,
            "dtype": self._recipe.dtype,
            "context_length": length,
            "vocabulary": saved.config.get_text_config(decoder=True).vocab_size,
            "tokenizer": describe_tokenizer(saved.tokenizer),
            "settings": saved.settings(),
        }

    def save_tokenizer(self, folder: Folder) -> None:
        with tempfile.TemporaryDirectory(prefix="pumice-") as scratch:
            self._saved.tokenizer.save_pretrained(scratch, save_jinja_files=False)
            for path in Path(scratch).iterdir():
                with path.open("rb") as old, folder.writing(path.name) as new:
                    shutil.copyfileobj(old, new)

    @staticmethod
    def adopt_exports(older: Folder, folder: Folder) -> None:
        folder.manifest["layout"] = older.layout._asdict()
        for name in older.manifest["files"].keys() & {EXPORTED, PACKED, SAMPLER}:
            folder.include(name)

    def export(self, folder: Folder) -> None:
        programs, layout = self._trace(folder.manifest)
        folder.manifest["layout"] = layout._asdict()
        # Packing also leaves out the empty caches.
        if self._recipe.rounding or layout.slots > 1 or len(programs) > 1:
            with _files.scratch(folder.path) as file:
                _saving.save_methods(programs, file)
                del programs
                _log.info("packing the weights")
                source = _files.source_of(file, EXPORTED)
                _core.pack(source, self._recipe.rounding, folder.path / PACKED, True)
            _warn_of_notes()
            folder.include(PACKED)
        else:
            with folder.writing(EXPORTED) as file:
                _saving.save_methods(programs, file)
        if folder.manifest["kind"] in GENERATING:
            with folder.writing(SAMPLER) as file:
                _saving.save_methods(
                    trace_sampler(folder.manifest["vocabulary"], layout.slots), file
                )

    def _trace(self, manifest: dict[str, Any]) -> tuple[dict[str, Any], Layout]:
        kind, length = manifest["kind"], manifest["context_length"]
        if kind == "embedding":
            return {"model": self._saved.trace()}, Layout()
        with contextlib.ExitStack() as stack:
            if os.path.isfile(self._saved.name):
                from pumice._ggml import with_stand_ins

                stack.enter_context(with_stand_ins())
            module = self._saved.module(self._recipe.dtype)
            _log.info("tracing %s", type(module).__name__)
            if kind == "decoder":
                program, layout = trace_decoder(module, length, self._recipe.slots, with_rings=True)
                return {"model": program}, layout
            features = None
            if kind == "speech":
                features = len(manifest["settings"]["mel_filters"]), manifest["settings"]["frames"]
            return trace_encoder_decoder(module, length, features), Layout()
