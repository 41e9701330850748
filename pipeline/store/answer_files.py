"""Files of answers, each with the stats of the workers that gave them."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prefixflow.pipeline.records import Answer, WorkerStats, from_batches, schema_of, summed, to_table
from prefixflow.pipeline.store.durable import durable
from prefixflow.pipeline.store.version_1 import upgraded

_SCHEMA = schema_of(Answer)
_GROUP_ANSWERS = 4096
_BUCKET_REQUESTS = 100_000


@contextmanager
def answer_writer(path: Path, stats: Iterable[WorkerStats]) -> Iterator[Callable[[Sequence[Answer]], None]]:
    """`stats` is read at the end."""
    with durable(path) as file, pq.ParquetWriter(file, _SCHEMA, compression="zstd") as writer:
        buffer: list[Answer] = []

        def write(answers: Sequence[Answer], least: int = _GROUP_ANSWERS) -> None:
            buffer.extend(answers)
            if len(buffer) >= least:
                writer.write_table(answer_table(buffer))
                buffer.clear()

        yield write
        write([], least=1)
        writer.add_key_value_metadata(_metadata(stats))


def answer_table(answers: Sequence[Answer]) -> pa.Table:
    for answer in answers:
        answer.count_prompt_once()
    return to_table(answers, _SCHEMA)


def write_answers(path: Path, table: pa.Table, stats: Iterable[WorkerStats]) -> None:
    with durable(path) as file, pq.ParquetWriter(file, _SCHEMA, compression="zstd") as writer:
        writer.write_table(table, _GROUP_ANSWERS)
        writer.add_key_value_metadata(_metadata(stats))


def read_answers(path: Path) -> pa.Table:
    return pa.Table.from_batches(answer_batches(path), _SCHEMA)


def answer_batches(path: Path) -> Iterator[pa.RecordBatch]:
    with pq.ParquetFile(path) as file:
        yield from (upgraded(batch).cast(_SCHEMA) for batch in file.iter_batches())


def read_stats(files: Iterable[Path]) -> list[WorkerStats]:
    stored = (json.loads((pq.read_metadata(path).metadata or {})[b"efforts"]) for path in files)
    return summed(WorkerStats(**fields) for stats in stored for fields in stats)


def has_errors(files: Iterable[Path]) -> bool:
    codes = (pq.read_table(path, columns=["error_code"], partitioning=None)[0] for path in files)
    return any(column.null_count < len(column) for column in codes)


def has_answers_to_retry(files: Iterable[Path]) -> bool:
    """The files' statistics spare it nearly all reading."""
    wanted = (
        (pc.field("error_code") == "invalid_answer") & (pc.field("stage") == "answer") & pc.field("text").is_valid()
    )
    return any(len(pq.read_table(path, columns=["row"], filters=wanted, partitioning=None)) for path in files)


def in_input_order(files: Sequence[Path]) -> Iterator[Answer]:
    """Only one bucket of them is in memory at a time."""
    with TemporaryDirectory(prefix=".sorting-", dir=files[0].parent, ignore_cleanup_errors=True) as scratch:
        for path in _deal_into_buckets(files, Path(scratch)):
            with path.open("rb") as file:
                bucket = pa.ipc.open_stream(file).read_all().sort_by("order")
            yield from from_batches(Answer, bucket.to_batches(1024))


def _metadata(stats: Iterable[WorkerStats]) -> dict[str, str]:
    return {"efforts": json.dumps([asdict(each) for each in summed(stats)])}


def _deal_into_buckets(files: Sequence[Path], scratch: Path) -> list[Path]:
    writers: dict[int, pa.ipc.RecordBatchStreamWriter] = {}
    with ExitStack() as stack:
        for batch in chain.from_iterable(map(answer_batches, files)):
            buckets = batch["order"].to_numpy() // _BUCKET_REQUESTS
            for bucket in np.unique(buckets).tolist():
                if bucket not in writers:
                    writers[bucket] = stack.enter_context(pa.ipc.new_stream(str(scratch / str(bucket)), _SCHEMA))
                writers[bucket].write_batch(batch.filter(pa.array(buckets == bucket)))
    return [scratch / str(bucket) for bucket in sorted(writers)]
