"""Each running request's slots from the root down, in arrays, so that a decode step is laid out without walking."""

import numpy as np

from prefixflow.engine.step import Blocks, Indices, Step, ranges
from prefixflow.engine.tree import Node


class Seats:
    """A seat is a small number that a request has while it runs, and its column in every table of rows."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._free = list(reversed(range(count)))
        self._leaves: dict[int, Node] = {}
        self._extents = np.zeros((3, 1, count), np.int64)
        """[3, depth, seats]: the slot, length and position of each extent, then empty ones."""
        self._is_known = np.zeros(count, bool)
        self._splits: list[int] = []

    def __len__(self) -> int:
        return len(self._leaves)

    @property
    def is_full(self) -> bool:
        return not self._free

    def take(self, leaf: Node) -> int:
        seat = self._free.pop()
        self._leaves[seat], self._is_known[seat] = leaf, False
        return seat

    def release(self, seat: int) -> None:
        del self._leaves[seat]
        self._free.append(seat)

    def forget(self, seat: int) -> None:
        """Its leaf has gained slots."""
        self._is_known[seat] = False

    def split_at(self, slot: int) -> None:
        """A node was split before `slot`. Rows whose extents follow suit can share their blocks with later rows."""
        self._splits.append(slot)

    def lay_out(self, seats: Indices, positions: Indices, counts: Indices, tokens: Indices, rows: Indices) -> Step:
        """The step in which each seat appends `counts` of the `tokens` at its position. `rows` are those to read."""
        slots, lengths, starts = extents = self._extents_of(seats)
        owners, at = np.arange(len(seats)).repeat(counts), ranges(positions, counts)
        level = ((starts[:, owners] <= at) & (lengths[:, owners] > 0)).sum(0) - 1
        written = (slots - starts)[level, owners] + at
        return Step(tokens, at, written, rows, _blocks(extents, positions + counts, counts))

    def blocks(self, seats: Indices, ends: Indices, counts: Indices) -> Blocks:
        """Each seat has the step's next `counts` queries, which attend to its keys before position `ends`."""
        return _blocks(self._extents_of(seats), ends, counts)

    def _extents_of(self, seats: Indices) -> Indices:
        if self._splits:
            splits, (slots, lengths, _) = np.sort(self._splits), self._extents
            self._is_known &= (splits.searchsorted(slots, "right") >= splits.searchsorted(slots + lengths)).all(0)
            self._splits.clear()
        if len(unknown := seats[~self._is_known[seats]]):
            self._describe(unknown)
        extents = self._extents[:, :, seats]
        return extents[:, : extents[1].any(1).sum()]

    def _describe(self, seats: Indices) -> None:
        known: dict[Node, list[int]] = {}
        paths = [_path(self._leaves[seat], known) for seat in seats.tolist()]
        depths = np.array(list(map(len, paths))) // 3
        if (missing := depths.max() - self._extents.shape[1]) > 0:
            self._extents = np.pad(self._extents, ((0, 0), (0, missing), (0, 0)))
        self._extents[:, :, seats] = 0
        numbers = np.array([number for path in paths for number in path]).reshape(-1, 3).T
        self._extents[:, ranges(np.zeros_like(depths), depths), seats.repeat(depths)] = numbers
        self._is_known[seats] = True


def _path(node: Node, known: dict[Node, list[int]]) -> list[int]:
    """Three numbers for each extent from the root down. `known` keeps those of the nodes that were passed."""
    below = []
    while node.parent and node not in known:
        below.append(node)
        node = node.parent
    path = known.get(node, [])
    for node in reversed(below):
        position = node.start
        for slot, length in node.extents:
            path = [*path, slot, length, position]
            position += length
        known[node] = path
    return path


def _blocks(extents: Indices, ends: Indices, counts: Indices) -> Blocks:
    """Neighbors that have an extent in common share its block."""
    rows, (slots, lengths, starts) = len(ends), extents
    slots, visible = slots.ravel(), np.minimum(lengths, ends - starts).ravel()
    # Level by level, a block opens wherever a row's extent is not its neighbor's.
    opens = np.ones(len(slots) + 1, bool)
    opens[1:-1] = (slots[1:] != slots[:-1]) | (visible[1:] != visible[:-1])
    opens[::rows] = True
    bounds = opens.nonzero()[0]
    kept = (visible.take(bounds[:-1]) > 0).nonzero()[0]
    at, first, queries = bounds[kept], bounds[kept] % rows, np.append(0, counts.cumsum())
    return Blocks(queries[first], queries[first + bounds[kept + 1] - at], slots[at], visible[at], starts.take(at))
