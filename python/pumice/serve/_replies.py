"""What the two routes that generate text answer, whole or as a stream."""

import json
import secrets
import string
import time
from collections.abc import AsyncIterator
from typing import Any

from pumice.llm import Generation
from pumice.serve._requests import Chat, Completion
from pumice.serve._scheduling import Job, Update


def _new_id(length: int) -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(length))


class Reply:
    def __init__(self, body: Chat | Completion, model: str, job: Job, openings: list[str]) -> None:
        """`openings` has, for each choice, what comes before its text."""
        self._body, self._job, self._openings = body, job, openings
        self._is_chat = isinstance(body, Chat)
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion" if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self) -> dict[str, Any]:
        async for _ in self._job.updates():
            pass
        choices = []
        for index, generation in enumerate(self._job.generations):
            text = self._openings[index] + generation.text
            message: dict[str, Any] = {"role": "assistant", "content": text}
            if calls := self._calls(generation):
                message |= {"content": text.strip() or None, "tool_calls": calls}
            own = {"message": message} if self._is_chat else {"text": text}
            choices.append(self._choice(index, own, self._reason(generation)))
        return self._head | {"choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncIterator[list[Any]]:
        if self._is_chat:
            self._head["object"] = "chat.completion.chunk"
        first = [(i, text) for i, text in enumerate(self._openings) if text or self._is_chat]
        yield [self._chunk(i, {"role": "assistant", "content": text}) for i, text in first]
        async for updates in self._job.updates():
            yield [chunk for update in updates for chunk in self._chunks_of(update)]
        if self._body.stream_options and self._body.stream_options.include_usage:
            yield [self._head | {"choices": [], "usage": self._usage()}]

    def _chunks_of(self, update: Update) -> list[Any]:
        chunks = [self._chunk(update.choice, {"content": update.text})] if update.text else []
        if update.is_last:
            generation = self._job.generations[update.choice]
            for index, call in enumerate(self._calls(generation)):
                chunks.append(
                    self._chunk(update.choice, {"tool_calls": [{"index": index, **call}]})
                )
            chunks.append(self._chunk(update.choice, {}, self._reason(generation)))
        return chunks

    def _chunk(self, index: int, delta: dict[str, Any], reason: str | None = None) -> Any:
        own = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
        return self._head | {"choices": [self._choice(index, own, reason)]}

    @staticmethod
    def _choice(index: int, own: dict[str, Any], reason: str | None) -> dict[str, Any]:
        return {"index": index, **own, "logprobs": None, "finish_reason": reason}

    def _calls(self, generation: Generation) -> list[dict[str, Any]]:
        is_single = isinstance(self._body, Chat) and self._body.parallel_tool_calls is False
        return [
            {
                "id": _new_id(9),  # Mistral's templates take back no other.
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
            }
            for name, arguments in generation.tool_calls[: 1 if is_single else None]
        ]

    @staticmethod
    def _reason(generation: Generation) -> str:
        if generation.tool_calls:
            return "tool_calls"
        return "stop" if generation.stop_reason in ("end", "stop") else "length"

    def _usage(self) -> dict[str, int]:
        """With no count of cached tokens, from which a client could spell out another's prompt."""
        generations = self._job.generations
        read = sum(len(own.prompt_tokens) for own in generations[:: self._body.n or 1])
        written = sum(len(own.tokens) for own in generations)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
