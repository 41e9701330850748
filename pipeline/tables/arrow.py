"""Sources that are Arrow already: Parquet files, and tables in memory."""

from collections.abc import Iterator, Sequence
from pathlib import Path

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
