"""What a night changes in the table. Rows are compared by hashes, so the table itself is never read for it."""

import datetime
import hashlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import polars as pl

from prefixflow.pipeline.tables.ids import is_older

_REMEMBERED = pl.Schema(
    {"key": pl.String, "input": pl.UInt64, "seen_on": pl.Date, "answered_on": pl.Date, "newest": pl.String}
)
_WAS = " was"


def hashes(texts: Iterable[str | None]) -> pl.Series:
    """The same in every release, which Polars' own are not."""
    digests = (text if text is None else hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts)
    return pl.Series([digest and int.from_bytes(digest) for digest in digests], dtype=pl.UInt64)


def answer_column(task: str) -> str:
    return f"answer {task}"


class Night(NamedTuple):
    rows: pl.DataFrame
    """Tonight's `row`, `key` and `answered_on`, of those that go into the table."""
    remembered: pl.DataFrame
    changes: pl.DataFrame
    """Each `key` and its `change`."""
    same_inputs: pl.Series
    """The `change`, or null, of each of tonight's rows whose input is as it was."""

    @property
    def counts(self) -> dict[str, int]:
        kinds = {"new": "new", "edited": "edited", "removed": "removed", "changed_answers": "changed_answer"}
        return {name: len(self.changes.filter(change=kind)) for name, kind in kinds.items()}


def compare(
    tonight: pl.DataFrame,
    before: pl.DataFrame | None,
    date: datetime.date,
    is_whole: bool,
    patches: Mapping[str, Mapping[str, str | None]],
) -> Night:
    """`tonight` has each `row`, `key`, `input` and answer. `patches` has new answers for rows that stay."""
    answers = [name for name in tonight.columns if name.startswith(answer_column(""))]
    before = pl.DataFrame(schema=_REMEMBERED) if before is None else before
    shared = [name for name in answers if name in before.columns]
    both = tonight.join(before.select("key", pl.exclude("key").name.suffix(_WAS)), "key", "left", maintain_order="left")
    both = both.filter((pl.col("seen_on" + _WAS) <= date).fill_null(True))
    if not is_whole:
        versions = both.filter(pl.col("newest") != pl.col("newest" + _WAS)).select("row", "newest", "newest" + _WAS)
        both = both.filter(~pl.col("row").is_in([row for row, *times in versions.iter_rows() if is_older(*times)]))
    is_new, is_edited = pl.col("seen_on" + _WAS).is_null(), pl.col("input") != pl.col("input" + _WAS)
    differs = pl.any_horizontal(False, *(pl.col(name).ne_missing(pl.col(name + _WAS)) for name in shared))
    is_answered = (
        is_new
        | differs
        | pl.any_horizontal(False, *(pl.col(name).is_not_null() for name in answers if name not in shared))
    )
    both = both.with_columns(
        change=pl.when(is_new)
        .then(pl.lit("new"))
        .when(is_edited)
        .then(pl.lit("edited"))
        .when(differs)
        .then(pl.lit("changed_answer")),
        answered_on=pl.when(is_answered).then(pl.lit(date)).otherwise("answered_on" + _WAS),
        seen_on=pl.lit(date),
    )
    others = before.join(both, "key", "anti")
    remembered, changes = [both.select(*_REMEMBERED, *answers)], [both.select("key", "change").drop_nulls()]
    if is_whole:
        changes.append(others.select("key", change=pl.lit("removed")))
    else:
        is_patched = pl.col("key").is_in(pl.Series(list(patches), dtype=pl.String).implode())
        remembered += [others.filter(~is_patched), _patched(others.filter(is_patched), patches, date)]
        changes.append(remembered[-1].select("key", change=pl.lit("changed_answer")))
    same_inputs = both.filter(~is_edited)["change"]
    return Night(
        both.select("row", "key", "answered_on"), pl.concat(remembered, how="diagonal"), pl.concat(changes), same_inputs
    )


def _patched(rows: pl.DataFrame, patches: Mapping[str, Mapping[str, str | None]], date: datetime.date) -> pl.DataFrame:
    columns = {answer_column(task): pl.UInt64 for own in patches.values() for task in own}
    cells = [
        row
        | {"answered_on": date}
        | dict(zip(map(answer_column, patches[row["key"]]), hashes(patches[row["key"]].values()), strict=True))
        for row in rows.iter_rows(named=True)
    ]
    return pl.DataFrame(cells, dict(rows.schema) | columns)
