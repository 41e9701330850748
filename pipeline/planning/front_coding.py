"""Files of requests in tree order, where each stores only the tokens that it does not share with the one before.

Such a list is the prefix tree written depth first: every shared token stands in it once.
"""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from more_itertools import constrained_batches

from prefixflow.engine.tree import shareable_length
from prefixflow.pipeline.records import TOKEN_BYTES, Request, schema_of, to_table

_SCHEMA = schema_of(Request).remove(schema_of(Request).get_field_index("prompt"))
_STORED = _SCHEMA.append(pa.field("shared", pa.int64())).append(pa.field("tokens", pa.large_binary()))
_GROUP_REQUESTS = 512
_GROUP_BYTES = 1 << 20


def with_shared(requests: Iterable[Request]) -> Iterator[tuple[Request, int]]:
    """Each request, and how many tokens it shares with the one before."""
    previous, last_fence = np.empty(0, np.int32), None
    for request in requests:
        tokens, fence = np.frombuffer(request.prompt, np.int32), request.fence
        yield request, shareable_length(previous, last_fence, tokens, fence)
        previous, last_fence = tokens, fence


def write_requests(file: BinaryIO, requests: Iterable[Request]) -> None:
    """In small row groups, so that many such files can be read side by side."""
    coded = ((request, shared, request.prompt[shared * TOKEN_BYTES :]) for request, shared in with_shared(requests))
    with pq.ParquetWriter(file, _STORED, compression="zstd", write_statistics=False) as writer:
        for group in constrained_batches(coded, _GROUP_BYTES, _GROUP_REQUESTS, _size, strict=False):
            writer.write_table(_table(group))


def read_requests(path: Path) -> Iterator[Request]:
    prompt = b""
    with pq.ParquetFile(path) as file:
        for group in range(file.num_row_groups):
            for values in file.read_row_group(group, use_threads=False).to_pylist():
                prompt = prompt[: values.pop("shared") * TOKEN_BYTES] + values.pop("tokens")
                values["decoding"] = sys.intern(values["decoding"])  # One copy of a long list of labels.
                yield Request(**values, prompt=prompt)


def _size(coded: tuple[Request, int, bytes]) -> int:
    request, _, tokens = coded
    return len(tokens) + len(request.decoding)


def _table(group: Iterable[tuple[Request, int, bytes]]) -> pa.Table:
    requests, shared, tokens = zip(*group, strict=True)
    columns = [*to_table(requests, _SCHEMA).columns, pa.array(shared, pa.int64()), pa.array(tokens, pa.large_binary())]
    return pa.table(columns, schema=_STORED)
