"""Generates text with a model from transformers, through the same compiler as any other.

model = pumice.llm.load("HuggingFaceTB/SmolLM2-135M-Instruct", weights="int8")
print(model.generate("Why does pumice float?"))
"""

import os
from typing import Any

from pumice import _core, _files, _saving
from pumice._model import Option
from pumice.llm._checkpoint import Checkpoint
from pumice.llm._errors import ContextError
from pumice.llm._generation import Generation
from pumice.llm._language_model import Conversation, LanguageModel
from pumice.llm._tools import ToolCall

__all__ = [
    "ContextError",
    "Conversation",
    "Generation",
    "LanguageModel",
    "ToolCall",
    "export",
    "load",
]


def load(
    model: str | os.PathLike[str],
    *,
    context_length: int | None = None,
    dtype: str | None = None,
    slots: int | None = None,
    **options: Option,
) -> LanguageModel:
    """Loads a language model. The first time, it packs the model into the cache, with PyTorch.

    Args:
        model: a Hugging Face name, a folder from `save_pretrained` or from `save`, or a .gguf file.
        context_length: how many tokens the cache holds. Default: 2048, or all that the model can.
        dtype: "float32" (the default), "float16" or "bfloat16", for the exported weights and cache.
        slots: how many texts `step` and `generate_all` can decode together. Default: 1.
        options: those of `pumice.load`, such as `device`, `precision` and `weights`.

    Raises:
        Error: the model cannot be opened, exported or run, or an option is bad.
    """
    return LanguageModel(Checkpoint(model, context_length, dtype, slots, options))


def export(module: Any, path: str | os.PathLike[str], *, context_length: int | None = None) -> None:
    """Writes a transformers decoder, in its own dtype, as a file for `pumice.load` or C++.

    The file takes `input_ids` of shape [1, n] and `cache_position` of shape [n], for any n up to
    `context_length`, and gives the float32 logits of the last position, of shape [1, 1, tokens].
    `module` is left as it was.
    """
    from pumice._unchanged import unchanged
    from pumice.llm._export import trace_decoder
    from pumice.llm._packing import fitting_context_length

    if not hasattr(module, "config"):
        raise _core.Error(f"export takes a transformers model; it got {type(module).__name__}")
    if module.config.is_encoder_decoder:
        raise _core.Error(f"{type(module).__name__} has an encoder; use `load` and then `save`")
    with unchanged(module):
        program, _ = trace_decoder(module, fitting_context_length(module.config, context_length))
        with _files.writing(path) as file:
            _saving.save(program, file)
