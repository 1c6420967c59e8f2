"""Tool calls, in the form that a model's own chat template gives them."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pumice._core import Error
from pumice.llm._chat import THOUGHT
from pumice.llm._grammar import json_rule
from pumice.llm._text import Cutter
from pumice.llm._tokenizer import Messages, Tokenizer

_INSTRUCTIONS = """You can call these functions:
{}
To call one, reply with <tool_call>{{"name": "the name", "arguments": {{...}}}}</tool_call>

"""
_BETWEEN_CALLS = re.compile(r"\s*[\[,;]?\s*(?=\{)")


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


def functions_of(tools: Messages) -> dict[str, Mapping[str, Any]]:
    """The schema of each one's arguments, by name."""
    try:
        functions = [tool["function"] for tool in tools]
        if all(isinstance(function["name"], str) and function["name"] for function in functions):
            return {
                f["name"]: {
                    "type": "object",
                    **(f.get("parameters") or {"additionalProperties": False}),
                }
                for f in functions
            }
    except (KeyError, TypeError):
        pass
    raise Error('a tool must be {"type": "function", "function": {"name": ..., "parameters": ...}}')


def _objects_in(text: str) -> Iterator[tuple[int, int, dict[str, Any]]]:
    end = 0
    while (start := text.find("{", end)) >= 0:
        try:
            found, end = json.JSONDecoder().raw_decode(text, start)
        except (RecursionError, ValueError):
            end = start + 1
        else:
            yield start, end, found


class ToolFormat(NamedTuple):
    """A call is `opening`, and then a JSON object with a name and, under `key`, the arguments."""

    opening: str = "<tool_call>"
    key: str = "arguments"
    marker: str = "<tool_call>"
    """What tells the opening in a reply. If nothing does, a call is a whole reply."""
    closing: str = "</tool_call>"
    marker_token: int | None = None
    """If the marker is a special token, which a reply's text would not show."""
    is_native: bool = False
    """Otherwise the template has no such form, and the model is told of this one."""

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "ToolFormat":
        """From how the template writes a reply with a call, beside one without."""
        import jinja2

        arguments = {"sample_key": "sample"}
        schema = {
            "type": "object",
            "properties": {"sample_key": {"type": "string", "description": "x"}},
        }
        tools = [
            {
                "type": "function",
                "function": {"name": "sample_name", "description": "x", "parameters": schema},
            }
        ]
        call = {
            "id": "sample001",
            "type": "function",
            "function": {"name": "sample_name", "arguments": arguments},
        }
        question = {"role": "user", "content": "x"}
        with contextlib.suppress(jinja2.TemplateError, TypeError):
            plain, calling = (
                tokenizer.render([question, {"role": "assistant", **reply}], tools, for_reply=False)
                for reply in ({"content": "x"}, {"content": "", "tool_calls": [call]})
            )
            own = calling[len(os.path.commonprefix([plain, calling])) :]
            own = own.removesuffix(plain.rpartition("x")[2])
            for start, end, found in _objects_in(own):
                keys = [key for key in found if found[key] == arguments]
                if "sample_name" in plain and found.get("name") == "sample_name" and keys:
                    mark, close = (
                        tokenizer.encode(text, add_special_tokens=False)
                        for text in (own[:start].strip().rstrip("[ "), own[end:])
                    )
                    marker, closing = tokenizer.decode(mark).strip(), tokenizer.decode(close)
                    token = mark[-1] if mark and not marker else None
                    marker = marker or tokenizer.decode(mark[-1:], skip_special_tokens=False)
                    return cls(own[:start], keys[0], marker, closing.strip("] \n"), token, True)
        return cls()

    def adapt(self, messages: Messages, tools: Messages | None) -> tuple[Messages, Messages | None]:
        """What the template is given."""
        if self.is_native:
            return messages, tools
        plain: list[dict[str, Any]] = []
        for message in messages:
            role, content = message["role"], message.get("content") or ""
            for call in message.get("tool_calls") or ():
                named = {key: call["function"][key] for key in ("name", "arguments")}
                content += f"<tool_call>{json.dumps(named, ensure_ascii=False)}</tool_call>"
            if role == "tool":
                role, content = "user", f"<tool_response>{content}</tool_response>"
            if (
                plain and role == plain[-1]["role"] == "user"
            ):  # Many templates want turns to alternate.
                content = f"{plain.pop()['content']}\n{content}"
            plain.append({"role": role, "content": content})
        if tools:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            plain[0]["content"] = _INSTRUCTIONS.format(listed) + plain[0]["content"]
        return plain, None

    def grammar(self, functions: Mapping[str, Mapping[str, Any]]) -> str:
        """Of one call, after its opening. Each schema is a root, so its references hold."""
        heads = [json.dumps({"name": name, self.key: 0})[:-2] for name in functions]
        calls = " | ".join(f'{json.dumps(head)} of_{i} "}}"' for i, head in enumerate(heads))
        rules = [f"of_{i}: {json_rule(schema)}" for i, schema in enumerate(functions.values())]
        return "\n".join([f"start: {calls}", *rules])


class CallReader:
    """Passes a reply's text on, and keeps what may be calls until its end."""

    def __init__(self, form: ToolFormat, names: set[str], is_opened: bool, before: str) -> None:
        """`before` is the end of the prompt, where a template may begin a thought."""
        self.form, self._names, self._is_opened = form, names, is_opened
        self._cutter = Cutter([form.marker] if form.marker else [])
        self._cutter.is_found = is_opened
        self._is_at_start = not form.marker and not is_opened
        self._passed = THOUGHT[0] if before.rstrip().endswith(THOUGHT[0]) else ""

    def add(self, piece: str) -> str:
        if self._is_at_start:
            self._cutter.held += piece
            if not (begun := self._cutter.held.lstrip()):
                return ""
            self._is_at_start, self._cutter.is_found, piece = False, begun[0] in "[{", ""
        self._passed += (piece := self._cutter.add(piece))
        return piece

    def finish(self) -> tuple[str, list[ToolCall]]:
        """Of what was kept, the text and the calls. One within a thought is only a draft."""
        text, rest, marker = "", self._cutter.held, self.form.marker
        if self._passed.lstrip().startswith(THOUGHT[0]) and THOUGHT[1] not in self._passed:
            thought, end, rest = rest.partition(THOUGHT[1])
            text = thought + end
        calls: list[ToolCall] = []
        if self._is_opened or not marker:
            calls, rest = self._calls_beginning(rest)
        while marker and marker in rest:
            before, _, rest = rest.partition(marker)
            own, rest = self._calls_beginning(rest)
            text, calls = text + before + ("" if own else marker), calls + own
        return (text + rest).rstrip() if calls else text + rest, calls

    def _calls_beginning(self, text: str) -> tuple[list[ToolCall], str]:
        """And what follows them."""
        calls, end = [], 0
        while gap := _BETWEEN_CALLS.match(text, end):
            try:
                found, after = json.JSONDecoder().raw_decode(text, gap.end())
            except (RecursionError, ValueError):
                break
            absent: Any = {} if found.keys() <= {"id", "name", "type"} else None
            arguments = found.get(self.form.key, found.get("arguments", absent))
            name = found.get("name")
            if not (isinstance(name, str) and name in self._names and isinstance(arguments, dict)):
                break
            calls.append(ToolCall(name, arguments))
            end = after
        rest = text[end:]
        for ending in filter(None, ["]", self.form.closing]):
            rest = rest.partition(ending)[2] if rest.lstrip().startswith(ending) else rest
        return calls, rest if calls else text
