"""A saved language model, and the exported file that is cached for it."""

import functools
import importlib.metadata
import logging
import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pumice import _core
from pumice._code import digest_of
from pumice._core import Error
from pumice.llm._chat import ChatEncoder
from pumice.llm._errors import failing_as, require_count

if TYPE_CHECKING:
    from pumice.llm._gguf import GgufModel
    from pumice.llm._pretrained import PretrainedModel

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
DTYPES = ("float32", "float16", "bfloat16")
DEFAULT_CONTEXT_LENGTH = 2048
# Part of each cached file's name. Raise it when the exported graph or its self-check changes.
_FORMAT_VERSION = 2

_log = logging.getLogger("pumice.llm")


def _require(*packages: str) -> None:
    if missing := [name for name in packages if not find_spec(name)]:
        raise Error(f"pumice.llm needs {' and '.join(missing)}: install pumice[llm]")


def _open(model: str | os.PathLike[str]) -> "PretrainedModel | GgufModel":
    """Its modules are imported late, since that takes seconds which `--help` should not."""
    _require("torch", "transformers")
    name = os.path.expanduser(model)
    if os.path.isfile(name):
        with open(name, "rb") as file:
            if file.read(4) != b"GGUF":
                raise Error(
                    f"{model} is a file, and no GGUF file; "
                    "accepted are those, a model's folder or a Hugging Face name"
                )
        _require("gguf")
        from pumice.llm._gguf import GgufModel

        return GgufModel(os.path.realpath(name))
    if os.path.isdir(name):
        name = os.path.realpath(name)
        if not os.path.exists(os.path.join(name, "config.json")):
            remedy = "`save_pretrained` writes such a folder"
            if files := sorted(Path(name).glob("*.gguf")):
                remedy = f"name one of its files, such as {files[0].name}"
            raise Error(f"{model} has no config.json; {remedy}")
    elif name.lower().endswith(".gguf"):
        raise Error(f"there is no file {model}")
    elif not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise Error(f"there is no folder {model}")
    from pumice.llm._pretrained import PretrainedModel

    return PretrainedModel(name)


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
        if dtype not in DTYPES:
            raise Error(f"dtype must be one of {', '.join(DTYPES)}; it got {dtype!r}")
        self._dtype = dtype
        with failing_as(f"open the model {model}"):
            self._saved = _open(model)
            self.settings = self._saved.settings()
        self._name, self.tokenizer = self._saved.name, self._saved.tokenizer
        self._vocabulary = self._saved.config.get_text_config().vocab_size
        self.end_tokens = self.settings.end_tokens
        self.context_length = fitting_context_length(self._saved.config, context_length)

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

    def cached_export(self) -> Path:
        label = re.sub(r"[^\w.-]", "_", Path(self._name).name)[:48]
        stem = f"{label}-{self._dtype}-{self.context_length}-{_digest(self._name)}"
        folder, revision = _core.cache_folder("llm"), self._saved.revision
        releases = [importlib.metadata.version(name) for name in ("torch", "transformers")]
        path = folder / f"{stem}-{_digest(_FORMAT_VERSION, releases, revision)}.pt2"
        if not zipfile.is_zipfile(path):
            _log.info("exporting %s, once, to %s", self._name, path)
            with failing_as(f"write to {folder} (PUMICE_CACHE_DIR moves it)"):
                _core.prepare_cache_folder("llm")
                self._saved.export(path, self._dtype, self.context_length)
                if self._saved.current_revision() != revision:
                    path.unlink()
                    raise Error(f"{self._name} changed while it was being read; try again")
                for outdated in {*folder.glob(f"{stem}-*.pt2")} - {path}:
                    outdated.unlink(missing_ok=True)
        return path
