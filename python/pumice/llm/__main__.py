"""Generates text with a language model. The text goes to standard output, and notes to error."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from pumice._core import Error
from pumice.llm import _command_line, _terminal
from pumice.llm._checkpoint import Prompt
from pumice.llm._folder import GENERATING
from pumice.llm._generation import DEFAULT_NEW_TOKENS, Request
from pumice.llm._language_model import LanguageModel

_FOR_STREAM = (
    "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty",
    "frequency_penalty", "stop",
)  # fmt: skip


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m pumice.llm", description=__doc__)
    add = parser.add_argument
    add(
        "model",
        help="A Hugging Face name, a folder from save_pretrained or --save, or a .gguf file",
    )
    add("prompt", nargs="?", help="The text, or - for standard input. With none, a conversation")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--system", metavar="TEXT", help="A system message for the chat template")
    form.add_argument("--raw", action="store_true", help="Continue the prompt with no template")

    add = parser.add_argument_group("generating").add_argument
    add(
        "-n",
        "--max-new-tokens",
        type=int,
        metavar="N",
        help=f"Default: {DEFAULT_NEW_TOKENS}, or in a conversation all that fit",
    )
    add(
        "--temperature", type=float, help="0 is greedy. Default: 0, or 1 with one of the next three"
    )
    add("--top-k", type=int, metavar="K", help="Draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="Draw from the fewest tokens that add up to P")
    add("--min-p", type=float, metavar="P", help="Draw from those with P of the likeliest's chance")
    add("--repetition-penalty", type=float, metavar="X", help="Divides the logits of used tokens")
    add("--presence-penalty", type=float, metavar="X", help="Is taken from those of the reply's")
    add("--frequency-penalty", type=float, metavar="X", help="The same, for each use")
    add("--stop", action="append", metavar="TEXT", help="End before this text. May be repeated")

    _command_line.add_model_options(parser, slots=1)
    return parser


def _work(given: argparse.Namespace) -> int:
    if given.save and given.prompt is not None:
        raise Error("--save takes no prompt")
    text = sys.stdin.buffer.read().decode("utf-8-sig") if given.prompt == "-" else given.prompt
    checkpoint = _command_line.checkpoint_of(given.model, given)
    if given.save:
        checkpoint.save(given.save)
        return 0
    checkpoint.require_kind(GENERATING, "pumice.llm")

    most = checkpoint.context_length + 1 if text is None else DEFAULT_NEW_TOKENS
    settings: dict[str, Any] = {name: getattr(given, name) for name in _FOR_STREAM} | {
        "max_new_tokens": most if given.max_new_tokens is None else given.max_new_tokens,
        "seed": None if given.seed is None else int(given.seed),
        "chat": not given.raw,
    }
    prompt: Prompt = "x" if text is None else text  # A conversation's settings are checked too.
    if given.system is not None:
        prompt = [{"role": "system", "content": given.system}, {"role": "user", "content": prompt}]
    # A bad request is refused before an export, which is slow, but after a load, which is not.
    model = LanguageModel(checkpoint) if checkpoint.folder.model else None
    request = Request(checkpoint, prompt, **settings)
    model = model or LanguageModel(checkpoint)
    if text is None:
        return _terminal.converse(model, given.system, settings)
    _terminal.show(model, model._start(request))
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parser().parse_intermixed_args(arguments)
    return _command_line.run(lambda: _work(given))


if __name__ == "__main__":
    sys.exit(main())
