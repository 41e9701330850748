"""`nearest_examples`: the examples of a row's group, which it shares with other rows, and then a few of its own."""

import hashlib
import math
import warnings
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from prefixflow.pipeline.answers.calibration import Floats
from prefixflow.pipeline.prompts.layout import Shot
from prefixflow.pipeline.tasks.expected import plain_text
from prefixflow.pipeline.tasks.fitting.rankers import load_embedder
from prefixflow.pipeline.tasks.fitting.window import key_of

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
OWN_EXAMPLES, OWN_SHARE = 3, 0.5
"""The most that are a row's own."""
_VOTE_SOFTNESS = 0.05
"""An example whose similarity is lower by this has 1/e of the weight."""
_REMEMBERED_ROWS = 100_000

Vectors = NDArray[np.float32]


class Pick(NamedTuple):
    examples: NDArray[np.int32]
    """Places in the pool. The nearest is last."""
    votes: Vectors
    """For each label, about how near its examples are."""


class Pool:
    """What it picks depends on the row's text and the set of examples alone."""

    def __init__(self, examples: Iterable[Shot], count: int, labels: Sequence[str], embedder: str | None) -> None:
        self.examples = sorted(set(examples), key=lambda shot: hashlib.sha256(ascii(shot).encode()).digest())
        self._embedder, self._count = embedder or EMBEDDER, min(count, len(self.examples))
        self._shared = self._count - min(OWN_EXAMPLES, math.ceil(OWN_SHARE * self._count))
        self._places: dict[str, list[int]] = {}
        for place, shot in enumerate(self.examples):
            self._places.setdefault(plain_text(shot.user), []).append(place)
        numbers = {label: number for number, label in enumerate(labels)}
        self._classes, self._labels = np.array([numbers.get(shot.assistant, 0) for shot in self.examples]), len(labels)
        self._picks: LRUCache[bytes, Pick] = LRUCache(_REMEMBERED_ROWS)

    def prepare(self, rows: Iterable[Sequence[str]]) -> None:
        """Embeds many rows at once. Each is its text, and then other texts by which an example could be that row."""
        new = {key: texts for texts in rows if (key := key_of(*texts)) not in self._picks}
        for (key, texts), vector in zip(new.items(), self._embed([own[0] for own in new.values()]), strict=True):
            self._picks[key] = self._pick(
                vector, {at for text in texts for at in self._places.get(plain_text(text), ())}
            )

    def pick(self, texts: Sequence[str]) -> Pick:
        self.prepare([texts])
        return self._picks[key_of(*texts)]

    def _pick(self, vector: Vectors, itself: set[int]) -> Pick:
        similarities, (centers, members) = self._vectors @ vector, self._groups
        similarities[list(itself)] = -np.inf
        own = np.argsort(-similarities, kind="stable")[
            : min(self._count - self._shared, len(similarities) - len(itself))
        ]
        group = members[np.argmax(centers @ vector)][: self._shared + len(itself)]
        shared = [place for place in group if place not in itself][: self._shared]
        weights = np.exp((similarities.astype(float) - 1) / _VOTE_SOFTNESS)
        votes = np.log(np.bincount(self._classes, weights, self._labels) + np.exp(-1 / _VOTE_SOFTNESS))
        return Pick(np.array([*shared[::-1], *own[::-1]], np.int32), (votes - votes.mean()).astype(np.float32))

    def _embed(self, texts: list[str]) -> Vectors:
        if not texts:
            return np.empty((0, 0), np.float32)
        vectors: Vectors = load_embedder(self._embedder).encode(
            texts, normalize_embeddings=True, show_progress_bar=False
        )
        return vectors

    @cached_property
    def _vectors(self) -> Vectors:
        return self._embed([shot.user for shot in self.examples])

    @cached_property
    def _groups(self) -> tuple[Floats, list[list[int]]]:
        """Each one's center, and the examples from the nearest to it. Together they show the pool about once."""
        from sklearn.cluster import KMeans

        count = min(round(len(self.examples) / max(1, self._shared)), 256) if self._shared else 1
        with warnings.catch_warnings(action="ignore"):  # Examples with one text give fewer groups, which is fine.
            centers = KMeans(count, n_init=1, random_state=0).fit(self._vectors.astype(float)).cluster_centers_
        centers /= np.linalg.norm(centers, axis=1, keepdims=True)
        return centers, np.argsort(-centers @ self._vectors.T, kind="stable")[:, : 2 * self._count + 64].tolist()
