"""What `pumice.llm.load` gives."""

import collections
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pumice._core import Error
from pumice._model import Model
from pumice.llm._checkpoint import Checkpoint, Prompt
from pumice.llm._decoding import Decoding
from pumice.llm._folder import GENERATING
from pumice.llm._generation import DEFAULT_NEW_TOKENS, Generation, Request
from pumice.llm._tokenizer import Messages


class LanguageModel:
    """A decoder, any encoder, and their tokenizer. `pumice.llm.load` makes one."""

    path: Path
    """The exported file."""
    context_length: int
    slots: int
    """How many texts its cache holds, and `step` takes further at once."""
    has_chat_template: bool

    def __init__(self, checkpoint: Checkpoint) -> None:
        checkpoint.require_kind(GENERATING, "pumice.llm")
        self._checkpoint, self._decoding = checkpoint, Decoding(checkpoint)
        self.path, self.slots = self._decoding.path, self._decoding.layout.slots
        self.context_length = checkpoint.context_length
        self.has_chat_template = bool(checkpoint.tokenizer.templates)

    @functools.cached_property
    def model(self) -> Model:
        """That file, loaded: `model(input_ids, cache_position)` gives the next token's logits.

        It shares the weights, and has a cache of its own.
        """
        return self._decoding.model.instance()

    @property
    def device(self) -> str:
        """The name of the GPU, or "cpu"."""
        return self._decoding.model.device

    @property
    def tokenizer(self) -> Any:
        """That of transformers, which is imported for this."""
        return self._checkpoint.tokenizer.original

    def stream(
        self,
        prompt: Prompt,
        *,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        json_schema: Mapping[str, Any] | None = None,
        tools: Messages | None = None,
        must_call: bool | str = False,
        chat: bool = True,
    ) -> Generation:
        """Generates the text that follows `prompt`, piece by piece.

        Args:
            prompt: text, a list of `{"role": ..., "content": ...}` messages, or token ids.
                In a chat, a special token that a message spells out stays text.
            temperature: 0 is greedy. Default: 1 if `top_k`, `top_p` or `min_p` is given, or else 0.
            top_k: draw from this many of the likeliest tokens. Default: the model's own, if any.
            top_p: draw from the fewest tokens whose probabilities add up to this. Likewise.
            min_p: draw from those with this share of the likeliest one's probability. Likewise.
            repetition_penalty: divides the logits of tokens that the text has. Likewise.
            presence_penalty: is taken from the logits of tokens that the reply has.
            frequency_penalty: the same, for each time that it has them.
            logit_bias: is added to the logits of these tokens.
            seed: makes the draws repeatable.
            stop: strings that end the text, and are left out of it.
            json_schema: the text is JSON that follows it.
            tools: functions that the model may call, as OpenAI's protocol describes them.
            must_call: True, or the name of one of those. The reply is then one valid call.
            chat: whether text goes into the chat template, if the model has one.

        Raises:
            Error: a setting is bad.
            ContextError: the prompt is longer than the cache.
        """
        settings = {key: value for key, value in locals().items() if key not in ("self", "prompt")}
        return self._start(Request(self._checkpoint, prompt, **settings))

    def _start(self, request: Request) -> Generation:
        return Generation(request, self._decoding.step)

    def generate(self, prompt: Prompt, **settings: Any) -> str:
        """All the text that `stream` gives for the same arguments."""
        return "".join(self.stream(prompt, **settings))

    def step(self, generations: Sequence[Generation]) -> list[str]:
        """Takes up to `slots` of `stream`'s generations one token further, in one batch.

        It gives the new text of each, which is often none. One that fails gets an `error`, and
        the others go on.
        """
        if any(
            generation._request.checkpoint is not self._checkpoint for generation in generations
        ):
            raise Error("step takes the generations of this model's own `stream`")
        return self._decoding.step(generations)

    def generate_all(self, prompts: Iterable[Prompt], **settings: Any) -> list[str]:
        """What `generate` gives for each. As one text ends, the next takes its place."""
        if isinstance(prompts, str):
            raise Error("generate_all takes a list of prompts")
        generations = [self.stream(prompt, **settings) for prompt in prompts]
        waiting, going = collections.deque(generations), list[Generation]()
        while waiting or going:
            going += [waiting.popleft() for _ in range(min(self.slots - len(going), len(waiting)))]
            self.step(going)
            if error := next((generation.error for generation in going if generation.error), None):
                for generation in going:
                    generation.close()
                raise error
            going = [generation for generation in going if not generation.stop_reason]
        return [generation.text for generation in generations]

    def chat(self, system: str | None = None, **settings: Any) -> "Conversation":
        """Begins a conversation, whose replies have these settings of `stream`."""
        if not self.has_chat_template:
            raise Error("this model has no chat template, so it cannot hold a conversation")
        return Conversation(self, system, settings)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a new folder that `load` takes, on any machine and with no PyTorch."""
        self._checkpoint.save(folder)


class Conversation:
    """The cache keeps what has been said, so a turn costs only its new tokens."""

    def __init__(self, model: LanguageModel, system: str | None, settings: dict[str, Any]) -> None:
        self._model, self._system, self._settings = model, system, settings
        self._turns: list[tuple[str, Generation]] = []

    @property
    def messages(self) -> list[dict[str, str]]:
        """A copy of what has been said. A reply counts as far as it was read."""
        messages = [] if self._system is None else [{"role": "system", "content": self._system}]
        for text, reply in self._turns:
            messages += [
                {"role": "user", "content": text},
                {"role": "assistant", "content": reply.text},
            ]
        return messages

    def stream(self, text: str, **settings: Any) -> Generation:
        """The reply to `text`. If that is refused, the conversation stays as it was."""
        said = [*self.messages, {"role": "user", "content": text}]
        reply = self._model.stream(said, **(self._settings | settings))
        if self._turns:
            self._turns[-1][1].close()
        self._turns.append((text, reply))
        return reply

    def say(self, text: str, **settings: Any) -> str:
        """All the text that `stream` gives."""
        return "".join(self.stream(text, **settings))

    def clear(self) -> None:
        """Forgets all but the system message."""
        self._turns.clear()
