"""Transcribes speech with Whisper.

model = pumice.speech.load("openai/whisper-base")
print(model.transcribe("talk.mp3").text)
"""

import os

from pumice._model import Option
from pumice.llm._checkpoint import Checkpoint
from pumice.speech._transcript import Segment, Transcript
from pumice.speech._whisper import SpeechModel

__all__ = ["Segment", "SpeechModel", "Transcript", "load"]


def load(
    model: str | os.PathLike[str], *, dtype: str | None = None, **options: Option
) -> SpeechModel:
    """Loads a Whisper model. The first time, it packs the model into the cache, with PyTorch.

    Args:
        model: a Hugging Face name, or a folder from `save_pretrained` or from `save`.
        dtype: "float32" (the default), "float16" or "bfloat16", for the exported weights and cache.
        options: those of `pumice.load`, such as `device`, `precision` and `weights`.

    Raises:
        Error: the model cannot be opened, exported or run, or an option is bad.
    """
    return SpeechModel(Checkpoint(model, dtype=dtype, options=options))
