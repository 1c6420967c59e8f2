"""Holds a text to a grammar, through llguidance."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pumice._core import Error
from pumice.llm._errors import failing_as, require_packages
from pumice.llm._tokenizer import Tokenizer

# Given the choice, a small model writes white space without end.
_FORM = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_FORM |= {"coerce_one_of": True}  # as pydantic writes a union with a tag


def json_rule(schema: Mapping[str, Any]) -> str:
    """The right side of a rule in llguidance's Lark."""
    if not isinstance(schema, Mapping):
        raise Error(f"a JSON schema must be a dict; it got {type(schema).__name__}")
    return f"%json {json.dumps({**schema, 'x-guidance': _FORM})}"


def vocabulary_of(tokenizer: Tokenizer, size: int, end_tokens: list[int]) -> Any:
    require_packages("a JSON schema", "serve", "llguidance")
    import llguidance

    if not tokenizer.backend or not end_tokens:
        raise Error("a JSON schema needs a model that has a tokenizer.json and an end token")
    size = max(size, tokenizer.backend.get_vocab_size())
    with failing_as("prepare this model's tokenizer for a JSON schema"):
        return llguidance.LLTokenizer(tokenizer.backend.to_str(), size, eos_token=end_tokens)


class Grammar:
    """Where one text stands in it."""

    def __init__(self, lark: str, vocabulary: Any, size: int) -> None:
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        self._matcher = llguidance.LLMatcher(vocabulary, lark, log_level=0, limits=limits)
        self._words = -(-size // 32)
        self._check()

    def allowed(self) -> NDArray[np.int32]:
        bits = self._matcher.compute_bitmask()
        self._check()
        return np.frombuffer(bits, np.int32, self._words)

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().splitlines()[0]
            raise Error(f"cannot follow the JSON schema: {reason:.300}")
