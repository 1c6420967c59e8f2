"""Runs a module's own calls on Pumice. PyTorch is imported only when that is asked for."""

from typing import TypeVar

from pumice import _core
from pumice._model import Option, _option_texts

Holder = TypeVar("Holder")


def accelerate(module: Holder, /, **options: Option) -> Holder:
    """Makes a module's calls run on Pumice, in place, and returns it.

    It keeps its class, attributes and methods, so a library around it works as before. A call is
    compiled when it first comes, for any batch, length or image size. Changes to the weights and
    attributes are followed. `pumice.backend.report()` says what stays in PyTorch, and why.

    Args:
        module: a module on the CPU, or an object that holds some, such as a pipeline.
        options: those of `pumice.load`.

    Raises:
        Error: an option is bad, or there is no module.
    """
    from pumice._accelerate import _holders

    texts = _option_texts(options)
    _core.check_options(texts)
    _holders.install(module, texts)
    return module


def restore(module: Holder, /) -> Holder:
    """Undoes `accelerate`, frees the device's memory, and returns what it was given."""
    from pumice._accelerate import _holders

    _holders.remove(module)
    return module
