"""Texts to vectors."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from pumice._core import Error
from pumice.llm._checkpoint import Checkpoint

_BATCH_TOKENS = 4096
_STEP = 8  # of padded lengths, so that few shapes occur


class EmbeddingModel:
    """It pools as its own folder says, or else takes the mean. `pumice.serve.load` makes one."""

    device: str
    context_length: int

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self.context_length = checkpoint, checkpoint.context_length
        self._model = checkpoint.load()
        self.device = self._model.device

    def tokenize(self, text: str | Sequence[int]) -> list[int]:
        """Raises ContextError if it is longer than the model reads."""
        if isinstance(text, str):
            text = self._checkpoint.settings["prefix"] + text
        return self._checkpoint.encode(text, chat=False)[0]

    def embed(
        self, texts: Sequence[str | Sequence[int]], on_progress: Callable[[int], None] | None = None
    ) -> NDArray[np.float32]:
        """A row for each text or list of token ids. `on_progress` is given each batch's size."""
        if isinstance(texts, str):
            raise Error("embed takes a list of texts")
        vectors = np.empty((len(texts), self._model.outputs[0].shape[1]), np.float32)
        for rows, own in self._batches([self.tokenize(text) for text in texts]):
            vectors[rows] = own
            if on_progress:
                on_progress(len(rows))
        return vectors

    def _batches(self, texts: list[list[int]]) -> Iterator[tuple[list[int], NDArray[np.float32]]]:
        order = sorted(range(len(texts)), key=lambda row: -len(texts[row]))
        while order:
            length = min(-(-len(texts[order[0]]) // _STEP) * _STEP, self.context_length)
            count = max(_BATCH_TOKENS // length, 1)
            rows, order = order[:count], order[count:]
            tokens, mask = np.zeros((2, len(rows), length), np.int64)
            for place, row in enumerate(rows):
                tokens[place, : len(texts[row])], mask[place, : len(texts[row])] = texts[row], 1
            vectors = self._model(tokens, mask)
            if not np.isfinite(vectors).all():
                raise Error(
                    "the model's embeddings are not finite; "
                    "use the dtype float32 and the precision model"
                )
            yield rows, vectors
