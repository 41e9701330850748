"""The label searches of the running requests: which slots their tokens take, and which keys those attend to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from prefixflow.engine.decoding.decoder import Reading
from prefixflow.engine.decoding.search import Floats, Moves, Searches, Ways
from prefixflow.engine.decoding.trie import Search
from prefixflow.engine.running import Running
from prefixflow.engine.seats import Seats
from prefixflow.engine.slots import Extent, cut
from prefixflow.engine.states import Segment, Trail
from prefixflow.engine.step import Blocks, Indices, Scored, Step, group_starts, ranges


@dataclass(frozen=True, slots=True)
class SearchWork:
    """The searches' part of a step."""

    starting: Sequence[Running]
    moves: Moves
    ways: Ways
    scored: Scored
    last_slots: Indices
    """Of each path in `ways`. Those that start have none, and -1."""


class Searching:
    """A row's label tokens fill its room in the order in which they are tried. A token is named by its slot."""

    def __init__(self, seats: Seats) -> None:
        self._seats, self._searches = seats, Searches(seats.count)
        self._rows: dict[int, Running] = {}
        self._later_room: dict[int, list[Extent]] = {}
        self._next_slot, self._room, self._prompt_end = np.zeros((3, seats.count), np.int64)
        """By seat. Its room is what is left of one extent."""
        self._runs = np.empty((2, 0), np.int64)
        """By slot: the first of the neighboring slots on that token's path, and the token before those."""

    def choose(self, budget: int) -> Moves:
        return self._searches.choose(budget, self._room)

    def lay_out(self, moves: Moves) -> Step:
        seats, counts = moves.paths.seats, moves.counts
        tokens, depths = self._searches.tokens(moves)
        ends, row_start = counts.cumsum(), group_starts(seats)
        queries = ends - counts
        slots, positions = self._next_slot[seats] + queries - queries[row_start], self._prompt_end[seats] + depths
        rows = np.unique(row_start)
        prompts = self._seats.blocks(seats[rows], self._prompt_end[seats[rows]], np.add.reduceat(counts, rows))
        own = self._own_blocks(moves, queries, slots, positions)
        blocks = Blocks(*map(np.concatenate, zip(prompts.columns, *own, strict=True)))
        return Step(tokens, ranges(positions, counts), ranges(slots, counts), np.arange(len(tokens)), blocks)

    def segments(self, moves: Moves, slots: Indices) -> Iterator[Segment]:
        """For recurrent layers. A state for each open path would be too much, so each starts again from its row's."""
        columns = moves.paths.seats, moves.paths.origins, moves.counts, slots[moves.counts.cumsum() - 1]
        for seat, origin, count, last in np.stack(columns, 1).tolist():
            row = self._rows[seat]
            before = row.trails.get(origin)
            row.trails[last] = trail = Trail(count + (before.length if before else 0))
            yield Segment(count, row.state, trail, before)

    def work(
        self, moves: Moves, slots: Indices, starts: Sequence[tuple[Running, Search, int]], reads: int
    ) -> SearchWork:
        """`starts` have the index of their read. The moves' tokens, in `slots`, follow the step's other `reads`."""
        starting, searches, rows = zip(*starts, strict=True) if starts else ((), (), ())
        roots = self._searches.start([running.seat for running in starting], searches)
        ways = self._searches.ways(roots.followed_by(moves.paths), np.append(-roots.origins, moves.counts))
        logit_rows = np.append(np.array(rows, np.int64), reads + np.arange(len(slots)))
        last_slots = np.append(roots.origins, slots[moves.counts.cumsum() - 1])
        return SearchWork(starting, moves, ways, Scored(logit_rows[ways.queries], ways.tokens), last_slots)

    def commit(self, work: SearchWork) -> None:
        """Call it after the starting rows have been launched."""
        seats = work.moves.paths.seats
        self._searches.commit(work.moves)
        np.add.at(self._next_slot, seats, work.moves.counts)
        np.subtract.at(self._room, seats, work.moves.counts)
        for running in work.starting:
            self._rows[running.seat], self._prompt_end[running.seat] = running, running.position
            self.add_room(running, running.position)
        for seat in set(seats[self._room[seats] == 0].tolist()):
            self._take_next_extent(seat)

    def receive(self, work: SearchWork, logprobs: Floats) -> Iterator[tuple[Running, Reading]]:
        """The rows whose search has ended, with their labels."""
        for seat, reading in self._searches.receive(work.ways, logprobs, work.last_slots).items():
            yield self._leave(seat), reading

    def cramped(self, work: SearchWork) -> list[Running]:
        """After `receive`: the rows that go on, and have filled their room."""
        seats = work.ways.paths.seats
        return [
            self._rows[seat] for seat in dict.fromkeys(seats[self._room[seats] == 0].tolist()) if seat in self._rows
        ]

    def add_room(self, running: Running, start: int) -> None:
        """Its leaf has gained slots from the position `start` on."""
        self._later_room[running.seat] = cut(running.leaf.extents, start - running.leaf.start)[1]
        self._take_next_extent(running.seat)

    def abandon(self, running: Running) -> None:
        self._searches.abandon(running.seat)
        self._leave(running.seat)

    def _leave(self, seat: int) -> Running:
        running = self._rows.pop(seat)
        running.generation.completion.decode_steps += self._searches.steps.item(seat)
        running.generation.completion.decode_tokens += self._searches.fed.item(seat)
        return running

    def _take_next_extent(self, seat: int) -> None:
        if later := self._later_room[seat]:
            self._next_slot[seat], self._room[seat] = later.pop(0)

    def _own_blocks(
        self, moves: Moves, queries: Indices, slots: Indices, positions: Indices
    ) -> Iterator[tuple[Indices, ...]]:
        """Each move's path back to its prompt, a run of neighboring slots at a time. Most paths are one run."""
        origins, last = moves.paths.origins, slots + moves.counts - 1
        if (missing := last.max() + 1 - self._runs.shape[1]) > 0:
            self._runs = np.pad(self._runs, ((0, 0), (0, missing + last.max())))
        goes_on = (origins >= 0) & (origins == slots - 1)
        self._runs[:, last] = np.where(goes_on, self._runs[:, origins], [slots, origins])
        first_query, end_query, end = queries, queries + moves.counts, positions + moves.counts
        while len(last):
            first, before = self._runs[:, last]
            end = end - (last + 1 - first)
            yield first_query, end_query, first, last + 1 - first, end
            more = before >= 0
            first_query, end_query, end, last = first_query[more], end_query[more], end[more], before[more]

    def __bool__(self) -> bool:
        return bool(self._searches)
