"""Texts to vectors."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from pumice._core import Error
from pumice.llm._checkpoint import Checkpoint
from pumice.llm._errors import ContextError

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

    def tokenize(self, texts: Sequence[str | Sequence[int]]) -> list[list[int]]:
        """Raises ContextError if one is longer than the model reads."""
        if isinstance(texts, str):
            raise Error("an embedding model takes a list of texts")
        prefix, rows = self._checkpoint.settings["prefix"], list[list[int]]()
        try:
            for text in texts:
                own = prefix + text if isinstance(text, str) else text
                rows.append(self._checkpoint.encode(own, chat=False)[0])
        except ContextError as error:
            raise ContextError(
                f"input {len(rows)} is longer than the {self.context_length} tokens that this "
                "model reads; split it"
            ) from error
        return rows

    def embed(
        self, texts: Sequence[str | Sequence[int]], on_progress: Callable[[int], None] | None = None
    ) -> NDArray[np.float32]:
        """A row for each text or list of token ids. `on_progress` is given each batch's size."""
        vectors = np.empty((len(texts), self._model.outputs[0].shape[1]), np.float32)
        for rows, own in self._batches(self.tokenize(texts)):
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
