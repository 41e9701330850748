"""The matcher on rows whose right answers are known, with no cache behind it."""

from collections.abc import Sequence
from typing import NamedTuple

from prefixflow.pipeline.caches.semantic.embedder import Cells, Embedder
from prefixflow.pipeline.caches.semantic.index import VectorIndex
from prefixflow.pipeline.caches.semantic.matcher import Neighbor, Query


class Example(NamedTuple):
    cells: Cells
    answer: str


def look_back(rows: Sequence[Example], embedder: Embedder, count: int, are_labels: bool) -> list[Query]:
    """Each row with the nearest of the rows before it. There must be a row."""
    vectors = embedder.embed([row.cells for row in rows])
    index, queries = VectorIndex(vectors[0].shape), []
    for number, (row, vector) in enumerate(zip(rows, vectors, strict=True)):
        found = []
        if embedder.fits(row.cells):
            found = index.nearest(vector, count)
            index.add([number], [vector])
        queries.append(Query(row.cells, neighbors_among(rows, found, are_labels)))
    return queries


def neighbors_among(stored: Sequence[Example], found: list[tuple[int, float]], are_labels: bool) -> list[Neighbor]:
    return [
        Neighbor(number, similarity, stored[number].cells, stored[number].answer if are_labels else None)
        for number, similarity in found
    ]
