"""Arrow batches as rows of Python values."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from prefixflow.pipeline import limits
from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.tables.cells import cell_values
from prefixflow.pipeline.tables.mixed import untyped_files
from prefixflow.pipeline.tables.source import FAULT, LINE
from prefixflow.pipeline.tables.table import FILE
from prefixflow.pipeline.templates.untyped import Untyped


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
        """A cell, with bytes as text and NaN as null. Raises `RowError` if it cannot be read."""
        value = self.cells.get(column)
        try:
            return None if value is None else _within_limits(value, column)
        except UnicodeError:
            reason = "it has a lone surrogate or bytes that are not UTF-8"
            raise RowError("invalid_text", f"column '{column}' is not valid text: {reason}") from None

    def text(self, column: str) -> str:
        value = self[column]
        if value is None:
            raise RowError("null_value", f"column '{column}' is null")
        if not isinstance(value, str):
            raise RowError("invalid_text", f"column '{column}' must be text, not {describe(value)}")
        return str(value)

    def nested(self, column: str) -> Any:
        """A cell that holds a list or an object, either as such or as JSON text. Blank text is null."""
        value = self[column]
        if not isinstance(value, str):
            return value
        if not value.strip():
            return None
        try:
            return _within_limits(json.loads(value), column)
        except (ValueError, RecursionError) as error:
            raise RowError("invalid_json", f"column '{column}' is text, but not valid JSON: {error}") from None


def describe(value: object) -> str:
    """What kind of value this is, for a message."""
    kinds = {type(None): "null", bool: "a boolean", int: "a number", float: "a number", str: "text", dict: "an object"}
    return kinds.get(type(value), f"a {type(value).__name__}")


def read_rows(batches: Iterable[pa.RecordBatch], columns: Sequence[str], index: int = 0) -> Iterator[Row]:
    """`index` is the first row's."""
    for batch in batches:
        values = [cell_values(batch[name]) for name in (FILE, LINE, FAULT, *columns)]
        for column, own in zip(columns, values[3:], strict=True):
            if files := untyped_files(batch.field(column)):
                pairs = zip(values[0], own, strict=True)
                own[:] = [Untyped(cell) if file in files and isinstance(cell, str) else cell for file, cell in pairs]
        for file, line, fault, *cells in zip(*values, strict=True):
            place = f"row {index}" + (f" ({file}, line {line})" if line else "")
            yield Row(index, place, dict(zip(columns, cells, strict=True)), fault)
            index += 1


def _within_limits(value: Any, column: str) -> Any:
    sizes: list[int] = []
    try:
        value = _checked(value, sizes, limits.DEPTH)
    except RecursionError:
        raise RowError(
            "too_large", f"column '{column}' nests deeper than the limit of {limits.DEPTH} levels; flatten it"
        ) from None
    if (size := sum(sizes)) > limits.CELL_CHARACTERS:
        excess = f"{size:,} characters, but the limit is {limits.CELL_CHARACTERS:,}"
        raise RowError("too_large", f"column '{column}' has {excess}; split it over several rows")
    return value


def _checked(value: Any, sizes: list[int], levels: int) -> Any:
    """The length of each text goes to `sizes`. Raises `RecursionError` below so many `levels`."""
    if isinstance(value, bytes):
        value = value.decode()
    if isinstance(value, str):
        sizes.append(len(value))
        if not value.isascii():
            value.encode()
    elif isinstance(value, float) and math.isnan(value):
        return None
    elif isinstance(value, list | dict):
        if not levels:
            raise RecursionError
        if isinstance(value, list):
            return [_checked(item, sizes, levels - 1) for item in value]
        return {_checked(key, sizes, 0): _checked(item, sizes, levels - 1) for key, item in value.items()}
    return value
