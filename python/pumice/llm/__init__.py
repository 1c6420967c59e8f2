"""Generates text with a transformers decoder, through the same compiler as any other model.

model = pumice.llm.load("HuggingFaceTB/SmolLM2-135M-Instruct", weights="int8")
print(model.generate("Why does pumice float?"))
"""

import os
from typing import Any

from pumice import _core
from pumice._model import Option, _option_texts
from pumice.llm._checkpoint import Checkpoint, fitting_context_length
from pumice.llm._generation import Generation, LanguageModel

__all__ = ["Generation", "LanguageModel", "export", "load"]


def load(
    model: str | os.PathLike[str],
    *,
    context_length: int | None = None,
    dtype: str = "float32",
    **options: Option,
) -> LanguageModel:
    """Loads a decoder and its tokenizer. The first time, it exports the model into the cache.

    Args:
        model: a Hugging Face name, a folder from `save_pretrained`, or a .gguf file.
        context_length: how many tokens the cache holds. Default: 2048, or all that the model can.
        dtype: "float32", "float16" or "bfloat16", for the exported weights and cache.
        options: those of `pumice.load`, such as `device`, `precision` and `weights`.

    Raises:
        Error: the model cannot be opened, exported or run, or an option is bad.
    """
    _core.check_options(_option_texts(options))
    return LanguageModel(Checkpoint(model, context_length, dtype), options)


def export(module: Any, path: str | os.PathLike[str], *, context_length: int | None = None) -> None:
    """Writes a transformers decoder, in its own dtype, as a file for `pumice.load` or C++.

    The file takes `input_ids` of shape [1, n] and `cache_position` of shape [n], for any n up to
    `context_length`, and gives the float32 logits of the last position, of shape [1, 1, tokens].
    `module` is left as it was.
    """
    from pumice._unchanged import unchanged
    from pumice.llm import _export

    if not hasattr(module, "config"):
        raise _core.Error(f"export takes a transformers model; it got {type(module).__name__}")
    with unchanged(module):
        _export.export(module, path, fitting_context_length(module.config, context_length))
