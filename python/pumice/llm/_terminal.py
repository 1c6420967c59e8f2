"""Replies and conversations on standard input and output."""

import contextlib
import io
import signal
import sys
from collections.abc import Iterator
from typing import Any

from pumice._command import note
from pumice._core import DeviceError, Error
from pumice.llm._errors import ContextError
from pumice.llm._generation import Generation
from pumice.llm._language_model import LanguageModel

_HELP = "Ctrl-C stops a reply, /clear starts again, /exit or Ctrl-D ends, and \\ joins two lines"


def show(
    model: LanguageModel, reply: Generation, remedy: str = "--context-length raises it"
) -> None:
    for piece in reply:
        print(piece, end="", flush=True)
    print(flush=True)
    if reply.stop_reason == "context_length":
        note(f"the cache of {model.context_length} tokens is full; {remedy}")
    reused = f" after {reply.reused_tokens} from the cache" if reply.reused_tokens else ""
    note(
        f"{len(reply.prompt_tokens) - reply.reused_tokens} prompt tokens{reused} in "
        f"{reply.prompt_seconds:.2f} s, then {len(reply.tokens)} new at "
        f"{reply.tokens_per_second:.1f} tokens per second, on {model.device}"
    )


def _messages() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (It gives `input` its editing keys.)
        note(_HELP)
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    text = ""
    while True:
        try:
            text += input(("... " if text else "> ") if is_typed and sys.stdout.isatty() else "")
        except EOFError:
            yield from [text] if text.strip() else []
            return
        except KeyboardInterrupt:  # It may have been meant for a reply that had just ended.
            if not is_typed:
                raise
            print(file=sys.stderr)
            note(_HELP)
            text = ""
        if text.endswith("\\"):
            text = text[:-1] + "\n"
            continue
        if text.strip():
            yield text
        text = ""


@contextlib.contextmanager
def _closing_on_interrupt(reply: Generation) -> Iterator[None]:
    """The step that is under way ends first, so the cache stays good for the next turn."""
    usual = signal.signal(signal.SIGINT, lambda *_: reply.close())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


def converse(model: LanguageModel, system: str | None, settings: dict[str, Any]) -> int:
    """Gives 2 if the input was no terminal and a message of it was refused."""
    conversation = None
    if system is not None or (model.has_chat_template and settings["chat"]):
        conversation = model.chat(system, **settings)
    else:
        note("with no chat template, each line is a prompt by itself")
    remedy, status = "/clear starts again, and --context-length makes room for more", 0
    for text in _messages():
        if text.strip() == "/exit":
            break
        if text.strip() == "/clear":
            if conversation:
                conversation.clear()
            continue
        try:
            reply = conversation.stream(text) if conversation else model.stream(text, **settings)
            with _closing_on_interrupt(reply):
                show(model, reply, remedy)
        except DeviceError:
            raise
        except Error as error:
            is_full = isinstance(error, ContextError)
            full = f"this message does not fit in the context of {model.context_length} tokens"
            note(f"error: {full}; {remedy}" if is_full else f"error: {error}")
            status = 0 if sys.stdin.isatty() else 2
    return status
