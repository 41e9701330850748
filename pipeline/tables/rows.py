"""Arrow batches as rows of Python values."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.tables.arrow import python_values
from prefixflow.pipeline.tables.source import FAULT, LINE
from prefixflow.pipeline.tables.table import FILE


@dataclass(frozen=True, slots=True)
class Row:
    index: int
    place: str
    """Where a user finds it."""
    cells: dict[str, Any]
    fault: str | None = None

    def check(self) -> None:
        if self.fault:
            raise RowError("unreadable_row", f"the row cannot be read: {self.fault}")

    def __getitem__(self, column: str) -> Any:
        """A cell, with bytes as text. Raises `RowError` if it cannot be read."""
        try:
            return _checked(self.cells.get(column))
        except UnicodeError:
            reason = "it has a lone surrogate or bytes that are not UTF-8"
            raise RowError("invalid_text", f"column '{column}' is not valid text: {reason}") from None

    def text(self, column: str) -> str:
        value = self[column]
        if value is None:
            raise RowError("null_value", f"column '{column}' is null")
        if not isinstance(value, str):
            raise RowError("invalid_text", f"column '{column}' must be text, not {describe(value)}")
        return value

    def nested(self, column: str) -> Any:
        """A cell that holds a list or an object, either as such or as JSON text."""
        value = self[column]
        if not isinstance(value, str):
            return value
        try:
            return _checked(json.loads(value))
        except (ValueError, RecursionError) as error:
            raise RowError("invalid_json", f"column '{column}' is text, but not valid JSON: {error}") from None


def describe(value: object) -> str:
    """What kind of value this is, for a message."""
    kinds = {type(None): "null", bool: "a boolean", int: "a number", float: "a number", str: "text", dict: "an object"}
    return kinds.get(type(value), f"a {type(value).__name__}")


def read_rows(batches: Iterable[pa.RecordBatch], columns: Sequence[str]) -> Iterator[Row]:
    index = 0
    for batch in batches:
        values = [python_values(batch[name]) for name in (FILE, LINE, FAULT, *columns)]
        for file, line, fault, *cells in zip(*values, strict=True):
            place = f"row {index}" + (f" ({file}, line {line})" if line else "")
            yield Row(index, place, dict(zip(columns, cells, strict=True)), fault)
            index += 1


def _checked(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, str) and not value.isascii():
        value.encode()
    elif isinstance(value, list):
        return [_checked(item) for item in value]
    elif isinstance(value, dict):
        return {_checked(key): _checked(item) for key, item in value.items()}
    return value
