"""The semantic cache at its default settings: hits and wrong hits on Banking77 and SNIPS, and near misses on PAWS."""

import argparse
import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from prefixflow.pipeline.caches.semantic.embedder import Cells, Embedder
from prefixflow.pipeline.caches.semantic.index import VectorIndex
from prefixflow.pipeline.caches.semantic.matcher import Matcher, Query
from prefixflow.pipeline.caches.semantic.trial import Example, neighbors_among
from prefixflow.pipeline.caches.semantic.verifiers import load_cross_encoder
from prefixflow.pipeline.job.semantic import SemanticSettings

SETTINGS = SemanticSettings()


def look_up(
    stored: Sequence[Example], rows: Sequence[Cells], embedder: Embedder, count: int, are_labels: bool
) -> list[Query]:
    """Each row with its nearest stored examples, numbered by their place in `stored`."""
    numbers = [number for number, example in enumerate(stored) if embedder.fits(example.cells)]
    if not numbers or not rows:
        return [Query(cells, []) for cells in rows]
    vectors = embedder.embed([stored[number].cells for number in numbers])
    index = VectorIndex(vectors[0].shape)
    index.add(numbers, vectors)

    return [
        Query(cells, neighbors_among(stored, index.nearest(vector, count), are_labels) if embedder.fits(cells) else [])
        for cells, vector in zip(rows, embedder.embed(rows), strict=True)
    ]


def examples(path: Path, label: str) -> list[Example]:
    return [Example((text,), answer) for text, answer in pl.read_parquet(path, columns=["text", label]).iter_rows()]


def with_noise(stored: Sequence[Example], share: float) -> list[Example]:
    """A share of the examples gets another label, at random."""
    chance, labels = random.Random(0), sorted({example.answer for example in stored})
    return [
        Example(cells, chance.choice([label for label in labels if label != answer]))
        if chance.random() < share
        else Example(cells, answer)
        for cells, answer in stored
    ]


def labelled(matcher: Matcher, stored: Sequence[Example], asked: Sequence[Example]) -> dict[str, Any]:
    queries = look_up(stored, [row.cells for row in asked], matcher.embedder, SETTINGS.neighbors, are_labels=True)
    matches = matcher.matches(queries, SETTINGS)
    wrong = [match.label != row.answer for match, row in zip(matches, asked, strict=True) if match]
    return {"stored": len(stored), "asked": len(asked), "hits": len(wrong), "wrong": sum(wrong)}


def paired(matcher: Matcher, pairs: pl.DataFrame) -> dict[str, Any]:
    """Each second sentence against a store of its first alone, so that no neighbours help."""
    rows = pairs.select("sentence1", "sentence2").rows()
    matcher.embedder.embed(rows)  # In one batch. The embedder remembers them.
    queries = [look_up([Example((one,), "")], [(other,)], matcher.embedder, 1, False)[0] for one, other in rows]
    return {"asked": len(rows), "hits": sum(match is not None for match in matcher.matches(queries, SETTINGS))}


def measure(matcher: Matcher, data: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    train, test = (examples(data / f"banking77_{part}.parquet", "category") for part in ("train", "test"))
    yield "Banking77", labelled(matcher, train, test)
    paws = pl.read_parquet(data / "paws_dev.parquet")
    yield "PAWS, different meanings", paired(matcher, paws.filter(label=0))
    yield "PAWS, paraphrases", paired(matcher, paws.filter(label=1))
    for size in (3000, 1000):
        yield "Banking77, smaller", labelled(matcher, random.Random(0).sample(train, size), test)
    for share in (0.1, 0.3):
        yield f"Banking77, {share:.0%} of labels wrong", labelled(matcher, with_noise(train, share), test)
    train, test = (examples(data / f"snips_{part}.parquet", "intent") for part in ("train", "test"))
    yield "SNIPS", labelled(matcher, train, test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data",
        type=Path,
        help="a folder of Parquet files: banking77_{train,test} (text, category), snips_{train,test} (text, intent) "
        "and paws_dev (sentence1, sentence2, label)",
    )
    data = parser.parse_args().data
    for name, figures in measure(Matcher(Embedder(SETTINGS.embedder), load_cross_encoder(SETTINGS.verifier)), data):
        print(json.dumps({"set": name, **figures}), flush=True)


if __name__ == "__main__":
    main()
