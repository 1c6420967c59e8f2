"""A GGUF file as a transformers model whose weights are the file's own blocks."""

import contextlib
import functools
import json
from pathlib import Path
from typing import Any

import transformers

from pumice import _core, _files, _ggml
from pumice._code import digest_of
from pumice.llm._errors import failing_as
from pumice.llm._gguf._config import config_of
from pumice.llm._gguf._reader import Contents, Keys
from pumice.llm._gguf._tokenizer import end_tokens_of, tokenizer_of
from pumice.llm._gguf._weights import model_of
from pumice.llm._settings import Settings


class GgufModel:
    def __init__(self, path: str) -> None:
        self.name = path
        self.revision = self.current_revision()
        self._keys = Keys(path, self._cached_keys())
        self.config = config_of(self._keys)
        self.tokenizer = tokenizer_of(self._keys)

    @functools.cached_property
    def _contents(self) -> Contents:
        return Contents(self.name)

    def _cached_keys(self) -> dict[str, Any]:
        """Reading a large vocabulary from the file takes many seconds."""
        folder, stem = _core.cache_folder("llm"), f"keys-{digest_of(self.name)[:12]}"
        path = folder / f"{stem}-{digest_of(self.revision)[:12]}.json"
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads(path.read_bytes()))
        keys = self._contents.keys()
        _core.prepare_cache_folder("llm")
        for outdated in folder.glob(f"{stem}-*.json"):
            outdated.unlink(missing_ok=True)
        with _files.writing(path, is_cached=True) as file:
            file.write(json.dumps(keys).encode())
        return keys

    def current_revision(self) -> object:
        return _files.revision_of(self.name)

    def settings(self) -> Settings:
        config = transformers.GenerationConfig(eos_token_id=end_tokens_of(self._keys))
        return Settings(config, self.name, self.tokenizer, self.config.vocab_size)

    def module(self, dtype: str) -> Any:
        with failing_as(f"read the weights of {self.name}"):
            model = model_of(self._contents, self._keys.architecture, self.config, dtype)
        del self._contents  # The file is mapped for no longer than the module lasts.
        return model

    def export(self, path: Path, dtype: str, context_length: int) -> None:
        from pumice.llm import _export

        with _ggml.with_stand_ins():
            _export.export(self.module(dtype), path, context_length, is_cached=True)
