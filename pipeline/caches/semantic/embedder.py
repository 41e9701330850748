"""A row's own values as vectors, one for each column."""

from collections.abc import Sequence

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from prefixflow.pipeline.tasks.fitting.rankers import load_embedder

Cells = tuple[str, ...]
Vectors = NDArray[np.float32]

_REMEMBERED_TEXTS = 50_000


class Embedder:
    def __init__(self, name: str) -> None:
        self._model = load_embedder(name)
        self._known: LRUCache[str, Vectors] = LRUCache(_REMEMBERED_TEXTS)

    def fits(self, cells: Cells) -> bool:
        """Whether the model reads every value to its end."""
        tokenizer, window = self._model.tokenizer, self._model.max_seq_length
        return all(len(tokenizer.encode(text, truncation=True, max_length=window + 1)) <= window for text in cells)

    def embed(self, rows: Sequence[Cells]) -> list[Vectors]:
        """For each row its unit vectors, as [columns, dimensions]."""
        found = {text: self._known.get(text) for cells in rows for text in cells}
        if new := [text for text, vector in found.items() if vector is None]:
            vectors = self._model.encode(new, normalize_embeddings=True, show_progress_bar=False)
            found.update(zip(new, vectors, strict=True))
            self._known.update(zip(new, vectors, strict=True))
        return [np.array([found[text] for text in cells], np.float32) for cells in rows]
