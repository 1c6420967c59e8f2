"""One text that is being generated: what was asked for, and how far it has come."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pumice._core import Error
from pumice.llm._checkpoint import Checkpoint, Prompt
from pumice.llm._edits import Edits, Rules
from pumice.llm._errors import failing_as, require_count
from pumice.llm._grammar import Grammar, json_rule
from pumice.llm._sampling import Sampler
from pumice.llm._text import Cutter, TextDecoder, last_token_completes
from pumice.llm._tokenizer import Messages
from pumice.llm._tools import CallReader, ToolCall, functions_of

DEFAULT_NEW_TOKENS = 256
_MOST_STOPS, _LONGEST_STOP = 64, 1024
_FILTERS = ("top_k", "top_p", "min_p")


def _stop_strings(stop: str | Sequence[str] | None) -> list[str]:
    strings = [stop] if isinstance(stop, str) else list(stop or ())
    if len(strings) > _MOST_STOPS or not all(
        isinstance(s, str) and 0 < len(s) <= _LONGEST_STOP for s in strings
    ):
        raise Error(f"stop must be up to {_MOST_STOPS} strings of 1 to {_LONGEST_STOP} characters")
    return strings


class Request:
    """What to generate, checked. `LanguageModel.stream` describes the settings."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        prompt: Prompt,
        *,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        chat: bool = True,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        json_schema: Mapping[str, Any] | None = None,
        tools: Messages | None = None,
        must_call: bool | str = False,
        **choosing: Any,
    ) -> None:
        require_count("max_new_tokens", max_new_tokens, least=0)
        self.checkpoint, self.max_new_tokens = checkpoint, max_new_tokens
        self.stop = _stop_strings(None if must_call else stop)  # which would cut the call
        given = {key: value for key, value in choosing.items() if value is not None}
        own = {
            key: value for key, value in checkpoint.settings.items() if (key, value) != ("top_k", 0)
        }
        temperature = float(any(key in given for key in _FILTERS))
        self.settings: dict[str, Any] = {**own, "temperature": temperature, **given}
        self.sampler = Sampler(self.settings, seed)

        functions = functions_of(tools or ())
        if must_call and not (must_call in functions if isinstance(must_call, str) else functions):
            wanted = "any" if must_call is True else must_call
            raise Error(f"a call is required, but the tools lack {wanted}")
        opening = checkpoint.tool_format.opening if must_call else ""
        self.prompt, is_chat = checkpoint.encode(prompt, chat, tools or None, opening)
        has_encoder = checkpoint.kind == "encoder_decoder"
        self.is_reply = is_chat or has_encoder
        with failing_as("apply the settings for generating"):
            self.source = self.prompt if has_encoder else None
            self.start = [self.settings["first_token"]] if has_encoder else self.prompt
            self.rules = Rules(
                self.settings, checkpoint.vocabulary, self.prompt, len(self.start), max_new_tokens
            )

        self.calls = self.grammar = lark = None
        if must_call:
            allowed = {name: functions[name] for name in functions if must_call in (name, True)}
            lark = checkpoint.tool_format.grammar(allowed)
        elif json_schema is not None:
            lark = f"start: {json_rule(json_schema)}"
        if lark:
            self.grammar = Grammar(lark, checkpoint.grammar_vocabulary, checkpoint.vocabulary)
        if functions:
            before = checkpoint.tokenizer.decode(self.prompt[-8:])
            self.calls = CallReader(checkpoint.tool_format, {*functions}, bool(must_call), before)


class Generation(Iterator[str]):
    """Pieces of text, generated as they are asked for. The attributes tell of those so far."""

    text: str
    tokens: list[int]
    """The new tokens, with the one that ends the text."""
    prompt_tokens: list[int]
    reused_tokens: int
    """How many of those were in the cache already."""
    tool_calls: list[ToolCall]
    """Once it has stopped."""
    stop_reason: str | None
    """Once it has stopped: "end", "stop", "max_new_tokens", "context_length", "max_time",
    "closed" or "error"."""
    error: Error | None
    prompt_seconds: float
    """The time to the first token."""

    def __init__(self, request: Request, step: Callable[[list["Generation"]], list[str]]) -> None:
        self.text, self.tokens, self.prompt_tokens = "", [], request.prompt
        self.reused_tokens, self.tool_calls = 0, []
        self.stop_reason = None if request.max_new_tokens else "max_new_tokens"
        self.error = None
        self.prompt_seconds = self._second_seconds = self._decode_seconds = 0.0
        self._request, self._step = request, step
        self._sequence = list(request.start)  # all that the decoder reads
        self._decoder = TextDecoder(
            request.checkpoint.tokenizer, [] if request.is_reply else request.prompt
        )
        self._cutter = Cutter(request.stop)
        self._slot: Any = None

    @property
    def tokens_per_second(self) -> float:
        """For the tokens after the first, sampling included; 0 if there are none."""
        # The second may have waited for its kernels to compile, so it counts only by itself.
        if len(self.tokens) > 2:
            return (len(self.tokens) - 2) / (self._decode_seconds - self._second_seconds)
        return 1 / self._decode_seconds if len(self.tokens) == 2 else 0.0

    def __next__(self) -> str:
        while not self.stop_reason:
            if piece := self._step([self])[0]:
                return piece
        if self.error:  # It would otherwise seem to have reached its end.
            raise self.error
        raise StopIteration

    def close(self) -> None:
        """Stops it where it is, and frees its slot."""
        self.stop_reason = self.stop_reason or "closed"

    def _fail(self, error: Error) -> None:
        if not self.stop_reason:
            self.stop_reason, self.error = "error", error

    def _edits(self) -> Edits | None:
        grammar = self._request.grammar
        with failing_as("apply the settings for generating"):
            return self._request.rules.edits(self._sequence, grammar.allowed() if grammar else None)

    def _spend(self, seconds: float) -> None:
        if self.tokens:
            self._decode_seconds += seconds
            self._second_seconds += seconds if len(self.tokens) == 1 else 0
        else:
            self.prompt_seconds += seconds

    def _add(self, token: int) -> str:
        """Gives the text that is certain with it."""
        request, cutter = self._request, self._cutter
        self.tokens.append(token)
        self._sequence.append(token)
        is_end = token in request.settings["eos_token_id"]
        if request.grammar and not is_end:
            request.grammar.add(token)
        piece = "" if is_end else cutter.add(self._decoder.add(token))
        reason = "end" if is_end else self._reason_to_stop()
        if reason:
            piece += cutter.add(self._decoder.rest())
            reason, piece = ("stop", piece) if cutter.is_found else (reason, piece + cutter.held)
        if request.calls:
            form = request.calls.form
            piece = request.calls.add(piece + (form.marker if token == form.marker_token else ""))
            if reason:
                rest, self.tool_calls = request.calls.finish()
                piece += rest
        self.text += piece
        self.stop_reason = self.stop_reason or reason
        return piece

    def _reason_to_stop(self) -> str | None:
        request, settings = self._request, self._request.settings
        if self._cutter.is_found:
            return "stop"
        if strings := settings.get("stop_strings"):
            strings = [strings] if isinstance(strings, str) else strings
            if last_token_completes(strings, self._sequence, request.checkpoint.tokenizer):
                return "end"
        if (
            "max_time" in settings
            and self.prompt_seconds + self._decode_seconds > settings["max_time"]
        ):
            return "max_time"
        if len(self.tokens) == request.max_new_tokens:
            return "max_new_tokens"
        return "context_length" if len(self._sequence) > request.checkpoint.context_length else None
