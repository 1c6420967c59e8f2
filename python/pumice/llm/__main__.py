"""Generates text with a language model. The text goes to standard output, and notes to error."""

import argparse
import logging
import sys
import warnings
from collections.abc import Sequence

from pumice import Error, _core
from pumice._command import exit_status, note
from pumice._model import _option_texts
from pumice.llm._checkpoint import DEFAULT_CONTEXT_LENGTH, DTYPES, Checkpoint, Prompt
from pumice.llm._generation import DEFAULT_NEW_TOKENS, Generation, LanguageModel, Request
from pumice.llm._sampling import Sampler


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m pumice.llm", description=__doc__)
    parser.add_argument(
        "model", help="A Hugging Face name, a folder from save_pretrained, or a .gguf file"
    )
    parser.add_argument("prompt", help="The text, or - to read it from standard input")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--system", metavar="TEXT", help="A system message for the chat template")
    form.add_argument("--raw", action="store_true", help="Continue the prompt with no template")

    add = parser.add_argument_group("generating").add_argument
    add(
        "-n",
        "--max-new-tokens",
        type=int,
        default=DEFAULT_NEW_TOKENS,
        metavar="N",
        help="Default: %(default)s",
    )
    add("--temperature", type=float, help="0 is greedy. Default: 0, or 1 with --top-k or --top-p")
    add("--top-k", type=int, metavar="K", help="Draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="Draw from the fewest tokens that add up to P")

    add = parser.add_argument_group("exporting").add_argument
    add(
        "--context-length",
        type=int,
        metavar="N",
        help=f"How many tokens the cache holds. Default: up to {DEFAULT_CONTEXT_LENGTH}",
    )
    add("--dtype", choices=DTYPES, default=DTYPES[0], help="Default: %(default)s")

    add = parser.add_argument_group("loading").add_argument
    for name, description in _core.option_names():
        add(f"--{name.replace('_', '-')}", metavar="X", help=description.replace("%", "%%"))
    return parser


def _generate(settings: argparse.Namespace) -> None:
    options = {name: getattr(settings, name) for name, _ in _core.option_names()}
    _core.check_options(_option_texts(options))
    seed = None if settings.seed is None else int(settings.seed)
    sampler = Sampler(settings.temperature, settings.top_k, settings.top_p, seed)
    text = settings.prompt
    if text == "-":
        text = sys.stdin.buffer.read().decode("utf-8-sig")
    prompt: Prompt = text
    if settings.system is not None:
        prompt = [{"role": "system", "content": settings.system}, {"role": "user", "content": text}]
    checkpoint = Checkpoint(settings.model, settings.context_length, settings.dtype)
    request = Request(checkpoint, prompt, settings.max_new_tokens, not settings.raw, sampler)

    model = LanguageModel(checkpoint, options)
    generation = Generation(model, request)
    for piece in generation:
        print(piece, end="", flush=True)
    print(flush=True)
    if generation.stop_reason == "context_length":
        note(f"the cache of {model.context_length} tokens is full; --context-length raises it")
    note(
        f"{len(generation.prompt_tokens)} prompt tokens in {generation.prompt_seconds:.2f} s, "
        f"then {len(generation.tokens)} new at {generation.tokens_per_second:.1f} tokens per "
        f"second, on {model.model.device}"
    )


def main(arguments: Sequence[str] | None = None) -> int:
    settings = _parser().parse_args(arguments)

    def work() -> int:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(message)
            try:
                _generate(settings)
            except UnicodeError as error:
                raise Error(f"text must be UTF-8: {error}") from error
        return 0

    return exit_status(work, if_reader_leaves=0)  # It has enough, as with `| head`.


if __name__ == "__main__":
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("pumice: %(message)s"))
    logging.getLogger("pumice.llm").addHandler(handler)
    logging.getLogger("pumice.llm").setLevel(logging.INFO)
    sys.exit(main())
