"""A model as transformers saves it, and the exported file that is cached for it."""

import functools
import importlib.metadata
import json
import logging
import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from numbers import Integral
from pathlib import Path
from typing import Any

from pumice import _core
from pumice._code import digest_of
from pumice._core import Error
from pumice.llm._chat import ChatEncoder
from pumice.llm._errors import failing_as, require_count
from pumice.llm._settings import Settings

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
DTYPES = ("float32", "float16", "bfloat16")
DEFAULT_CONTEXT_LENGTH = 2048
# Part of each cached file's name. Raise it when the exported graph or its self-check changes.
_FORMAT_VERSION = 2

_log = logging.getLogger("pumice.llm")


def _transformers() -> Any:
    """Imported late, since that takes seconds which `--help` should not."""
    if missing := [name for name in ("torch", "transformers") if not find_spec(name)]:
        raise Error(f"pumice.llm needs {' and '.join(missing)}: install pumice[llm]")
    import transformers

    return transformers


def fitting_context_length(config: Any, wanted: int | None) -> int:
    config = config.get_text_config()
    most: int | None = getattr(config, "max_position_embeddings", None)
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


def _digest(*facts: object) -> str:
    return digest_of(*facts)[:12]


class Checkpoint:
    """All of a model but its weights, so that a request can be checked before any long work."""

    def __init__(
        self, model: str | os.PathLike[str], context_length: int | None, dtype: str
    ) -> None:
        transformers = _transformers()
        if dtype not in DTYPES:
            raise Error(f"dtype must be one of {', '.join(DTYPES)}; it got {dtype!r}")
        self._dtype = dtype
        self._name = os.path.expanduser(model)
        if os.path.isfile(self._name):
            raise Error(f"{model} is a file; accepted are a model's folder or Hugging Face name")
        if os.path.isdir(self._name):
            self._name = os.path.realpath(self._name)
            if not os.path.exists(os.path.join(self._name, "config.json")):
                raise Error(f"{model} has no config.json; `save_pretrained` writes such a folder")
        elif not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", self._name):
            raise Error(f"there is no folder {model}")

        with failing_as(f"open the model {model}"):
            self._revision = self._current_revision()
            self._config = self._open(transformers.AutoConfig)
            if self._config.is_encoder_decoder:
                raise Error(f"{model} has an encoder; accepted are decoder-only language models")
            self.tokenizer = self._open(transformers.AutoTokenizer)
            # Without its files, transformers makes up a tokenizer of special tokens alone.
            if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
                raise Error(f"{model} has no tokenizer; save one into the same folder")
            self._vocabulary = self._config.get_text_config().vocab_size
            self.settings = Settings(self._name, self.tokenizer, self._vocabulary)
        self.end_tokens = self.settings.end_tokens
        self.context_length = fitting_context_length(self._config, context_length)

    def _open(self, kind: Any, **settings: Any) -> Any:
        return kind.from_pretrained(self._name, trust_remote_code=False, **settings)

    @functools.cached_property
    def _chat(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer)

    def encode(self, prompt: Prompt, chat: bool) -> tuple[list[int], bool]:
        """The tokens of `prompt`, and whether they end where a reply begins."""
        items: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(prompt, str) and chat and self.tokenizer.chat_template:
            items = [{"role": "user", "content": prompt}]
        is_list = isinstance(items, list | tuple)
        is_chat = is_list and len(items) > 0 and all(isinstance(item, Mapping) for item in items)
        if is_chat and not self.tokenizer.chat_template:
            raise Error("this model has no chat template, so it takes plain text, not messages")
        with failing_as("tokenize the prompt"):
            if is_chat:
                tokens = self._chat(items)
            elif isinstance(items, str):
                tokens = self.tokenizer.encode(items, verbose=False)
            elif is_list and all(isinstance(item, Integral) for item in items):
                tokens = [int(item) for item in items]
            else:
                raise Error("a prompt must be text, a list of messages or a list of token ids")

        if not tokens:
            raise Error("the prompt is empty")
        if len(tokens) > self.context_length:
            raise Error(
                f"the prompt has {len(tokens)} tokens, but the cache holds {self.context_length}; "
                "shorten it, or raise the context length"
            )
        if strays := [token for token in tokens if not 0 <= token < self._vocabulary]:
            raise Error(
                f"the prompt has the token {strays[0]}; the model has 0 to {self._vocabulary - 1}"
            )
        return tokens, is_chat

    def _export(self, path: Path) -> None:
        from pumice.llm import _export

        with failing_as(f"read the weights of {self._name}"):
            model, report = self._open(
                _transformers().AutoModelForCausalLM, dtype=self._dtype, output_loading_info=True
            )
        if missing := sorted(report["missing_keys"]):  # They would be filled at random.
            raise Error(f"{self._name} lacks weights that a language model needs: {missing[0]}")
        _export.export(model, path, self.context_length, is_cached=True)

    def cached_export(self) -> Path:
        label = re.sub(r"[^\w.-]", "_", Path(self._name).name)[:48]
        stem = f"{label}-{self._dtype}-{self.context_length}-{_digest(self._name)}"
        folder, revision = _core.cache_folder("llm"), self._revision
        releases = [importlib.metadata.version(name) for name in ("torch", "transformers")]
        path = folder / f"{stem}-{_digest(_FORMAT_VERSION, releases, revision)}.pt2"
        if not zipfile.is_zipfile(path):
            _log.info("exporting %s, once, to %s", self._name, path)
            with failing_as(f"write to {folder} (PUMICE_CACHE_DIR moves it)"):
                _core.prepare_cache_folder("llm")
                self._export(path)
                if self._current_revision() != revision:
                    path.unlink()
                    raise Error(f"{self._name} changed while it was being read; try again")
                for outdated in {*folder.glob(f"{stem}-*.pt2")} - {path}:
                    outdated.unlink(missing_ok=True)
        return path

    def _current_revision(self) -> object:
        """Something that changes whenever the weights or the configuration do."""
        if not os.path.isdir(self._name):
            # The path names the commit.
            return _transformers().utils.cached_file(self._name, "config.json")
        folder = Path(self._name)
        patterns = ("config.json", "adapter_config.json", "*.safetensors", "*.bin", "*.index.json")
        files = {file for pattern in patterns for file in folder.glob(pattern)}
        if chosen := json.loads((folder / "config.json").read_bytes()).get("transformers_weights"):
            files.add(folder / chosen)
        for index in [f for f in files if re.search(r"\.(safetensors|bin)\.index\.json$", f.name)]:
            shards = json.loads(index.read_bytes())["weight_map"].values()
            files |= {place / shard for shard in shards for place in (folder, index.parent)}
        facts = {file: file.stat() for file in sorted(files) if file.is_file()}
        # Unlike the other two, the inode and its change time cannot be set back.
        return [(f, s.st_size, s.st_mtime_ns, s.st_ino, s.st_ctime_ns) for f, s in facts.items()]
