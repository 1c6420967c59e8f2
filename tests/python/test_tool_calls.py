"""Calls are read from a reply in the form that the model's own template writes them."""

import json

import pytest
from support import new_path
from test_llm import CONFIGS, byte_tokenizer

from pumice.llm._checkpoint import Checkpoint
from pumice.llm._generation import Generation, Request

TOOLS = [{"type": "function", "function": {"name": "weather"}}]
TEMPLATE = """{% for m in messages %}<s>{{ tools[0].function.name }}{{ m.content }}
{%- for c in m.tool_calls or [] %}BEFORE{"name": "{{ c.function.name }}", "KEY": {{
c.function.arguments | tojson }}}AFTER{% endfor %}</s>{% endfor %}"""
ARGUMENTS = {"city": "a } <call> </think>"}
FORMS = {
    "tags": ("<call>\n", "arguments", "\n</call>"),
    "special token": ("[CALLS] [", "arguments", "]"),
    "bare": ("", "parameters", ""),
}


def reader_and_call(form):
    before, key, after = FORMS[form]
    template = TEMPLATE.replace("BEFORE", before).replace("KEY", key).replace("AFTER", after)
    tokenizer, folder = byte_tokenizer(template), new_path("")
    tokenizer.add_tokens(["[CALLS]"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    type(CONFIGS["llama"])().save_pretrained(folder)
    checkpoint = Checkpoint(folder)
    assert checkpoint.tool_format.is_native

    def read(text):
        reply = Generation(Request(checkpoint, "x", tools=TOOLS, max_new_tokens=999), None)
        tokens = [*tokenizer.encode(text), *checkpoint.settings["eos_token_id"]]
        return "".join(map(reply._add, tokens)), reply.tool_calls

    return read, lambda found: before + json.dumps(found).replace("KEY", key) + after


@pytest.mark.parametrize("form", FORMS)
def test_a_call_is_found_and_all_else_stays_text(form):
    read, written = reader_and_call(form)
    call = written({"name": "weather", "KEY": ARGUMENTS})
    assert read(call + "\n" + call)[1] == 2 * [("weather", ARGUMENTS)]
    assert read(call + " Done.") == (" Done.", [("weather", ARGUMENTS)])
    assert read(written({"name": "weather"})) == ("", [("weather", {})])
    for text in [
        "It is {fine}.",
        call[:25],
        call.replace("weather", "other"),
        written({"name": "weather", "description": "a tool"}),
        written({"name": "other", "KEY": {"name": "weather"}}).replace("}}", "}"),
    ]:
        assert read(text) == (text, [])


@pytest.mark.parametrize("form", ["tags", "special token"])
def test_a_call_may_follow_text_and_one_in_a_thought_is_a_draft(form):
    read, written = reader_and_call(form)
    call, wrong = (written({"name": name, "KEY": {}}) for name in ("weather", "wether"))
    assert read(f"Wait.{call}{wrong}") == (f"Wait.{wrong}", [("weather", {})])
    thought = f"<think>Perhaps {call}?</think>"
    assert read(thought + call) == (thought, [("weather", {})])
    assert read(thought[:-8]) == (thought[:-8], [])
