"""A step's blocks as work items for the kernel: tiles of (queries below a node) by (that node's keys)."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from prefixflow.engine.step import Indices, Step, ranges

ITEM_FIELDS = 6
_LEAST_SPLIT = 256
"""Keys below which another partial result costs more than the split gains."""

Array = TypeVar("Array")


class TilePlan(NamedTuple, Generic[Array]):
    """An item is its first query, its number of queries, its first slot, its number of keys, that slot's position,
    and the row of its first partial result. An item with no queries is padding.
    """

    wide: Array
    """[items, 6]: for nodes that many queries share, and for prefill."""
    narrow: Array
    """[items, 6]: for a row's own keys, where a wide tile would be nearly empty."""
    offsets: Array
    """[tokens + 1]: where each query's entries in `parts` begin."""
    parts: Array
    """The rows of partial results, by query."""


@dataclass(frozen=True, slots=True)
class Tiling:
    wide: int
    narrow: int
    """Queries in a tile of each kind."""
    enough: int
    """Items that fill the card. With fewer, long nodes are split along their keys."""

    def plan(self, step: Step) -> TilePlan[Indices]:
        blocks = step.blocks
        counts = blocks.end_query - blocks.first_query
        table = np.array([blocks.first_query, counts, blocks.slot, blocks.length, blocks.position, counts]).T
        is_narrow = counts <= self.narrow
        narrow = self._split_keys(table.compress(is_narrow, axis=0), self.narrow)
        wide = _split_queries(self._split_keys(table.compress(~is_narrow, axis=0), self.wide), self.wide)

        items = np.concatenate([wide, narrow])
        items[:, 5] = items[:, 1].cumsum() - items[:, 1]
        owners = ranges(items[:, 0], items[:, 1])
        offsets = np.zeros(len(step.tokens) + 1, np.int64)
        np.bincount(owners).cumsum(out=offsets[1:])
        # numpy sorts 16-bit keys by radix.
        parts = owners.astype(np.min_scalar_type(len(step.tokens))).argsort(kind="stable")
        return TilePlan(items[: len(wide)], items[len(wide) :], offsets, parts)

    def _split_keys(self, items: Indices, tile: int) -> Indices:
        """Cut each block that is much longer than an even share of the work into about such shares."""
        lengths = items[:, 3]
        share = max(_LEAST_SPLIT, int(-(-items[:, 1] // tile) @ lengths) // self.enough)
        if lengths.max(initial=0) + share // 2 < 2 * share:
            return items
        index, items, pieces = _repeat(items, np.maximum(1, (lengths + share // 2) // share))
        begin, end = items[:, 3] * index // pieces, items[:, 3] * (index + 1) // pieces
        items[:, 2] += begin
        items[:, 3] = end - begin
        items[:, 4] += begin
        return items


def _split_queries(items: Indices, tile: int) -> Indices:
    """Tiles of the same keys end up side by side, so they run together and find those keys in the card's cache."""
    index, items, _ = _repeat(items, -(-items[:, 1] // tile))
    items[:, 0] += index * tile
    items[:, 1] = np.minimum(tile, items[:, 1] - index * tile)
    return items


def _repeat(items: Indices, times: Indices) -> tuple[Indices, Indices, Indices]:
    """For each copy: which one it is, the item, and how many there are."""
    return ranges(np.zeros(len(times), np.int64), times), items.repeat(times, axis=0), times.repeat(times)
