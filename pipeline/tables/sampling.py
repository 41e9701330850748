"""Some of a table's rows."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Batches = Callable[[], Iterator[pa.RecordBatch]]


def sample_of(rows: int, count: int) -> Indices:
    """In order. A larger sample holds a smaller one, and NumPy keeps this generator's stream in every release."""
    return np.sort(np.argsort(np.random.PCG64(0).random_raw(rows), kind="stable")[:count])


def only(batches: Batches, rows: Indices) -> Iterator[pa.RecordBatch]:
    """`rows` are in order. It reads no further than the last."""
    first = 0
    for batch in batches() if len(rows) else ():
        start, end = rows.searchsorted([first, first + len(batch)])
        if end - start == len(batch):
            yield batch
        elif end > start:
            yield batch.cast(without_views(batch.schema)).take(rows[start:end] - first).cast(batch.schema)
        if end == len(rows):
            return
        first += len(batch)


def without_views(schema: pa.Schema) -> pa.Schema:
    """Arrow cannot pick rows of those types."""
    plain: dict[pa.DataType, pa.DataType] = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return pa.schema(next((f.with_type(to) for view, to in plain.items() if f.type == view), f) for f in schema)
