"""An embedding model with its own pooling, which sentence-transformers reads from its folder."""

from typing import Any

import torch
from sentence_transformers import SentenceTransformer

from pumice._core import Error
from pumice.llm._errors import failing_as
from pumice.llm._export._tracing import Wrapper, is_close, trace, without_unused

_SAMPLES = ["Pumice floats.", "It is a Volcanic rock, full of holes."]


def _leave_out_prompt(_: Any, arguments: tuple[Any, ...]) -> None:
    """Pooling would first ask the mask on which side it is padded, which cannot be traced."""
    features = arguments[0]
    mask = features["attention_mask"]
    is_text = torch.arange(mask.shape[1]) >= features.pop("prompt_length", 0)
    features["attention_mask"] = mask * is_text


class _Embedder(Wrapper):
    def __init__(self, model: Any, others: dict[str, Any]) -> None:
        super().__init__(model)
        self._others, self._size = others, model.truncate_dim

    def forward(self, input_ids: Any, attention_mask: Any) -> Any:
        features = {**self._others, "input_ids": input_ids, "attention_mask": attention_mask}
        return self._forward(features)["sentence_embedding"][:, : self._size].float()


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
            expected = self._model.encode(_SAMPLES, convert_to_tensor=True)
            for part in self._model:
                if not getattr(part, "include_prompt", True):
                    part.register_forward_pre_hook(_leave_out_prompt)
            program = without_unused(trace(_Embedder(self._model, others), inputs, (sizes, sizes)))
            if not is_close(program.module()(*inputs), expected, self._model.dtype):
                raise Error(f"{self.name} gives other embeddings once it is exported")
        return program
