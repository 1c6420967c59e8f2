"""An embedding model with its own pooling, which sentence-transformers reads from its folder."""

from typing import Any

import torch
from sentence_transformers import SentenceTransformer

from pumice._core import Error
from pumice.llm._errors import failing_as
from pumice.llm._export._tracing import Wrapper, is_close, trace, without_unused

_SAMPLES = ["Pumice floats.", "It is a Volcanic rock, full of holes."]


class _Embedder(Wrapper):
    def __init__(self, model: Any, others: dict[str, Any]) -> None:
        super().__init__(model)
        self._others = others

    def forward(self, input_ids: Any, attention_mask: Any) -> Any:
        features = {**self._others, "input_ids": input_ids, "attention_mask": attention_mask}
        return self._forward(features)["sentence_embedding"].float()


class SentenceModel:
    kind = "embedding"

    def __init__(self, name: str, dtype: str) -> None:
        self.name = name
        self._model = SentenceTransformer(name, device="cpu", model_kwargs={"dtype": dtype}).eval()
        self.tokenizer, self.config = self._model.tokenizer, self._model.transformers_model.config
        self.context_length = self._model.max_seq_length
        self._prefix = self._model.prompts.get(self._model.default_prompt_name, "")

    def settings(self) -> dict[str, Any]:
        return {"prefix": self._prefix}

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def trace(self) -> Any:
        """It takes texts that are padded on the right, as the model's own calls may not be."""
        rows = [torch.tensor(self.tokenizer.encode(self._prefix + text)) for text in _SAMPLES]
        rows = [row[: self.context_length] for row in rows]
        inputs = tuple(
            torch.nn.utils.rnn.pad_sequence(parts, batch_first=True)
            for parts in (rows, [torch.ones_like(row) for row in rows])
        )
        sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC(max=self.context_length)}
        with failing_as(f"export {self.name}"):
            own = self._model.preprocess(_SAMPLES, prompt=self._prefix or None)
            others = {key: own[key] for key in ("modality", "prompt_length") if key in own}
            program = without_unused(trace(_Embedder(self._model, others), inputs, (sizes, sizes)))
            expected = self._model.encode(_SAMPLES, convert_to_tensor=True)
            if not is_close(program.module()(*inputs), expected, self._model.dtype):
                raise Error(f"{self.name} gives other embeddings once it is exported")
        return program
