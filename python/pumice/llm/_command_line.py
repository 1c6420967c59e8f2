"""What the commands that take a model by its name have in common."""

import argparse
import logging
import warnings
from collections.abc import Callable

from pumice import _core
from pumice._command import exit_status, note
from pumice._core import Error
from pumice.llm._cache import DEFAULT_CONTEXT_LENGTH
from pumice.llm._checkpoint import DTYPES, Checkpoint


def add_model_options(parser: argparse.ArgumentParser, slots: int | None) -> None:
    """With no default for `slots`, the model's context is fixed."""
    parser.set_defaults(context_length=None, slots=None, usual_slots=slots or 1)
    add = parser.add_argument_group("packing").add_argument
    add("--dtype", choices=DTYPES, help=f"Default: {DTYPES[0]}")
    if slots:
        add(
            "--context-length",
            type=int,
            metavar="N",
            help=f"How many tokens a text may have. Default: up to {DEFAULT_CONTEXT_LENGTH}",
        )
        add(
            "--slots",
            type=int,
            metavar="N",
            help=f"How many texts the cache holds. Default: {slots}",
        )
    add("--save", metavar="FOLDER", help="Write the packed model to a new folder, and end")
    add = parser.add_argument_group("loading").add_argument
    for name, description in _core.option_names():
        add(f"--{name.replace('_', '-')}", metavar="X", help=description.replace("%", "%%"))


def checkpoint_of(name: str, given: argparse.Namespace) -> Checkpoint:
    options = {option: getattr(given, option) for option, _ in _core.option_names()}
    packing = given.context_length, given.dtype, given.slots
    return Checkpoint(name, *packing, options, given.usual_slots)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def run(work: Callable[[], int | None]) -> int:
    """With progress and warnings as notes. Gives the exit status."""

    def noted() -> int:
        log, handler = logging.getLogger("pumice.llm"), _Notes()
        log.setLevel(logging.INFO)
        log.addHandler(handler)
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: note(message)
                return work() or 0
        except UnicodeError as error:
            raise Error(f"text must be UTF-8: {error}") from error
        finally:
            log.removeHandler(handler)

    return exit_status(noted, if_reader_leaves=0)  # It has enough, as with `| head`.
