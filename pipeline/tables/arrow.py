"""Sources that are Arrow already: Parquet files, and tables in memory."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from prefixflow.pipeline.tables.source import batch_rows


class ParquetSource:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.schema = pq.read_schema(path)

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with pq.ParquetFile(self._path, buffer_size=1 << 20, pre_buffer=False) as file:
            metadata = file.metadata
            size = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
            yield from file.iter_batches(batch_rows(metadata.num_rows, size), columns=list(columns))


class MemorySource:
    def __init__(self, table: pa.Table) -> None:
        self._table = table
        self.schema = table.schema

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        yield from self._table.select(list(columns)).to_batches(batch_rows(len(self._table), self._table.nbytes))


def python_rows(batch: pa.RecordBatch) -> Iterator[tuple[Any, ...]]:
    return zip(*map(python_values, batch.columns), strict=True)


def python_values(array: "pa.Array[Any]") -> list[Any]:
    if array.type == pa.json_():
        return [None if text is None else json.loads(text) for text in array.to_pylist()]
    try:
        return array.to_pylist()
    except (ValueError, OverflowError):
        return [_python_value(cell) for cell in array]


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
