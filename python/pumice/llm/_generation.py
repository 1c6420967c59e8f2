"""The token loop."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pumice._core import Error
from pumice._model import Model, Option
from pumice.llm._checkpoint import Checkpoint, Prompt
from pumice.llm._errors import require_count
from pumice.llm._sampling import Sampler

# A long prompt is read in pieces, so that activations and masks do not grow with it.
_PREFILL_TOKENS = 512
DEFAULT_NEW_TOKENS = 256


class Request:
    """What to generate, checked."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        prompt: Prompt,
        max_new_tokens: int,
        chat: bool,
        sampler: Sampler,
    ) -> None:
        require_count("max_new_tokens", max_new_tokens, least=0)
        self.tokens, self.is_reply = checkpoint.encode(prompt, chat)
        self.max_new_tokens = max_new_tokens
        self.choose = checkpoint.settings.chooser(self.tokens, max_new_tokens, sampler)


class _TextDecoder:
    """Tokens to text as they come. A token's text depends on those before it, and a character
    can span several."""

    def __init__(self, tokenizer: Any, before: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._before = list(before)
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self.rest()
        if not text or text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._before, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        return self._decode(self._before + self._pending)[len(self._decode(self._before)) :]

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text


class Generation(Iterator[str]):
    """Pieces of text, generated as they are asked for. The attributes tell of those so far."""

    text: str
    tokens: list[int]
    """The new tokens, with the one that ends the text."""
    prompt_tokens: list[int]
    stop_reason: str | None
    """One of "end", "max_new_tokens", "context_length" or "max_time", once it has stopped."""
    prompt_seconds: float
    """The time to the first token."""

    def __init__(self, owner: "LanguageModel", request: Request) -> None:
        self.text, self.tokens, self.prompt_tokens = "", [], request.tokens
        self.stop_reason = None
        self.prompt_seconds = self._decode_seconds = 0.0
        self._owner = owner
        self._pieces = self._generate(request)
        self._was_interrupted = False

    @property
    def tokens_per_second(self) -> float:
        """For the tokens after the first, sampling included; 0 if there are none."""
        return (len(self.tokens) - 1) / self._decode_seconds if self._decode_seconds else 0.0

    def __next__(self) -> str:
        if self._was_interrupted:  # It would otherwise seem to have reached its end.
            raise Error("this generation was cut short by an error or interrupt; start another")
        self._was_interrupted = True
        piece = next(filter(None, self._pieces), "")
        self.text += piece
        self._was_interrupted = False
        if not piece:
            raise StopIteration
        return piece

    def _generate(self, request: Request) -> Iterator[str]:
        checkpoint = self._owner._checkpoint
        decoder = _TextDecoder(checkpoint.tokenizer, [] if request.is_reply else request.tokens)
        unread, position, stop_reason = request.tokens, 0, "max_new_tokens"
        seconds = checkpoint.settings.max_time
        for _ in range(request.max_new_tokens):
            if position == checkpoint.context_length:
                stop_reason = "context_length"
                break
            start = time.perf_counter()
            token = self._owner._read(request, unread, position, request.choose)
            if self.tokens:
                self._decode_seconds += time.perf_counter() - start
            else:
                self.prompt_seconds = time.perf_counter() - start
            self.tokens.append(token)
            if token in checkpoint.end_tokens:
                stop_reason = "end"
                break
            yield decoder.add(token)
            if request.choose.is_at_stop_string():
                stop_reason = "end"
                break
            if seconds is not None and self.prompt_seconds + self._decode_seconds > seconds:
                stop_reason = "max_time"
                break
            unread, position = [token], position + len(unread)
        self.stop_reason = stop_reason
        yield decoder.rest()


class LanguageModel:
    """A decoder and its tokenizer. `pumice.llm.load` makes one."""

    path: Path
    """The exported file."""
    model: Model
    """That file, loaded: `model(input_ids, cache_position)` gives the next token's logits."""
    tokenizer: Any
    context_length: int

    def __init__(self, checkpoint: Checkpoint, options: dict[str, Option]) -> None:
        self._checkpoint = checkpoint
        self.tokenizer, self.context_length = checkpoint.tokenizer, checkpoint.context_length
        self.path = checkpoint.cached_export()
        self.model = Model(self.path, **options)
        self._lock = threading.Lock()
        self._reader: object = None
        self._needs_reset = False
        # So that the kernels for one token are compiled by now. Any text overwrites this position.
        self._read(None, [0], 0, lambda _: 0)

    def stream(
        self,
        prompt: Prompt,
        *,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        chat: bool = True,
    ) -> Generation:
        """Generates the text that follows `prompt`, piece by piece.

        Args:
            prompt: text, a list of `{"role": ..., "content": ...}` messages, or token ids.
                In a chat, a special token that a message spells out stays text.
            temperature: 0 is greedy. Default: 1 if `top_k` or `top_p` is given, and otherwise 0.
            top_k: draw from this many of the likeliest tokens. Default: the model's own, if any.
            top_p: draw from the fewest tokens whose probabilities add up to this. Likewise.
            seed: makes the draws repeatable.
            chat: whether text goes into the chat template, if the model has one.

        Raises:
            Error: a setting is bad, or the prompt is longer than the cache.
        """
        sampler = Sampler(temperature, top_k, top_p, seed)
        return Generation(self, Request(self._checkpoint, prompt, max_new_tokens, chat, sampler))

    def generate(self, prompt: Prompt, **settings: Any) -> str:
        """All the text that `stream` gives for the same arguments."""
        return "".join(self.stream(prompt, **settings))

    def _read(
        self,
        reader: object,
        tokens: list[int],
        position: int,
        choose: Callable[[NDArray[np.float32]], int],
    ) -> int:
        """Puts `tokens` in the cache from `position` on, and chooses the next from its logits.

        What lies further on in the cache is masked, so a new text needs no reset, unless a step
        did not finish: that may have left NaN, which no mask hides.
        """
        with self._lock:
            if position > 0 and reader is not self._reader:
                raise Error("a later generation has taken the cache; a model runs one at a time")
            self._reader = reader
            if self._needs_reset:
                self.model.reset()
            self._needs_reset = True
            for start in range(0, len(tokens), _PREFILL_TOKENS):
                piece = np.array([tokens[start : start + _PREFILL_TOKENS]], np.int64)
                first = position + start
                logits = self.model(piece, np.arange(first, first + piece.size, dtype=np.int64))
            token = choose(logits[0, -1])
            self._needs_reset = False
        return token
