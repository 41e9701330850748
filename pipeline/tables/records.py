"""Formats that are read one row at a time, as Arrow batches."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import pyarrow as pa
from more_itertools import constrained_batches

from prefixflow.pipeline.tables.mixed import numbers_field
from prefixflow.pipeline.tables.source import BATCH_BYTES, BATCH_ROWS, FAULT, LINE

_PLAIN_TYPES: dict[type, pa.DataType] = {str: pa.large_string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_LONG = pa.uint64()
"""Stands for an integer that fits 64 bits, but would lose digits as a float."""


class Record(NamedTuple):
    line: int | None
    size: int
    values: dict[str, Any]
    fault: str | None = None


class RecordSource:
    """Without a schema, a column of one plain type gets that type, and any other is kept as JSON, unconverted."""

    def __init__(self, read: Callable[[], Iterable[Record]], schema: pa.Schema | None = None) -> None:
        self._read = read
        self.schema = _schema_of(read()) if schema is None else schema

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for records in constrained_batches(self._read(), BATCH_BYTES, BATCH_ROWS, attrgetter("size"), strict=False):
            arrays: dict[str, Any] = {
                LINE: pa.array([record.line for record in records], pa.int64()),
                FAULT: pa.array([record.fault for record in records], pa.string()),
            }
            for name in columns:
                kind, values = self.schema.field(name).type, [record.values.get(name) for record in records]
                arrays[name] = json_array(values) if kind == pa.json_() else pa.array(values, kind)
            yield pa.record_batch(arrays)


def json_array(values: Sequence[Any]) -> "pa.Array[Any]":
    array: pa.Array[Any] = pa.array([None if value is None else _to_json(value) for value in values], pa.json_())
    return array


def is_text(text: str) -> bool:
    """False for a lone surrogate, which JSON can spell and UTF-8 cannot."""
    return text.isascii() or text.encode(errors="replace").decode() == text


def field_of(name: str, values: Iterable[object]) -> "pa.Field[Any]":
    return _field(name, {_type_of(value) for value in values if value is not None})


def _schema_of(records: Iterable[Record]) -> pa.Schema:
    seen: defaultdict[str, set[pa.DataType]] = defaultdict(set)
    for record in records:
        for name, value in record.values.items():
            seen[name] |= set() if value is None else {_type_of(value)}
    return pa.schema([_field(name, types) for name, types in seen.items()])


def _field(name: str, types: set[pa.DataType]) -> "pa.Field[Any]":
    if types == {pa.int64(), pa.float64()}:
        return numbers_field(name)
    types = {pa.int64() if kind == _LONG else kind for kind in types}
    return pa.field(name, pa.json_() if len(types) > 1 else next(iter(types), pa.null()))


def _type_of(value: object) -> pa.DataType:
    if isinstance(value, int) and abs(value) > 2**53:
        return _LONG if -(2**63) <= value < 2**63 else pa.json_()
    if isinstance(value, str) and not is_text(value):
        return pa.json_()
    return _PLAIN_TYPES.get(type(value), pa.json_())


def _to_json(value: object) -> str:
    readable = json.dumps(value, ensure_ascii=False)
    return readable if is_text(readable) else json.dumps(value)
