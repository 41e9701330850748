"""Files of requests in tree order, where each stores only the tokens that it does not share with the one before.

Such a list is the prefix tree written depth first: every shared token stands in it once.
"""

import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prefixflow.engine.tree import Fence, shareable_length
from prefixflow.pipeline.prompts.encoding import common_beginning
from prefixflow.pipeline.records import TOKEN_BYTES, Packed, Request, from_columns, python_list, schema_of, to_table

_SCHEMA = schema_of(Request).remove(schema_of(Request).get_field_index("prompt"))
_STORED = _SCHEMA.append(pa.field("shared", pa.int64())).append(pa.field("tokens", pa.large_binary()))
_GROUP_REQUESTS, _GROUP_BYTES = 2048, 8 << 20
_AHEAD = 16


def with_shared(requests: Iterable[Request]) -> Iterator[tuple[Request, int]]:
    """Each request, and how many tokens it shares with the one before."""
    last: list[Request] = []
    for group in small_groups(requests):
        yield from zip(group, _shared([*last, *group])[len(last) :], strict=True)
        last = group[-1:]


def common_start(prompts: Sequence[Packed]) -> Packed:
    """In whole tokens."""
    start = common_beginning(prompts)
    return start[: len(start) - len(start) % TOKEN_BYTES]


def shared_lengths(prompts: Sequence[Packed], fences: Sequence[Fence | None] = ()) -> list[int]:
    """The tokens that each may share with the one before. The first has 0.

    Most neighbors part just behind what all share, and those tokens are compared at once.
    """
    start, width = len(common_start(prompts)), _AHEAD * TOKEN_BYTES
    ahead = b"".join([prompt[start : start + width].ljust(width, b"\xff") for prompt in prompts])
    tokens = np.frombuffer(ahead, np.int32).reshape(-1, _AHEAD)
    differs = tokens[1:] != tokens[:-1]
    shared = [0, *(start // TOKEN_BYTES + differs.argmax(1)).tolist()]
    for at in range(1, len(prompts)) if fences else (np.flatnonzero(~differs.any(1)) + 1).tolist():
        first, second = (np.frombuffer(prompt, np.int32) for prompt in prompts[at - 1 : at + 1])
        before, own = fences[at - 1 : at + 1] or (None, None)
        shared[at] = shareable_length(first, before, second, own)
    return shared


def write_requests(file: BinaryIO, requests: Iterable[Request]) -> None:
    last: list[Request] = []
    with pq.ParquetWriter(file, _STORED, compression="zstd", write_statistics=False) as writer:
        for group in small_groups(requests):
            shared, last = _shared([*last, *group])[len(last) :], group[-1:]
            tokens = [request.prompt[length * TOKEN_BYTES :] for request, length in zip(group, shared, strict=True)]
            columns = [
                *to_table(group, _SCHEMA).columns,
                pa.array(shared, pa.int64()),
                pa.array(tokens, pa.large_binary()),
            ]
            writer.write_table(pa.table(columns, schema=_STORED))


def read_requests(path: Path) -> Iterator[Request]:
    prompt = b""
    with pq.ParquetFile(path) as file:
        for group in range(file.num_row_groups):
            table = file.read_row_group(group, use_threads=False)
            columns = {name: python_list(table[name].combine_chunks()) for name in table.column_names}
            columns["decoding"] = list(map(sys.intern, columns["decoding"]))  # One copy of a long list of labels.
            # A prompt is made only when its turn comes, since a group's would take far more than its file.
            waiting = deque(from_columns(Request, columns))
            for shared, own in zip(columns["shared"], columns["tokens"], strict=True):
                request = waiting.popleft()
                request.prompt = prompt = prompt[: shared * TOKEN_BYTES] + own
                yield request


def small_groups(requests: Iterable[Request]) -> Iterator[list[Request]]:
    group, size = list[Request](), 0
    for request in requests:
        group.append(request)
        size += len(request.prompt) + len(request.decoding) + len(request.conversation or "")
        if size >= _GROUP_BYTES or len(group) == _GROUP_REQUESTS:
            yield group
            group, size = [], 0
    if group:
        yield group


def _shared(requests: Sequence[Request]) -> list[int]:
    has_fences = any(request.tenant is not None for request in requests)
    return shared_lengths([each.prompt for each in requests], [each.fence for each in requests] if has_fences else ())
