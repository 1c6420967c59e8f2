"""Tokenizes and fills chat templates as transformers does, but without importing it."""

import datetime
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pumice._core import Error
from pumice.llm._errors import ContextError, failing_as, require_packages

Messages = Sequence[Mapping[str, Any]]

_SAMPLE = " It's 1,234  pumices . 軽石\n\t🌋 "


def _plain(backend: Any, splits_special_tokens: bool) -> Any:
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = splits_special_tokens
    return backend


def describe_tokenizer(original: Any) -> dict[str, Any]:
    """What a tokenizer of transformers knows beyond its tokenizer.json."""
    templates = original.chat_template or {}
    facts = {
        "class": type(original).__name__,
        "templates": templates if isinstance(templates, dict) else {"default": templates},
        "named_tokens": original.special_tokens_map,
        "special_ids": original.all_special_ids,
        "unknown_id": original.unk_token_id,
        "splits_special_tokens": original.split_special_tokens,
        "needs_transformers": True,
    }
    if hasattr(original, "backend_tokenizer"):
        # A class may do some of the work in Python.
        backend = _plain(original.backend_tokenizer, original.split_special_tokens)
        tokens = original.encode(_SAMPLE, verbose=False)
        text = original.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        facts["needs_transformers"] = (backend.encode(_SAMPLE).ids, backend.decode(tokens)) != (
            tokens,
            text,
        )
    return facts


@functools.cache
def _environment() -> Any:
    import jinja2.ext
    import jinja2.sandbox

    class Generation(jinja2.ext.Extension):
        """Marks replies for training, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def refuse(message: str) -> None:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = lambda value, ensure_ascii=False, indent=None, **more: (
        json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **more)
    )
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment


class Tokenizer:
    backend: Any
    """Of the tokenizers package, or None."""

    def __init__(
        self, facts: Mapping[str, Any], backend: Any, load_original: Callable[[], Any]
    ) -> None:
        self.name, self.templates = facts["class"], dict(facts["templates"])
        self.special_ids, self.unknown_id = set(facts["special_ids"]), facts["unknown_id"]
        self._named_tokens = dict(facts["named_tokens"])
        self._needs_transformers, self._load_original = facts["needs_transformers"], load_original
        self.backend = backend and _plain(backend, facts["splits_special_tokens"])
        self._compiled = functools.cache(
            lambda name: _environment().from_string(self.templates[name])
        )

    @classmethod
    def in_folder(cls, path: Path, facts: Mapping[str, Any]) -> "Tokenizer":
        require_packages("a language model", "llm", "jinja2", "tokenizers")
        import tokenizers

        def load_original() -> Any:
            require_packages(f"the tokenizer {facts['class']}", "llm", "transformers")
            from transformers import AutoTokenizer

            with failing_as(f"read the tokenizer in {path}"):
                return AutoTokenizer.from_pretrained(path, trust_remote_code=False)

        file = path / "tokenizer.json"
        has_file = file.exists() or not facts["needs_transformers"]
        return cls(
            facts, tokenizers.Tokenizer.from_file(str(file)) if has_file else None, load_original
        )

    @functools.cached_property
    def original(self) -> Any:
        """That of transformers."""
        return self._load_original()

    def added_tokens(self) -> dict[int, Any]:
        own = self.backend.get_added_tokens_decoder() if self.backend else None
        return dict(self.original.added_tokens_decoder if own is None else own)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        text.encode()  # The library's own error for half a character does not name the cause.
        if self._needs_transformers:
            return [
                *self.original.encode(text, add_special_tokens=add_special_tokens, verbose=False)
            ]
        return [*self.backend.encode(text, add_special_tokens=add_special_tokens).ids]

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        if self._needs_transformers:
            return str(
                self.original.decode(
                    tokens,
                    skip_special_tokens=skip_special_tokens,
                    clean_up_tokenization_spaces=False,
                )
            )
        return str(self.backend.decode(tokens, skip_special_tokens))

    def refuse_far_too_long(self, text: str, most: int) -> None:
        """Only as much of it is tokenized as shows that."""
        length = 16 * most
        while length < len(text):
            if len(self.encode(text[:length])) > 2 * most + 16:
                raise ContextError.of(f"over {2 * most}", most)
            length *= 4

    def render(
        self, messages: Messages, tools: Messages | None = None, for_reply: bool = True
    ) -> str:
        name = "tool_use" if tools and "tool_use" in self.templates else "default"
        if name not in self.templates:
            raise Error(
                f"this model has the chat templates {', '.join(self.templates)}, and no default"
            )
        return str(
            self._compiled(name).render(
                **self._named_tokens,
                messages=list(messages),
                tools=tools,
                documents=None,
                add_generation_prompt=for_reply,
            )
        )
