"""Rows by their id: one spelling for it, and one row for each."""

import datetime
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.tables.rows import cell_values
from prefixflow.pipeline.tables.sampling import Batches, Indices, only
from prefixflow.pipeline.tables.source import FAULT


def id_text(value: Any) -> str | None:
    """The same for 12, 12.0 and "12", since one night's file may have other types than the next."""
    if isinstance(value, float):
        value = int(value) if value.is_integer() else None if value != value else value
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return None if value is None else text.strip() or None


def id_texts(ids: "pa.Array[Any]") -> pl.Series:
    if pa.types.is_integer(ids.type):
        return pl.Series("key", ids).cast(pl.String)
    return pl.Series("key", list(map(id_text, cell_values(ids))), pl.String)


def read_ids(batches: Batches, id: str) -> pl.DataFrame:
    """Each `row`, its `key`, and whether it `is_read`."""
    parts = [pl.DataFrame({"key": id_texts(batch[id]), "is_read": batch[FAULT].is_null()}) for batch in batches()]
    return pl.concat([pl.DataFrame(schema={"key": pl.String, "is_read": pl.Boolean}), *parts]).with_row_index("row")


def one_for_each_id(ids: pl.DataFrame, batches: Batches, newest: str | None) -> Indices | None:
    """The rows to run, or None for all. Raises `JobError`."""
    for row in ids.filter(pl.col("key").is_null(), "is_read")["row"][:1]:
        raise JobError(f"id: row {row} has none, and each row needs one")
    if (repeated := ids.filter(pl.col("key").is_duplicated(), pl.col("key").is_not_null())).is_empty():
        return None
    rows = repeated["row"].to_numpy().astype(np.int64)
    if not newest:
        first, second = repeated.filter(key=repeated["key"][0])["row"][:2]
        raise JobError(
            f"id: rows {first} and {second} have the same one. To run only the latest, name its column in 'newest'."
        )
    latest: dict[str, tuple[Any, int, int]] = {}
    ties: dict[str, tuple[int, int]] = {}
    values = (cells for batch in only(batches, rows) for cells in _times_and_contents(batch, newest))
    for row, key, (cell, contents) in zip(rows.tolist(), repeated["key"], values, strict=True):
        try:
            time, before = _in_order(cell), latest.get(key)
            if before is None or time > before[0]:
                latest[key] = time, row, contents
                ties.pop(key, None)
            elif time == before[0] and contents != before[2]:
                ties[key] = before[1], row
        except (TypeError, ValueError):
            raise JobError(
                f"newest: row {row} repeats an id, so its '{newest}' must be a number or an ISO time, like the others'"
            ) from None
    for first, second in ties.values():
        raise JobError(f"newest: rows {first} and {second} differ, but have the same id and the same '{newest}'")
    return np.setdiff1d(np.arange(len(ids)), np.setdiff1d(rows, [row for _, row, _ in latest.values()]))


def _times_and_contents(batch: pa.RecordBatch, newest: str) -> Iterator[tuple[Any, int]]:
    columns = (cell_values(batch[name]) for name in batch.schema.names if not name.startswith("\0"))
    return zip(cell_values(batch[newest]), (hash(repr(cells)) for cells in zip(*columns, strict=True)), strict=True)


def is_older(time: str | None, other: str | None) -> bool:
    """Of two values of `newest`, as text. False where they cannot be compared."""
    with suppress(TypeError, ValueError):
        return bool(_in_order(time) < _in_order(other))
    return False


def _in_order(value: Any) -> Any:
    """As text, 9 would come after 10, and a time's zone would not count."""
    if value is None or value != value:
        raise ValueError
    if isinstance(value, str):
        with suppress(ArithmeticError):
            return _in_order(Decimal(value))
        return datetime.datetime.fromisoformat(value.strip())
    return value
