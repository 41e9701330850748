"""One forward pass, in plain integers: a flat row of tokens, and the keys that each attends to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefixflow.engine.slots import cut
from prefixflow.engine.states import Segment
from prefixflow.engine.tree import Node

Indices = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Blocks:
    """Attention as rectangles: a range of the step's queries by a run of slots. Each field is [blocks].

    A query attends to the keys of every block that covers it, up to its own position. A shared node is one block for
    all the queries below it, which is what lets a back end read its keys once.
    """

    first_query: Indices
    end_query: Indices
    slot: Indices
    length: Indices
    position: Indices
    """The position of the key in `slot`."""

    @property
    def columns(self) -> tuple[Indices, ...]:
        return self.first_query, self.end_query, self.slot, self.length, self.position


@dataclass(frozen=True, slots=True)
class Step:
    tokens: Indices
    positions: Indices
    slots: Indices
    """Where each token's keys and values are written, before any query attends."""
    logit_rows: Indices
    """The tokens whose logits are read."""
    blocks: Blocks
    segments: Sequence[Segment] = ()
    """For a model with recurrent layers: all the tokens, in order."""


class Scored(NamedTuple):
    """Tokens whose log-probabilities are wanted, each with its row of logits."""

    rows: Indices
    tokens: Indices


def ranges(starts: Indices, lengths: Indices) -> Indices:
    """All of `range(start, start + length)`, one after another."""
    counted: Indices = (starts + lengths - lengths.cumsum()).repeat(lengths)
    counted += np.arange(len(counted))
    return counted


def group_starts(groups: Indices) -> Indices:
    """For each item, where its run of equal neighbors begins."""
    starts = np.arange(len(groups))
    starts[1:] *= groups[1:] != groups[:-1]
    return np.maximum.accumulate(starts)


def joined(steps: Sequence[Step]) -> Step:
    """One step of several, one after another."""
    if len(steps) == 1:
        return steps[0]
    columns, first = [], 0
    for step in steps:
        own, blocks = (step.tokens, step.positions, step.slots, step.logit_rows + first), step.blocks
        queries = blocks.first_query + first, blocks.end_query + first
        columns.append((*own, *queries, blocks.slot, blocks.length, blocks.position))
        first += len(step.tokens)
    tokens, positions, slots, logit_rows, *rest = map(np.concatenate, zip(*columns, strict=True))
    return Step(tokens, positions, slots, logit_rows, Blocks(*rest))


class StepBuilder:
    """Collects a step. Pieces that come in depth-first order make the fewest blocks; any order is correct."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.logit_rows: list[int] = []
        # Flat lists, five and three numbers an entry: numpy converts them far faster than lists of tuples.
        self._blocks: list[int] = []
        self._writes: list[int] = []
        self._open: dict[Node, int] = {}
        """The last piece's ancestors, from the top down, each with the first query below it."""
        self._parent: Node | None = None

    def add(self, node: Node, position: int, tokens: Sequence[int]) -> None:
        """Append `tokens`, which stand in `node` from `position` on."""
        first, count = len(self.tokens), len(tokens)
        if node.parent is not self._parent:
            self._move_below(node.parent)
        self.tokens += tokens
        before = position - node.start
        slot, room = node.extents[0]
        if before + count <= room:
            self._writes += (slot + before, count, position)
            self._blocks += (first, first + count, slot, before + count, node.start)
            return
        self._attend(first, node, before + count)
        for slot, length in cut(cut(node.extents, before)[1], count)[0]:
            self._writes += (slot, length, position)
            position += length

    def build(self) -> Step:
        self._move_below(None)
        slots, counts, positions = np.array(self._writes, np.int64).reshape(-1, 3).T
        return Step(
            tokens=np.array(self.tokens, np.int64),
            positions=ranges(positions, counts),
            slots=ranges(slots, counts),
            logit_rows=np.array(self.logit_rows, np.int64),
            blocks=Blocks(*np.array(self._blocks, np.int64).reshape(-1, 5).T),
        )

    def _move_below(self, parent: Node | None) -> None:
        """End the blocks of the open nodes that are not above `parent`, and open those that are."""
        self._parent = parent
        entered = []
        while parent is not None and parent not in self._open:
            entered.append(parent)
            parent = parent.parent
        while self._open and next(reversed(self._open)) is not parent:
            node, first = self._open.popitem()
            self._attend(first, node, node.length)
        for node in reversed(entered):
            self._open[node] = len(self.tokens)

    def _attend(self, first_query: int, node: Node, count: int) -> None:
        """The queries from `first_query` to the newest attend to the first `count` keys of `node`."""
        position, end = node.start, node.start + count
        for slot, length in node.extents:
            if position >= end:
                break
            self._blocks += (first_query, len(self.tokens), slot, min(length, end - position), position)
            position += length
