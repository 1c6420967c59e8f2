"""A model before it is loaded: its folder, its tokenizer and its settings."""

import contextlib
import functools
import os
import threading
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from pumice import _core
from pumice._core import Error
from pumice._model import Model, Option, _option_texts
from pumice.llm import _grammar, _source
from pumice.llm._cache import Entry, Recipe
from pumice.llm._chat import ChatEncoder
from pumice.llm._errors import ContextError, failing_as, require_count
from pumice.llm._folder import GENERATING, KINDS, MANIFEST, Folder
from pumice.llm._tokenizer import Messages, Tokenizer
from pumice.llm._tools import ToolFormat

Prompt = str | Messages | Sequence[int]
DTYPES = ("float32", "float16", "bfloat16")
_MOST_SLOTS = 256
_ROUNDING = ("weights", "weight_group_size", "weights_exempt_paths")


class Checkpoint:
    """All of a model but its weights, so that a request can be checked before any long work."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        context_length: int | None = None,
        dtype: str | None = None,
        slots: int | None = None,
        options: Mapping[str, Option] | None = None,
        usual_slots: int = 1,
    ) -> None:
        self.name, self.options = os.fspath(model), dict(options or {})
        texts = _option_texts(self.options)
        _core.check_options(texts)
        if dtype not in (*DTYPES, None):
            raise Error(f"dtype must be one of {', '.join(DTYPES)}; it got {dtype!r}")
        if slots is not None:
            require_count("slots", slots, least=1, most=_MOST_SLOTS)
        is_rounded = texts.get("weights", ["model"]) != ["model"]
        self._rounding = {key: texts[key] for key in _ROUNDING if is_rounded and key in texts}
        recipe = Recipe(
            dtype or DTYPES[0], context_length, int(slots or usual_slots), self._rounding
        )
        self._entry = None
        with failing_as(f"open the model {model}"):
            name = _source.locate(model)
            if os.path.isdir(name) and Path(name, MANIFEST).exists():
                self.folder = Folder.open(Path(name))
                self._refuse_other(dtype, context_length, slots)
            else:
                self._entry = Entry(name, recipe)
                self.folder = self._entry.folder
        manifest = self.folder.manifest
        self.kind: str = manifest["kind"]
        self.context_length: int = manifest["context_length"]
        self.vocabulary: int = manifest["vocabulary"]
        self.settings: dict[str, Any] = manifest["settings"]

    def _refuse_other(self, dtype: str | None, length: int | None, slots: int | None) -> None:
        manifest = self.folder.manifest
        kind = manifest["kind"]
        for key, value, own in [
            ("dtype", dtype, manifest["dtype"]),
            ("context_length", length if kind in GENERATING else None, manifest["context_length"]),
            ("slots", slots if kind == "decoder" else None, self.folder.layout.slots),
        ]:
            if value not in (None, own):
                raise Error(
                    f"{self.name} was packed with the {key} {own}, and cannot have {value}; "
                    "leave that out, or pack the model again"
                )

    def require_kind(self, kinds: Collection[str], user: str) -> None:
        if self.kind not in kinds:
            wanted = KINDS[next(iter(kinds))]
            raise Error(f"{self.name} is {KINDS[self.kind]}, and {user} takes {wanted}")

    def model_file(self) -> Path:
        """The first time, this exports it."""
        if self._entry:
            self._entry.complete()
        if not self.folder.model:
            raise Error(f"{self.name} has a tokenizer but no model; copy it once the model has run")
        return self.folder.model

    def save(self, path: str | os.PathLike[str]) -> None:
        if self._rounding and not self._entry:
            raise Error(f"{self.name} is packed already; to round its weights, save the original")
        self.model_file()
        self.folder.copy_to(path)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        with failing_as(f"open the tokenizer of {self.name}"):
            return Tokenizer.in_folder(self.folder.path, self.folder.manifest["tokenizer"])

    def load(self, **more: Option) -> Model:
        """The model. The tokenizer is read meanwhile, since much of a load uses one processor."""

        def prepare() -> None:
            with contextlib.suppress(Exception):  # Whoever needs it gets the error.
                if self.tokenizer.templates:
                    _ = self._chat

        path = self.model_file()
        (thread := threading.Thread(target=prepare)).start()
        try:
            return Model(path, **{**self.options, **more})
        finally:
            thread.join()

    @functools.cached_property
    def _chat(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer)

    @functools.cached_property
    def tool_format(self) -> ToolFormat:
        return ToolFormat.of(self.tokenizer)

    @functools.cached_property
    def grammar_vocabulary(self) -> Any:
        return _grammar.vocabulary_of(
            self.tokenizer, self.vocabulary, self.settings["eos_token_id"]
        )

    def encode(
        self, prompt: Prompt, chat: bool, tools: Messages | None = None, opening: str = ""
    ) -> tuple[list[int], bool]:
        """Its tokens, and whether they are a chat's, whose reply then begins with `opening`."""
        items: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(prompt, str) and chat and self.tokenizer.templates:
            items = [{"role": "user", "content": prompt}]
        is_list = isinstance(items, list | tuple)
        is_chat = is_list and len(items) > 0 and all(isinstance(item, Mapping) for item in items)
        if is_chat and not self.tokenizer.templates:
            raise Error("this model has no chat template, so it takes plain text, not messages")
        if tools and not is_chat:
            raise Error("tools need a chat, and a model that has a chat template")
        with failing_as("tokenize the prompt"):
            if is_chat:
                if tools or any(m.get("tool_calls") or m.get("role") == "tool" for m in items):
                    items, tools = self.tool_format.adapt(items, tools)
                tokens = self._chat(items, tools, self.context_length)
                tokens += (
                    self.tokenizer.encode(opening, add_special_tokens=False) if opening else []
                )
            elif isinstance(items, str):
                self.tokenizer.refuse_far_too_long(items, self.context_length)
                tokens = self.tokenizer.encode(items)
            elif is_list and all(isinstance(item, Integral) for item in items):
                tokens = [int(item) for item in items]
            else:
                raise Error("a prompt must be text, a list of messages or a list of token ids")

        if not tokens:
            raise Error("the prompt is empty")
        if len(tokens) > self.context_length:
            raise ContextError.of(len(tokens), self.context_length)
        if strays := [token for token in tokens if not 0 <= token < self.vocabulary]:
            raise Error(
                f"the prompt has the token {strays[0]}; the model has 0 to {self.vocabulary - 1}"
            )
        return tokens, is_chat
