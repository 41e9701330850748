"""A column in types that every reader has."""

import json
from contextlib import suppress
from typing import Any

import polars as pl
import pyarrow as pa

from prefixflow.pipeline.tables.rows import cell_values


def plain_series(array: "pa.Array[Any]") -> pl.Series:
    """Text, numbers and booleans as they are, and anything else as text."""
    kind = array.type
    if pa.types.is_integer(kind) or kind in (
        pa.float64(),
        pa.bool_(),
        pa.string(),
        pa.large_string(),
        pa.string_view(),
    ):
        with suppress(pa.ArrowInvalid):
            array.validate(full=True)
            return pl.Series(array)
    return pl.Series([_text(value) for value in cell_values(array)], dtype=pl.String)


def _text(value: Any) -> str | None:
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return None if value is None else text.encode(errors="replace").decode()
