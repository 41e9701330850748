"""A run's labels, for the page: which are taken for which, and the least sure."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import polars as pl

from prefixflow.pipeline.looking.rows import ROW, Rows
from prefixflow.pipeline.looking.showing import shown_columns

_LABELS, _UNSURE, _OTHERS = 12, 10, "(others)"


class Matrix(NamedTuple):
    labels: list[str]
    lines: list[tuple[str, list[int]]]


class Labels(NamedTuple):
    task: str
    matrix: Matrix | None
    unsure: list[dict[str, Any]]


def labels_of(rows: Rows) -> Iterator[Labels]:
    """Sensitive rows are in neither."""
    sensitive = rows.run.sensitive_rows
    for task in rows.tasks:
        if (confidence := rows.confidence(task)) is not None and sensitive is not None:
            own = rows.results.filter(~pl.col(ROW).is_in(sensitive.implode()))
            own = own.select(ROW, answer=rows.answer(task), confidence=confidence).join(
                rows.verdicts(task), ROW, "left"
            )
            yield Labels(task, _matrix(own.drop_nulls("is_right")), _unsure(rows, own))


def _matrix(scored: pl.DataFrame) -> Matrix | None:
    """Of many labels, those with the most mistakes."""
    if scored.is_empty():
        return None
    scored = scored.with_columns(pl.col("answer").fill_null("(failed)"))
    mentions = pl.concat(scored.select("is_right", label=name) for name in ("expected", "answer"))
    mistakes = (
        mentions.group_by("label").agg((~pl.col("is_right")).sum()).sort("is_right", "label", descending=[True, False])
    )
    labels = sorted(mistakes["label"][:_LABELS]) + [_OTHERS] * (len(mistakes) > _LABELS)
    named = scored.select(
        pl.when(pl.col(n).is_in(labels)).then(n).otherwise(pl.lit(_OTHERS)).alias(n) for n in ("expected", "answer")
    )
    counts = {
        (expected, answer): count for expected, answer, count in named.group_by("expected", "answer").len().rows()
    }
    return Matrix(labels, [(expected, [counts.get((expected, answer), 0) for answer in labels]) for expected in labels])


def _unsure(rows: Rows, own: pl.DataFrame) -> list[dict[str, Any]]:
    least = own.drop_nulls("confidence").bottom_k(_UNSURE, by=["confidence", ROW]).sort(ROW)
    parts = rows.input_parts(shown_columns(rows), least[ROW])
    texts = {
        row: " | ".join(str(cell)[:200] for cell in cells if cell is not None)
        for part in parts
        for row, *cells in part.rows()
    }
    return [row | {"text": texts.get(row[ROW], "")} for row in least.sort("confidence").to_dicts()]
