"""The rows that decode one token a step, kept as arrays so that laying out their step takes no Python for each row."""

from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from prefixflow.engine.decoding.decoder import Read
from prefixflow.engine.running import Piece, Running
from prefixflow.engine.step import Blocks, Indices, Step
from prefixflow.engine.tree import Node

_TOKEN, _SOURCE, _POSITION, _LEFT = range(4)


@dataclass(frozen=True, slots=True)
class Member:
    running: Running
    node: Node
    """What its tokens are appended to. The node's length is brought up to date when the row leaves."""


class Lane:
    """A row joins when its decoder promises to feed back each pick, and leaves when it ends or the promise does.

    Until its pick reaches the host, a row's token is `~i`, for the `i`-th read of the step that is its source.
    """

    def __init__(self) -> None:
        self.members: list[Member] = []
        self.reads: list[Read] = []
        self._state = np.empty((0, 4), np.int64)
        """[rows, 4]: the next token, its source, its position, and how many more are promised."""
        self._paths = np.empty((3, 1, 0), np.int64)
        """[3, depth, rows]: the slot, length and position of each extent from the root down, then empty ones."""

    def lay_out(self, rows: int) -> Step:
        """The step of the first `rows` rows. Neighbors that have an extent in common share its block."""
        tokens, _, positions, _ = self._state[:rows].T.copy()
        slots, lengths, starts = np.ascontiguousarray(self._paths[:, :, :rows])
        visible = np.minimum(lengths, positions + 1 - starts)
        is_real = visible > 0
        queries = np.arange(rows)
        own = (is_real.sum(0) - 1) * rows + queries

        # Level by level, a block opens wherever a row's extent is not its neighbor's.
        slots, visible = slots.ravel(), visible.ravel()
        opens = np.ones(len(slots) + 1, bool)
        opens[1:-1] = (slots[1:] != slots[:-1]) | (visible[1:] != visible[:-1])
        opens[::rows] = True
        bounds = opens.nonzero()[0]
        kept = is_real.take(bounds[:-1]).nonzero()[0]
        at, first = bounds[kept], bounds[kept] % rows
        blocks = Blocks(first, first + bounds[kept + 1] - at, slots[at], visible[at], starts.take(at))
        return Step(tokens, positions, slots[own] + visible[own] - 1, queries, blocks)

    def advance(self, rows: int, source: int) -> list[Running]:
        """Move on the first `rows` rows, which were the first reads of step `source`. Returns those that leave."""
        state = self._state[:rows]
        state[:, _TOKEN], state[:, _SOURCE] = ~np.arange(rows), source
        state[:, _POSITION] += 1
        state[:, _LEFT] -= 1
        self.reads[:rows] = [read.following() if read.sampling.temperature else read for read in self.reads[:rows]]
        return self._remove(self._state[:, _LEFT] == 0)

    def join(self, pieces: list[tuple[Piece, int]], source: int) -> None:
        """Add the owners of pieces that ran in step `source`, each with the index of its last read there."""
        if not pieces:
            return
        first = len(self.members)
        self.members += [Member(piece.owner, piece.node) for piece, _ in pieces]
        self.reads += [piece.reads[-1].following() for piece, _ in pieces]
        states = [(~index, source, piece.node.end, piece.reads[-1].ahead) for piece, index in pieces]
        self._state = np.concatenate([self._state, states])
        self._paths = np.concatenate([self._paths, np.zeros((*self._paths.shape[:2], len(pieces)), np.int64)], axis=2)
        for row in range(first, len(self.members)):
            self._describe(row)

    def fill(self, source: int, picks: Indices) -> None:
        """Put in the real tokens of the rows that have not run since step `source`."""
        rows = np.flatnonzero(self._state[:, _SOURCE] == source)
        self._state[rows, _TOKEN] = picks[~self._state[rows, _TOKEN]]

    def drop(self, ended: set[Running]) -> None:
        self._remove(np.array([member.running in ended for member in self.members], bool))

    def split_at(self, slot: int) -> None:
        """A node was split before `slot`. Rows whose extents follow suit can share their blocks with later rows."""
        slots, lengths, _ = self._paths
        for row in np.flatnonzero(((slots < slot) & (slot < slots + lengths)).any(0)).tolist():
            self._describe(row)

    def _describe(self, row: int) -> None:
        tip, extents = self.members[row].node, []
        for node in reversed(list(tip.path())):
            position = node.start
            for slot, length in node.extents:
                if (length := length if node is tip else min(length, node.end - position)) > 0:
                    extents.append((slot, length, position))
                    position += length
        if (missing := len(extents) - self._paths.shape[1]) > 0:
            self._paths = np.pad(self._paths, ((0, 0), (0, missing), (0, 0)))
        self._paths[:, : len(extents), row] = np.transpose(extents)

    def _remove(self, leaving: NDArray[np.bool_]) -> list[Running]:
        gone = []
        for row in np.flatnonzero(leaving).tolist():
            member = self.members[row]
            ran = int(self._state[row, _POSITION]) - member.node.end
            member.node.length += ran
            member.running.generation.completion.decode_tokens += ran
            gone.append(member.running)
        if gone:
            staying = ~leaving
            kept = staying.tolist()
            self.members, self.reads = list(compress(self.members, kept)), list(compress(self.reads, kept))
            self._state, paths = self._state.compress(staying, axis=0), self._paths.compress(staying, axis=2)
            self._paths = paths[:, : max(1, paths[1].any(1).sum())]
        return gone
