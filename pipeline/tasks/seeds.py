"""A seed for each row, so that draws differ by row and are the same in every run."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from prefixflow.pipeline.job.sampling import hashed_seed
from prefixflow.pipeline.tables.rows import Row


class RowSeeds:
    def __init__(self, rows: Callable[[], Iterable[Row]], id_column: str | None, seed: int | None) -> None:
        """`rows` reads the input, which only a job that samples needs here."""
        self._rows, self._id, self._seed = rows, id_column, seed
        self._by_columns: dict[tuple[str, ...], NDArray[np.int64]] = {}

    def of(self, row: Row, columns: Sequence[str], seed: int | None) -> int:
        """A row is known by its id. Without one: under a job's `seed` by its `columns`, and else by its position."""
        seed = self._seed if seed is None else seed
        if not self._id and seed is None:
            return hashed_seed(row.index)
        if (names := (self._id,) if self._id else tuple(columns)) not in self._by_columns:
            self._by_columns[names] = _distinct(self._hash(each, names) for each in self._rows())
        own = int(self._by_columns[names][row.index])
        return own if seed is None else hashed_seed((seed, own))

    def _hash(self, row: Row, columns: Sequence[str]) -> int:
        if not self._id:
            return hashed_seed([row.cells[column] for column in columns])
        return hashed_seed(row.index if (name := row.cells[self._id]) is None else name)


def _distinct(hashes: Iterable[int]) -> NDArray[np.int64]:
    """Each plus the number of equal ones before it, in the high half, which a request's choice does not reach."""
    seeds = np.fromiter(hashes, np.int64)
    order = np.argsort(seeds, kind="stable")
    ordered = seeds[order]
    seeds[order] += (np.arange(len(seeds)) - np.searchsorted(ordered, ordered)) << 32
    return seeds
