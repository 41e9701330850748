"""Decides whether a similar row may answer for a new one. Similarity only finds the candidates."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from cachetools import LRUCache
from more_itertools import ilen, longest_common_prefix

from prefixflow.pipeline.caches.semantic.embedder import Cells, Embedder
from prefixflow.pipeline.caches.semantic.guards import difference
from prefixflow.pipeline.caches.semantic.verifiers import Pair, Verifier
from prefixflow.pipeline.job.semantic import SemanticSettings

_REMEMBERED_PAIRS = 50_000
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\s*\n\s*")
_CONTEXT_WORDS = 8


class Neighbor(NamedTuple):
    number: int
    similarity: float
    cells: Cells
    label: str | None = None
    """Its answer, in a task with labels."""


class Query(NamedTuple):
    cells: Cells
    neighbors: Sequence[Neighbor]
    """Nearest first."""


class Matcher:
    def __init__(self, embedder: Embedder, verifier: Verifier) -> None:
        self.embedder, self._verifier = embedder, verifier
        self._doubts: LRUCache[Pair, float] = LRUCache(_REMEMBERED_PAIRS)

    def matches(self, queries: Sequence[Query], settings: SemanticSettings) -> list[Neighbor | None]:
        """For each query, the neighbour whose answer it may take."""
        chosen = [candidate(query, settings) if agree(query.neighbors, settings) else None for query in queries]
        parts = [_parts(found.cells, q.cells) if found else [] for q, found in zip(queries, chosen, strict=True)]
        pairs = list(dict.fromkeys(pair for row in parts for pair in row))
        vectors = self.embedder.embed(pairs)
        close = [pair for pair, both in zip(pairs, vectors, strict=True) if both[0] @ both[1] >= settings.threshold]
        passed = {pair for pair, doubt in self._verify(close).items() if doubt < settings.max_doubt}
        return [found if passed.issuperset(row) else None for found, row in zip(chosen, parts, strict=True)]

    def _verify(self, pairs: list[Pair]) -> dict[Pair, float]:
        doubts = {pair: self._doubts[pair] for pair in pairs if pair in self._doubts}
        if new := [pair for pair in pairs if pair not in doubts]:
            doubts.update(zip(new, self._verifier(new), strict=True))
            self._doubts.update(doubts)
        return doubts


def candidate(query: Query, settings: SemanticSettings) -> Neighbor | None:
    """The nearest neighbour that is close enough and passes the guards in every column."""
    close = (neighbor for neighbor in query.neighbors if neighbor.similarity >= settings.threshold)
    return next((neighbor for neighbor in close if not any(map(difference, neighbor.cells, query.cells))), None)


def agree(neighbors: Sequence[Neighbor], settings: SemanticSettings) -> bool:
    least = min(settings.neighbor_threshold, settings.threshold)
    return len({neighbor.label for neighbor in neighbors if neighbor.similarity >= least}) <= 1


def _parts(stored: Cells, new: Cells) -> list[Pair]:
    return [pair for pair in map(differing_parts, stored, new) if any(pair)]


def differing_parts(first: str, second: str) -> tuple[str, str]:
    """Without the sentences that both have, and with only a few words of a common beginning and end.

    What they have in common would drown the rest, for embedder and verifier alike.
    """
    sentences, others = (_SENTENCE_END.split(text.strip()) for text in (first, second))
    one = " ".join(sentence for sentence in sentences if sentence not in others).split()
    other = " ".join(sentence for sentence in others if sentence not in sentences).split()
    start = _spare_words(one, other)
    one, other = one[start:], other[start:]
    end = _spare_words(one[::-1], other[::-1])
    return " ".join(one[: len(one) - end]), " ".join(other[: len(other) - end])


def _spare_words(one: list[str], other: list[str]) -> int:
    return max(0, ilen(longest_common_prefix([one, other])) - _CONTEXT_WORDS)
