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
        if end > start:
            yield batch.take(rows[start:end] - first)
        if end == len(rows):
            return
        first += len(batch)
