"""The bodies of requests. A field that is not here is ignored, as clients send many."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, FailFast, Field

from pumice.serve._http import RefusalError

_MOST_CHOICES, _MOST_INPUTS, _MOST_MESSAGES = 16, 2048, 10_000
# Other clients wait while a body is parsed, and the time goes by its values, not its bytes.
_MOST_VALUES = 500_000
Item = TypeVar("Item")
Own = TypeVar("Own", bound="Body")
Items = Annotated[list[Item], FailFast()]


def _are_tokens(value: Any) -> bool:
    return isinstance(value, list) and {*map(type, value)} == {int}


def listed(texts: Any, field: str) -> list[Any]:
    texts = [texts] if isinstance(texts, str) or _are_tokens(texts) else texts
    if not (
        isinstance(texts, list)
        and 0 < len(texts) <= _MOST_INPUTS
        and (all(isinstance(own, str) for own in texts) or all(map(_are_tokens, texts)))
    ):
        message = f"{field} must be text or token ids, or a list of 1 to {_MOST_INPUTS} of either"
        raise RefusalError(400, message, param=field)
    return texts


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
    model: str | None = None

    @classmethod
    def read(cls: type[Own], data: bytes) -> Own:
        if sum(map(data.count, b",[{")) > _MOST_VALUES:
            message = f"the request has over {_MOST_VALUES} values or commas"
            raise RefusalError(413, message, "request_too_large")
        return cls.model_validate_json(data)


class Part(BaseModel):
    type: str
    text: str | None = None

    def as_text(self) -> str:
        if self.type != "text" or self.text is None:
            message = (
                f"this server takes only parts with text; it got one of type {self.type!r:.40}"
            )
            raise RefusalError(400, message, param="messages")
        return self.text


class Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class Call(BaseModel):
    id: str = ""
    function: Function


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[Call] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> dict[str, Any]:
        parts = self.content if isinstance(self.content, list) else None
        message: dict[str, Any] = self.model_dump(
            exclude_none=True, exclude={"content", "tool_calls"}
        ) | {
            "role": "system" if self.role == "developer" else self.role,
            "content": "\n".join(part.as_text() for part in parts) if parts else self.content or "",
        }
        for call in self.tool_calls or ():
            arguments = call.function.arguments
            try:
                arguments = (
                    json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
                )
            except (RecursionError, ValueError) as error:
                raise RefusalError(
                    400, "the arguments of a tool call must be JSON", param="messages"
                ) from error
            function = {"name": call.function.name, "arguments": arguments}
            message.setdefault("tool_calls", []).append(
                {"id": call.id, "type": "function", "function": function}
            )
        return message


class Schema(BaseModel):
    content: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None

    def schema_to_follow(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if not self.json_schema:
            raise RefusalError(
                400, "response_format lacks its json_schema", param="response_format"
            )
        return self.json_schema.content


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Generating(Body):
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    n: Annotated[int, Field(ge=1, le=_MOST_CHOICES)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    logit_bias: dict[str, Any] | None = None
    seed: int | None = None
    stop: str | Items[str] | None = None
    response_format: ResponseFormat | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    # To ignore these would give something other than what was asked for.
    logprobs: Any = None
    suffix: Any = None
    functions: Any = None
    audio: Any = None
    best_of: int | None = None

    def settings(self, choice: int) -> dict[str, Any]:
        """For `LanguageModel.stream`."""
        for name in ("logprobs", "suffix", "functions", "audio", "best_of"):
            value = getattr(self, name)
            is_given = value or type(value) is int  # `logprobs=0` asks for the chosen token's.
            if is_given and (name, value) != ("best_of", self.n or 1):
                raise RefusalError(
                    400, f"this server does not have {name}", "unsupported_parameter", name
                )
        same = {
            "min_p",
            "repetition_penalty",
            "presence_penalty",
            "frequency_penalty",
            "logit_bias",
        }
        return self.model_dump(include=same) | {
            "temperature": 1.0 if self.temperature is None else self.temperature,
            "top_p": None if self.top_p is None else max(self.top_p, 1e-9),
            "top_k": self.top_k if self.top_k is None or self.top_k > 0 else 1 << 31,
            "seed": None if self.seed is None else (self.seed + choice) % (1 << 64),
            "stop": self.stop or None,
            "json_schema": self.response_format and self.response_format.schema_to_follow(),
        }


class Completion(Generating):
    prompt: Any
    echo: bool | None = None


class ToolChoice(BaseModel):
    function: Function


class Chat(Generating):
    messages: Annotated[Items[Message], Field(min_length=1, max_length=_MOST_MESSAGES)]
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    tools: Annotated[Items[dict[str, Any]], Field(max_length=128)] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None

    def settings(self, choice: int) -> dict[str, Any]:
        chosen = self.tool_choice
        return super().settings(choice) | {
            "tools": None if chosen == "none" else self.tools,
            "must_call": chosen.function.name
            if isinstance(chosen, ToolChoice)
            else chosen == "required",
        }


class Embedding(Body):
    input: Any
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None


class Transcription(Body):
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = 0.0
    stream: bool = False
    timestamp_granularities: list[Literal["segment"]]
