"""What a reader gives for one file."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import pyarrow as pa

LINE = "\0line"
"""A reader's optional column: the line on which the row stands."""
FAULT = "\0fault"
"""A reader's optional column: why the row could not be read."""
CODE = "\0code"
PAGES = "\0pages"
"""These two are a document's: the error code of its fault, and its `Pages`."""
ORIGIN = b"prefixflow.origin"
"""In a schema's metadata: how the header was found, for the message about a missing column."""

BATCH_BYTES = 16 << 20
BATCH_ROWS = 1024


class Source(Protocol):
    @property
    def schema(self) -> pa.Schema: ...

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """These columns, all of which it has, and perhaps those above."""


def batch_rows(rows: int, size: int) -> int:
    """Rows in a batch, for a table of `size` bytes."""
    return max(1, min(BATCH_ROWS, BATCH_BYTES * rows // max(size, 1)))
