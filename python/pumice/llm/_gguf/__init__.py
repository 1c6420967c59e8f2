"""A GGUF file as a transformers model whose weights are the file's own blocks."""

from typing import Any

import transformers

from pumice.llm._errors import failing_as
from pumice.llm._gguf._config import config_of
from pumice.llm._gguf._reader import Contents, Keys
from pumice.llm._gguf._tokenizer import end_tokens_of, tokenizer_of
from pumice.llm._gguf._weights import model_of
from pumice.llm._settings import honoured_settings


class GgufModel:
    kind = "decoder"

    def __init__(self, path: str) -> None:
        self.name = path
        self._contents = Contents(path)
        self._keys = Keys(path, self._contents.keys())
        self.config = config_of(self._keys)
        self.tokenizer = tokenizer_of(self._keys)

    def settings(self) -> dict[str, Any]:
        config = transformers.GenerationConfig(eos_token_id=end_tokens_of(self._keys))
        return honoured_settings(config, self.name, self.tokenizer)

    def module(self, dtype: str) -> Any:
        with failing_as(f"read the weights of {self.name}"):
            return model_of(self._contents, self._keys.architecture, self.config, dtype)
