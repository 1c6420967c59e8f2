"""Messages to tokens, so that only the template can begin or end a turn."""

import contextlib
import datetime
import functools
import itertools
import json
import secrets
import uuid
from collections.abc import Mapping
from numbers import Number
from typing import Any

from pumice._core import Error
from pumice.llm._tokenizer import Messages, Tokenizer

# Some templates build a token from each role's name, so it shows only when they are rendered.
_SAMPLE_ROLES = [
    ("system", "user"),
    ("user", "assistant", "user"),
    ("user", "assistant", "tool"),
    ("developer", "user"),
]
THOUGHT = "<think>", "</think>"


class ChatEncoder:
    """`apply_chat_template`, except that a control token that comes from a message is text.

    The template is rendered a second time, with stand-ins for the messages' characters that could
    begin or end such a token. Those found then are the template's own, however it joins, trims or
    rewrites the messages.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._controls = self._control_tokens()

    def __call__(
        self, messages: Messages, tools: Messages | None = None, most: int | None = None
    ) -> list[int]:
        parts = [tools, *messages]
        text = self._render(parts)
        if most:
            self._tokenizer.refuse_far_too_long(text, most)
        tokens = self._encode(text)
        apart = [tools, *map(_with_thought_apart, messages)]
        if apart != parts and self._render(apart) == text:  # The template writes those tags itself.
            parts = apart
        stand_ins = self._stand_ins(text + json.dumps(parts, ensure_ascii=False, default=str))
        disguised = [_disguise(part, str.maketrans(stand_ins)) for part in parts]
        safe_text = self._render(disguised)
        own = self._controls_in(safe_text)
        if self._controls_in(text) == own:
            return tokens

        if _restore(safe_text, stand_ins) != text:
            # The template reads some tags, as when it drops the <think> of an earlier reply.
            for index, part in enumerate(parts):
                trial = [*disguised[:index], part, *disguised[index + 1 :]]
                if (
                    trial != disguised
                    and self._controls_in(trial_text := self._render(trial)) == own
                ):
                    disguised, safe_text = trial, trial_text
        return self._plain.encode(_restore(self._plain.respell(safe_text), stand_ins))

    @functools.cached_property
    def _plain(self) -> "_PlainTokenizer":
        return _PlainTokenizer(self._tokenizer, self._controls)

    def _render(self, parts: list[Any]) -> str:
        return self._tokenizer.render(parts[1:], parts[0])

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _control_tokens(self) -> dict[int, str]:
        """The special tokens, and the other added ones that the template writes or looks for."""
        import jinja2

        pieces = itertools.chain(*map(jinja2.Environment().lex, self._tokenizer.templates.values()))
        written = [piece for _, kind, piece in pieces if kind in ("data", "string")]
        for roles in _SAMPLE_ROLES:
            with contextlib.suppress(jinja2.TemplateError, TypeError):  # It has no such role.
                written.append(self._tokenizer.render([{"role": r, "content": "x"} for r in roles]))
        template, named = "\0".join(written), self._tokenizer.special_ids
        return {
            id: token.content
            for id, token in self._tokenizer.added_tokens().items()
            # Line breaks and words are in the vocabulary for everybody.
            if (text := token.content.strip())
            and (token.special or id in named or (text in template and not text.isalnum()))
        }

    def _controls_in(self, text: str) -> tuple[list[int], int]:
        """Any rare character may be the unknown token, which so counts only where spelled out."""
        unknown = self._tokenizer.unknown_id
        known = [id for id in self._encode(text) if id in self._controls and id != unknown]
        return known, text.count(self._controls[unknown]) if unknown in self._controls else 0

    def _stand_ins(self, text: str) -> dict[str, str]:
        ends = {token.strip()[end] for token in self._controls.values() for end in (0, -1)}
        backend = self._tokenizer.backend
        normalize = backend.normalizer.normalize_str if backend and backend.normalizer else str
        used = set(text)
        risky = sorted(c for c in used if c in ends or not ends.isdisjoint(normalize(c)))
        # From Braille on. `repr` would escape what is not printable.
        printable = filter(str.isprintable, map(chr, itertools.count(0x2801)))
        spare = (c for c in printable if c not in used and json.dumps(c)[1:-1] not in text)
        return dict(zip(risky, spare, strict=False))


def _with_thought_apart(message: Mapping[str, Any]) -> Mapping[str, Any]:
    content = message.get("content")
    if message.get("role") != "assistant" or not isinstance(content, str):
        return message
    thought, end, answer = content.partition(THOUGHT[1])
    thought = thought.removeprefix(THOUGHT[0]).strip("\n")
    return (
        {**message, "reasoning_content": thought, "content": answer.lstrip("\n")}
        if end
        else message
    )


def _disguise(value: Any, table: dict[int, str], is_name: bool = False) -> Any:
    """Names that a template branches on, such as "content" and "user", are left as they are."""
    if isinstance(value, str):
        return value if is_name and value.isidentifier() else value.translate(table)
    if isinstance(value, Mapping):
        return {
            _disguise(key, table, True): _disguise(item, table, key in ("role", "type"))
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = [_disguise(item, table) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if value is None or isinstance(value, Number | datetime.date | datetime.time | uuid.UUID):
        return value
    raise Error(f"a message holds text, numbers, lists and dicts; it got {type(value).__name__}")


def _restore(text: str, stand_ins: dict[str, str]) -> str:
    for character, stand_in in stand_ins.items():
        escaped = json.dumps(stand_in)[1:-1], json.dumps(character)[1:-1]  # by `tojson`
        text = text.replace(stand_in, character).replace(*escaped)
    return text


class _PlainTokenizer:
    """A copy of a tokenizer in which the control tokens have secret spellings.

    The whole text is still tokenized at once, so spaces beside a token are treated as ever.
    """

    def __init__(self, tokenizer: Tokenizer, controls: dict[int, str]) -> None:
        if not tokenizer.backend:
            raise Error(
                f"a message spells a special token, which {tokenizer.name} cannot keep "
                "as text; remove it, or use a tokenizer that has a tokenizer.json"
            )
        self._tokenizer, self._controls = tokenizer, controls
        secret = secrets.randbits(128)
        self._spellings = {id: f"<{secret}.{id}>" for id in controls}
        saved = json.loads(tokenizer.backend.to_str())
        for token in saved["added_tokens"]:
            token["content"] = self._spellings.get(token["id"], token["content"])
        self._copy = tokenizer.backend.from_str(json.dumps(saved))
        # Added tokens are numbered anew as they load.
        self._added = {self._copy.token_to_id(t["content"]): t["id"] for t in saved["added_tokens"]}

    def respell(self, text: str) -> str:
        """`text`, with the secret spelling of each control token that the original finds."""
        found = self._tokenizer.backend.encode(text, add_special_tokens=False)
        pieces, done = [], 0
        for id, (start, end) in zip(found.ids, found.offsets, strict=True):
            if id in self._controls and (at := text.find(self._controls[id], start, end)) >= 0:
                pieces += [text[done:at], self._spellings[id]]
                done = at + len(self._controls[id])
        return "".join(pieces) + text[done:]

    def encode(self, text: str) -> list[int]:
        tokens = []
        for id in self._copy.encode(text, add_special_tokens=False).ids:
            if id in self._added:
                tokens.append(self._added[id])
            elif id in self._controls and id != self._tokenizer.unknown_id:
                # It is an ordinary piece too, as in SentencePiece's vocabularies.
                letters = self._controls[id]
                tokens += [piece.id for c in letters for piece in self._copy.model.tokenize(c)]
            else:
                tokens.append(id)
        return tokens
