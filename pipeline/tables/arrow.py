"""Sources that are Arrow already: Parquet and Arrow files, and tables in memory."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prefixflow.pipeline.tables.source import BATCH_BYTES, batch_rows

_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_STREAMED: dict[str, Any] = {"buffer_size": 1 << 20, "pre_buffer": False}
_WORST_BATCH_BYTES = 8 * BATCH_BYTES
"""If every row had the longest value of each column's dictionary."""


class ParquetSource:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.schema = pq.read_schema(path)

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with pq.ParquetFile(self._path, **_STREAMED) as file:
            sizes = {group: self._batch_rows(file.metadata, group, columns) for group in range(file.num_row_groups)}
            for rows, groups in groupby(sizes, sizes.__getitem__):
                yield from file.iter_batches(rows, list(groups), list(columns))

    def _batch_rows(self, metadata: pq.FileMetaData, index: int, columns: Sequence[str]) -> int:
        """The stored size counts a dictionary's value once, however many rows have it."""
        group = metadata.row_group(index)
        rows = batch_rows(group.num_rows, group.total_byte_size)
        if min(rows, group.num_rows) * group.total_byte_size <= _WORST_BATCH_BYTES:
            return rows
        chunks = [
            chunk
            for chunk in map(group.column, range(group.num_columns))
            if chunk.has_dictionary_page and chunk.physical_type == "BYTE_ARRAY"
            if any(f"{chunk.path_in_schema}.".startswith(f"{column}.") for column in columns)
        ]
        paths, widest = [chunk.path_in_schema for chunk in chunks], 0
        with pq.ParquetFile(self._path, metadata=metadata, read_dictionary=paths, **_STREAMED) as file:
            for chunk in chunks:
                # The first value comes with the whole dictionary.
                probes = file.iter_batches(rows, [index], [chunk.path_in_schema])
                longest = next(filter(None, (_longest(probe.column(0)) for probe in probes)), 0)
                widest += longest * chunk.num_values // group.num_rows
        return _at_worst(rows, widest)


class IpcSource:
    """Arrow's file format or its stream format, which go by the same endings."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with pa.memory_map(str(path)) as file:
            self._is_stream = file.read(6) != b"ARROW1"
            file.seek(0)
            self.schema = (pa.ipc.open_stream(file) if self._is_stream else pa.ipc.open_file(file)).schema

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with pa.memory_map(str(self._path)) as file:
            reader: Any = pa.ipc.open_stream(file) if self._is_stream else pa.ipc.open_file(file)
            for batch in reader if self._is_stream else map(reader.get_batch, range(reader.num_record_batches)):
                batch.validate()
                yield from MemorySource(pa.Table.from_batches([batch])).batches(columns)


class MemorySource:
    def __init__(self, table: pa.Table) -> None:
        self._table = table
        self.schema = table.schema

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        table = self._table.select(list(columns))
        widest = sum(max(map(_longest, column.chunks), default=0) for column in table.columns)
        yield from table.to_batches(_at_worst(batch_rows(len(self._table), self._table.nbytes), widest))


def plain_bytes(array: "pa.Array[Any]") -> int:
    """At most, once each row has its own copy of a dictionary's value."""
    return array.nbytes + len(array) * _longest(array)


def _at_worst(rows: int, widest: int) -> int:
    return max(1, min(rows, _WORST_BATCH_BYTES // max(widest, 1)))


def _longest(array: "pa.Array[Any]") -> int:
    """The bytes of the longest text in an array's dictionary, which may be nested. 0 if it has none."""
    if isinstance(array, pa.StructArray):
        return max(map(_longest, array.flatten()), default=0)
    if isinstance(array, pa.ListArray | pa.LargeListArray):
        return _longest(array.values)
    if isinstance(array, pa.DictionaryArray) and array.type.value_type in _TEXT_TYPES:
        texts: Any = array.dictionary
        return int(pc.max(pc.binary_length(texts)).as_py() or 0)
    return 0


def python_rows(batch: pa.RecordBatch) -> Iterator[tuple[Any, ...]]:
    return zip(*map(python_values, batch.columns), strict=True)


def python_values(array: "pa.Array[Any]") -> list[Any]:
    if array.type == pa.json_():
        return [None if text is None else json_value(text) for text in python_values(array.cast(pa.string()))]
    try:
        return array.to_pylist()
    except (ValueError, OverflowError):
        return [_python_value(cell) for cell in array]


def json_value(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):  # Neither Parquet nor Arrow checks that a JSON column holds JSON.
        return text


def _python_value(cell: "pa.Scalar[Any]") -> Any:
    try:
        return cell.as_py()
    except UnicodeDecodeError as error:  # Parquet does not check that its text is UTF-8.
        return error.object
    except (ValueError, OverflowError):  # Python's times have no nanoseconds and no year past 9999.
        if isinstance(cell, pa.StructScalar):
            return {name: _python_value(cell[name]) for name in cell}
        if isinstance(cell, pa.ListScalar):
            return [_python_value(item) for item in cell.values or ()]
        return cell.cast(pa.string()).as_py()
