"""Arrow batches as rows of Python values."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import Any

import numpy as np
import pyarrow as pa
from more_itertools import consume

from prefixflow.pipeline import limits
from prefixflow.pipeline.documents.document import Pages
from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.tables.arrow import json_value, plain_bytes, python_values
from prefixflow.pipeline.tables.mixed import untyped_files
from prefixflow.pipeline.tables.source import CODE, FAULT, LINE, PAGES
from prefixflow.pipeline.tables.table import FILE
from prefixflow.pipeline.templates.untyped import Untyped

Mending = Callable[[Any], Any]
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
HELD_BYTES = 32 << 20
"""The most that whoever gathers rows should hold, by their `size`."""
_BYTES_AT_ONCE = 4 << 20
"""Short texts take ten times their bytes as Python's values."""


@dataclass(slots=True)
class Row:
    index: int
    place: str
    """Where a user finds it."""
    cells: dict[str, Any]
    fault: str | None = None
    size: int = field(default=0, compare=False)
    """About the bytes of its cells: the mean of the rows that were read with it."""
    fault_code: str | None = None
    pages: Pages | None = None
    """These two are a document's."""
    calibrates: str | None = None
    """For a known row, which is in no result: the task whose calibration it serves."""
    _checked: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def check(self) -> None:
        if self.fault:
            raise RowError(self.fault_code or "unreadable_row", f"the row cannot be read: {self.fault}")

    def __getitem__(self, column: str) -> Any:
        """A cell, with bytes as text and NaN as null. Raises `RowError` if it cannot be read."""
        if (value := self.cells.get(column)) is None:
            return None
        if isinstance(value, str) and value.isascii() and len(value) <= limits.CELL_CHARACTERS:
            return value
        try:
            if column not in self._checked:
                self._checked[column] = _within_limits(value, column)
            return self._checked[column]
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
    for batch, size in _in_parts(batches, columns):
        values = [cell_values(batch[name]) for name in (FILE, LINE, FAULT, *columns)]
        for column, own in zip(columns, values[3:], strict=True):
            if files := untyped_files(batch.field(column)):
                pairs = zip(values[0], own, strict=True)
                own[:] = [Untyped(cell) if file in files and isinstance(cell, str) else cell for file, cell in pairs]
        nulls = [[None] * len(batch)] * 2
        of_documents = [batch[CODE].to_pylist(), batch[PAGES].to_pylist()] if CODE in batch.schema.names else nulls
        for code, pages, file, line, fault, *cells in zip(*of_documents, *values, strict=True):
            place = f"row {index}" + (f" ({file}, line {line})" if line else "")
            yield Row(index, place, dict(zip(columns, cells, strict=True)), fault, size, code, pages)
            index += 1


def _in_parts(batches: Iterable[pa.RecordBatch], columns: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, int]]:
    """Each with the mean size of a row."""
    for batch in filter(len, batches):
        size = 1 + sum(plain_bytes(batch[name]) for name in columns) // len(batch)
        rows = max(1, _BYTES_AT_ONCE // size)
        yield from ((batch.slice(start, rows), size) for start in range(0, len(batch), rows))


def cell_values(array: "pa.Array[Any]") -> list[Any]:
    """Values as their owner knows them, where Arrow's way into Python would show how they are stored."""
    values = python_values(array)
    mend = None if array.type == pa.json_() else _mending(array.type)
    return [_mended(mend, value) for value in values] if mend else values


def _mended(mend: Mending | None, value: Any) -> Any:
    return value if mend is None or value is None else mend(value)


def _mending(kind: pa.DataType) -> Mending | None:
    """None for a type whose values are right as they are."""
    if isinstance(kind, pa.JsonType):
        return json_value
    if kind in (pa.float16(), pa.float32()):  # With the fewest digits that give the same bits.
        narrow = np.float16 if kind == pa.float16() else np.float32
        return lambda number: float(str(narrow(number)))
    if isinstance(kind, pa.StructType):
        fields = {each.name: mend for each in kind if (mend := _mending(each.type))}
        return (lambda struct: {k: _mended(fields.get(k), v) for k, v in struct.items()}) if fields else None
    if isinstance(kind, pa.MapType):
        item = _mending(kind.item_type)
        return lambda pairs: _object([[key, _mended(item, value)] for key, value in map(_pair, pairs)])
    if isinstance(kind, _LISTS):
        item = _mending(kind.value_type)
        return (lambda values: [_mended(item, value) for value in values]) if item else None
    if isinstance(kind, pa.DictionaryType):
        return _mending(kind.value_type)
    return _mending(kind.storage_type) if isinstance(kind, pa.FixedShapeTensorType) else None


def _pair(entry: Any) -> Any:
    """`python_values` gives a map's entries as structs if Python cannot hold one of them."""
    return entry.values() if isinstance(entry, dict) else entry


def _object(pairs: list[list[Any]]) -> Any:
    """A map stays a list of pairs if its keys repeat, or are not text."""
    named = {key: value for key, value in pairs if isinstance(key, str)}
    return named if len(named) == len(pairs) else pairs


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
        if isinstance(value, list) and set(map(type, value)) == {str}:  # Such as labels: all in one go.
            sizes.append(sum(map(len, value)))
            consume(map(str.encode, filterfalse(str.isascii, value)))
            return value
        if isinstance(value, list):
            return [_checked(item, sizes, levels - 1) for item in value]
        return {_checked(key, sizes, 0): _checked(item, sizes, levels - 1) for key, item in value.items()}
    return value
