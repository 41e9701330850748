"""Ranks a text's chunks against a query."""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.tasks.finding.terms import terms

Scorer = Callable[[str], NDArray[np.float32]]
"""A query to a score for each chunk."""


def check_embedder(key: str) -> None:
    if find_spec("sentence_transformers") is None:
        raise JobError(f"'{key}' needs an extra: pip install 'prefixflow[embeddings]'")


def index_chunks(chunks: list[str], embedder: str | None) -> Scorer:
    return _index_embeddings(embedder, chunks) if embedder else _index_words(chunks)


def _index_words(chunks: list[str]) -> Scorer:
    import bm25s  # It brings scipy, which most jobs need not wait for.

    index = bm25s.BM25()
    # An index needs a word, and no query has the blank one.
    index.index([_stems_and_words(chunk) or [" "] for chunk in chunks], show_progress=False)
    return lambda query: index.get_scores_from_ids(index.get_tokens_ids(_stems_and_words(query)))


def _stems_and_words(text: str) -> list[str]:
    """A stem alone would take `contract` for `contractor`, so a word that is the same counts twice."""
    return terms(text) + terms(text, whole=True)


def _index_embeddings(name: str, chunks: list[str]) -> Scorer:
    embedder = load_embedder(name)
    vectors: NDArray[np.float32] = embedder.encode_document(chunks, normalize_embeddings=True, show_progress_bar=False)
    return lambda query: vectors @ embedder.encode_query(query, normalize_embeddings=True, show_progress_bar=False)


@cache
def load_embedder(name: str) -> Any:
    from sentence_transformers import SentenceTransformer

    try:
        return SentenceTransformer(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise JobError(f"cannot load the embedder {name}: {error}") from None
