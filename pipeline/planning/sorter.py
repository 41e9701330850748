"""Sorts any number of requests, through the disk."""

import sys
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from more_itertools import chunked

from prefixflow.pipeline.planning.columns import RequestColumns
from prefixflow.pipeline.planning.front_coding import common_start
from prefixflow.pipeline.records import Packed, Request, python_list, schema_of

_FAN_IN = 32
_BUFFER_BYTES = 96 << 20
_REQUEST_BYTES = 300
"""What a request takes in memory beside its prompt."""
_SCHEMA = schema_of(Request)

Places = Callable[[RequestColumns], list[Any]]


class _Run(NamedTuple):
    """A sorted file, with a row group for each part."""

    path: Path
    start: Packed
    same: dict[str, Any]


@dataclass
class _Head:
    """What is next in a run."""

    later: Iterator[RequestColumns]
    part: RequestColumns
    places: list[Any]
    taken: int = 0


class Sorter:
    def __init__(self, scratch: Path, places: Places = RequestColumns.places) -> None:
        """Requests with one place stay in the order in which they came."""
        self._places, self._paths = places, (scratch / f"sorted-{number}.parquet" for number in count())
        self._runs: list[_Run] = []
        self._buffer: list[RequestColumns] = []
        self._start, self._requests, self._size = b"", 0, 0
        """Of the buffer. Its size counts each prompt in full."""

    def add(self, batch: RequestColumns) -> None:
        size = (len(batch.start) + _REQUEST_BYTES) * len(batch)
        size += int(batch.rest_bytes.sum() + batch.lengths("conversation").sum())
        start = common_start([self._start, batch.start])
        if self._buffer and self._size + size - len(start) * (self._requests + len(batch)) > _BUFFER_BYTES:
            self._spill()
        self._start = start if self._buffer else batch.start
        self._buffer.append(batch)
        self._requests, self._size = self._requests + len(batch), self._size + size

    def sorted(self) -> Iterator[RequestColumns]:
        """In small parts."""
        if not self._runs:
            return self._release().parts(self._start) if self._buffer else iter(())
        self._spill()
        while len(self._runs) > _FAN_IN:
            self._runs = [self._combined(runs) for runs in chunked(self._runs, _FAN_IN)]
        return self._merge(self._runs)

    def _in_order(self, parts: list[RequestColumns]) -> RequestColumns:
        whole = RequestColumns.joined(parts)
        return whole.take(sorted(range(len(whole)), key=self._places(whole).__getitem__))

    def _release(self) -> RequestColumns:
        parts, self._buffer, self._requests, self._size = self._buffer, [], 0, 0
        return self._in_order(parts)

    def _spill(self) -> None:
        whole = self._release()
        self._runs.append(_write(_Run(next(self._paths), whole.start, whole.same), whole.parts(whole.start)))

    def _combined(self, runs: list[_Run]) -> _Run:
        return _write(_Run(next(self._paths), common_start([run.start for run in runs]), {}), self._merge(runs))

    def _merge(self, runs: list[_Run]) -> Iterator[RequestColumns]:
        """Each step takes what is known to come before all that is unread."""
        start = common_start([run.start for run in runs])
        heads = [head for run in runs for head in self._head(_read(run, start))]
        while heads:
            bound, bounding = min((head.places[-1], at) for at, head in enumerate(heads))
            parts = []
            for at, head in enumerate(heads):
                end = (bisect_right if at <= bounding else bisect_left)(head.places, bound, head.taken)
                parts.append(head.part.slice(head.taken, end))
                head.taken = end
            yield from self._in_order(list(filter(len, parts))).parts(start)
            heads[bounding : bounding + 1] = self._head(heads[bounding].later)

    def _head(self, parts: Iterator[RequestColumns]) -> list[_Head]:
        """Empty at the run's end."""
        return [_Head(parts, part, self._places(part))] if (part := next(parts, None)) else []


def _write(run: _Run, parts: Iterable[RequestColumns]) -> _Run:
    schema = pa.schema(field for field in _SCHEMA if field.name not in run.same)
    with pq.ParquetWriter(run.path, schema, compression="zstd", use_dictionary=False, write_statistics=False) as writer:
        for part in parts:
            columns = [part.rests if name == "prompt" else part[name] for name in schema.names]
            writer.write_table(pa.table(columns, schema=schema))
    return run


def _read(run: _Run, start: Packed) -> Iterator[RequestColumns]:
    """The file is deleted once it is read."""
    with pq.ParquetFile(run.path) as file:
        for group in range(file.num_row_groups):
            table = file.read_row_group(group, use_threads=False)
            columns = {name: python_list(table[name].combine_chunks()) for name in table.column_names}
            if "decoding" in columns:  # One copy of a long list of labels.
                columns["decoding"] = list(map(sys.intern, columns["decoding"]))
            yield from RequestColumns(run.start, columns.pop("prompt"), run.same, columns).parts(start)
    run.path.unlink()
