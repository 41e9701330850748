"""Files of entries: each holds some of a round's answers, and the effort that they took."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prefixflow.pipeline.records import Entry, from_batches, schema_of, to_table
from prefixflow.pipeline.store.durable import durable
from prefixflow.pipeline.worker_stats import Effort, summed

_SCHEMA = schema_of(Entry)
_GROUP_ENTRIES = 4096
_BUCKET_REQUESTS = 100_000


@contextmanager
def entry_writer(path: Path, efforts: Iterable[Effort]) -> Iterator[Callable[[Sequence[Entry]], None]]:
    """`efforts` is read at the end."""
    with durable(path) as file, pq.ParquetWriter(file, _SCHEMA, compression="zstd") as writer:
        held: list[Entry] = []

        def write(entries: Sequence[Entry], least: int = _GROUP_ENTRIES) -> None:
            held.extend(entries)
            if len(held) >= least:
                writer.write_table(entry_table(held))
                held.clear()

        yield write
        write([], least=1)
        writer.add_key_value_metadata(_metadata(efforts))


def entry_table(entries: Sequence[Entry]) -> pa.Table:
    for entry in entries:
        entry.count_prompt_once()
    return to_table(entries, _SCHEMA)


def write_entries(path: Path, table: pa.Table, efforts: Iterable[Effort]) -> None:
    with durable(path) as file, pq.ParquetWriter(file, _SCHEMA, compression="zstd") as writer:
        writer.write_table(table, _GROUP_ENTRIES)
        writer.add_key_value_metadata(_metadata(efforts))


def read_entries(path: Path) -> pa.Table:
    with pq.ParquetFile(path) as file:
        return pa.Table.from_batches([_completed(batch).cast(_SCHEMA) for batch in file.iter_batches()], _SCHEMA)


def read_efforts(files: Iterable[Path]) -> list[Effort]:
    stored = (json.loads((pq.read_metadata(path).metadata or {})[b"efforts"]) for path in files)
    return summed(Effort(**fields) for efforts in stored for fields in efforts)


def has_errors(files: Iterable[Path]) -> bool:
    codes = (pq.read_table(path, columns=["error_code"], partitioning=None)[0] for path in files)
    return any(column.null_count < len(column) for column in codes)


def in_input_order(files: Sequence[Path]) -> Iterator[Entry]:
    """Only one bucket of them is in memory at a time."""
    with TemporaryDirectory(prefix=".sorting-", dir=files[0].parent, ignore_cleanup_errors=True) as scratch:
        for path in _deal_into_buckets(files, Path(scratch)):
            with path.open("rb") as file:
                bucket = pa.ipc.open_stream(file).read_all().sort_by("order")
            yield from from_batches(Entry, bucket.to_batches(1024))


def _metadata(efforts: Iterable[Effort]) -> dict[str, str]:
    return {"efforts": json.dumps([asdict(effort) for effort in summed(efforts)])}


def _completed(batch: pa.RecordBatch) -> pa.RecordBatch:
    """An earlier release's file lacks the newer fields, which get their defaults."""
    if batch.schema.names == _SCHEMA.names:
        return batch
    return to_table(list(from_batches(Entry, [batch])), _SCHEMA).combine_chunks().to_batches()[0]


def _deal_into_buckets(files: Sequence[Path], scratch: Path) -> list[Path]:
    writers: dict[int, pa.ipc.RecordBatchStreamWriter] = {}
    with ExitStack() as stack:
        for path in files:
            with pq.ParquetFile(path) as file:
                for batch in map(_completed, file.iter_batches()):
                    buckets = batch["order"].to_numpy() // _BUCKET_REQUESTS
                    for bucket in np.unique(buckets).tolist():
                        if bucket not in writers:
                            writer = pa.ipc.new_stream(str(scratch / str(bucket)), _SCHEMA)
                            writers[bucket] = stack.enter_context(writer)
                        writers[bucket].write_batch(batch.filter(pa.array(buckets == bucket)))
    return [scratch / str(bucket) for bucket in sorted(writers)]
