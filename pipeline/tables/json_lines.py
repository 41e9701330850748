"""JSON Lines, with each value as it was written and each bad line a fault of its own row."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from prefixflow.pipeline.tables.source import BATCH_BYTES, BATCH_ROWS, FAULT, LINE

_PLAIN_TYPES: dict[type, pa.DataType] = {str: pa.large_string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


class _Line(NamedTuple):
    number: int
    size: int
    values: dict[str, Any]
    fault: str | None


class JsonLinesSource:
    """A column of one plain type gets that type. Any other is kept as JSON, so that no value is converted."""

    def __init__(self, path: Path) -> None:
        self._path = path
        seen: defaultdict[str, set[pa.DataType]] = defaultdict(set)
        for line in self._lines():
            for name, value in line.values.items():
                seen[name] |= set() if value is None else {_type_of(value)}
        self.schema = pa.schema(
            [(name, pa.json_() if len(types) > 1 else next(iter(types), pa.null())) for name, types in seen.items()]
        )

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        lines: list[_Line] = []
        size = 0
        for line in self._lines():
            lines.append(line)
            size += line.size
            if len(lines) == BATCH_ROWS or size >= BATCH_BYTES:
                yield self._batch(lines, columns)
                lines, size = [], 0
        if lines:
            yield self._batch(lines, columns)

    def _batch(self, lines: list[_Line], columns: Sequence[str]) -> pa.RecordBatch:
        arrays: dict[str, Any] = {
            LINE: pa.array([line.number for line in lines], pa.int64()),
            FAULT: pa.array([line.fault for line in lines], pa.string()),
        }
        for name in columns:
            kind, values = self.schema.field(name).type, [line.values.get(name) for line in lines]
            arrays[name] = json_array(values) if kind == pa.json_() else pa.array(values, kind)
        return pa.record_batch(arrays)

    def _lines(self) -> Iterator[_Line]:
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield _Line(number, len(line), *_parse(line))


def json_array(values: Sequence[Any]) -> "pa.Array[Any]":
    array: pa.Array[Any] = pa.array([None if value is None else _to_json(value) for value in values], pa.json_())
    return array


def _parse(line: bytes) -> tuple[dict[str, Any], str | None]:
    try:
        values = json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        return {}, "it is not UTF-8 text"
    except (ValueError, RecursionError) as error:
        return {}, f"it is not valid JSON ({getattr(error, 'msg', error)})"
    if not isinstance(values, dict) or not all(map(_is_text, values)):
        return {}, "it is not a JSON object"
    return values, None


def _type_of(value: object) -> pa.DataType:
    too_wide = isinstance(value, int) and not -(2**63) <= value < 2**63
    if too_wide or (isinstance(value, str) and not _is_text(value)):
        return pa.json_()
    return _PLAIN_TYPES.get(type(value), pa.json_())


def _to_json(value: object) -> str:
    readable = json.dumps(value, ensure_ascii=False)
    return readable if _is_text(readable) else json.dumps(value)


def _is_text(text: str) -> bool:
    """False for a lone surrogate, which JSON can spell and UTF-8 cannot."""
    return text.isascii() or text.encode(errors="replace").decode() == text
