"""Serves language, speech and embedding models with OpenAI's protocol.

app = pumice.serve.application({"chat": pumice.serve.load("HuggingFaceTB/SmolLM2-135M-Instruct")})
uvicorn.run(app)
"""

import os
from collections.abc import Mapping
from typing import Any

from pumice._core import Error
from pumice._model import Option
from pumice.llm import LanguageModel
from pumice.llm._checkpoint import Checkpoint
from pumice.llm._errors import require_count, require_packages
from pumice.serve._embedding_model import EmbeddingModel
from pumice.speech import SpeechModel

__all__ = ["EmbeddingModel", "application", "load"]

Served = LanguageModel | SpeechModel | EmbeddingModel
DEFAULT_SLOTS, DEFAULT_QUEUE, DEFAULT_BODY_MB = 8, 64, 25


def load(
    model: str | os.PathLike[str],
    *,
    context_length: int | None = None,
    dtype: str | None = None,
    slots: int | None = None,
    **options: Option,
) -> Served:
    """Loads a model of any of the three kinds. It is as `pumice.llm.load`, but with 8 slots."""
    return _model_of(Checkpoint(model, context_length, dtype, slots, options, DEFAULT_SLOTS))


def _model_of(checkpoint: Checkpoint) -> Served:
    if checkpoint.kind == "speech":
        return SpeechModel(checkpoint)
    return (EmbeddingModel if checkpoint.kind == "embedding" else LanguageModel)(checkpoint)


def _require_packages() -> None:
    require_packages(
        "pumice.serve", "serve", "pydantic", "python_multipart", "starlette", "uvicorn"
    )


def _check_limits(api_key: str | None, queue: int, max_body_mb: int) -> None:
    if api_key is not None and not api_key.strip():
        raise Error("the API key is empty")
    require_count("queue", queue, least=0)
    require_count("max_body_mb", max_body_mb, least=1)


def application(
    models: Mapping[str, Served],
    *,
    api_key: str | None = None,
    queue: int = DEFAULT_QUEUE,
    max_body_mb: int = DEFAULT_BODY_MB,
    is_local: bool = True,
) -> Any:
    """An ASGI application, with the routes under /v1.

    Args:
        models: what `load` gives, by the names that requests give them.
        api_key: what requests must bear, but for /health.
        queue: how many requests may wait for each model, beyond those that it runs.
        max_body_mb: the size of the largest request.
        is_local: with no key, whether to refuse what a web page or another host's name sends.
    """
    _require_packages()
    _check_limits(api_key, queue, max_body_mb)
    from pumice.serve._routes import Routes

    return Routes(models, queue).application(api_key, max_body_mb << 20, is_local)
