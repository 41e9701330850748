"""Best-first search through label tries, for all rows of a batch at once.

A path only loses probability, so none below a finished label can win. The open paths of all rows are one table, and a
step's work on it takes no Python for each row. Nothing here knows of KV or of tensors.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefixflow.engine.decoding.decoder import Reading
from prefixflow.engine.decoding.trie import DEPTH, FIRST_WAY, TO_FORK, TOKEN, WAY_COUNT, LabelTrie, Search
from prefixflow.engine.step import Indices, group_starts, ranges

_LIKELY = math.log(0.2)
"""A path this likely is followed to its next fork in one step. Others go a token at a time, and are mostly dropped."""
_STEPS_TO_WIDEN = 6
"""A search follows one more path at once after each this many steps, so that no row keeps a batch waiting."""

Floats = NDArray[np.float64]


class Paths(NamedTuple):
    """Each field is [paths]. A row's paths are neighbors."""

    seats: Indices
    """The caller's numbers for the rows."""
    nodes: Indices
    """Where each goes on, or `~label` if it has ended."""
    logprobs: Floats
    """Up to and with that node's token."""
    origins: Indices
    """The caller's name for the token before that one, or -1 for the prompt's last."""

    def at(self, index: Indices) -> "Paths":
        return Paths(self.seats[index], self.nodes[index], self.logprobs[index], self.origins[index])

    def followed_by(self, other: "Paths") -> "Paths":
        columns: Iterator[Any] = map(np.concatenate, zip(self, other, strict=True))
        return Paths(*columns)


class Moves(NamedTuple):
    """Open paths, and how many tokens each goes on by in one step."""

    paths: Paths
    counts: Indices
    places: Indices
    """Where the paths stand in the table."""


_NONE = np.empty(0, np.int64)
NO_MOVES = Moves(Paths(_NONE, _NONE, np.empty(0), _NONE), _NONE, _NONE)


class Ways(NamedTuple):
    """The tokens whose log-probabilities some moves need. But for `paths`, each field is [ways]."""

    paths: Paths
    queries: Indices
    """Which of the moves' tokens it follows."""
    tokens: Indices
    moves: Indices
    targets: Indices
    is_onward: NDArray[np.bool_]
    """It follows its move's last token. The others are the move's own next tokens."""


class Searches:
    def __init__(self, seats: int) -> None:
        self.steps, self.fed = np.zeros(seats, np.int64), np.zeros(seats, np.int64)
        """By seat: the steps and the tokens that its search has taken."""
        self._open = NO_MOVES.paths
        """By row in order of starting, and the likeliest first."""
        self._order, self._margin, self._started = np.zeros(seats), np.zeros(seats), 0
        self._scores_all, self._is_waiting = np.zeros(seats, bool), np.zeros(seats, bool)
        self._forest = _Forest(seats)

    def __bool__(self) -> bool:
        return bool(len(self._open.seats))

    def start(self, seats: Sequence[int], searches: Sequence[Search]) -> Paths:
        """Each row's empty path, as a move of one token: the prompt's last."""
        rows = np.array(seats, np.int64)
        self._forest.plant(seats, [search.trie for search in searches])
        self._scores_all[rows] = [search.scores_all for search in searches]
        self._margin[rows] = [search.margin for search in searches]
        self._order[rows], self._started = self._started + np.arange(len(rows)), self._started + len(rows)
        self.steps[rows] = self.fed[rows] = 0
        return Paths(rows, np.zeros_like(rows), np.zeros(len(rows)), np.full_like(rows, -1))

    def choose(self, budget: int, room: Indices) -> Moves:
        """The next moves, with at most `budget` tokens in all and `room[seat]` for a row. It changes nothing."""
        seats, nodes = self._open.seats, self._open.nodes
        best, logprobs = group_starts(seats), self._open.logprobs
        is_next = self._scores_all[seats] | (np.arange(len(seats)) - best <= self.steps[seats] // _STEPS_TO_WIDEN)
        is_next |= logprobs > logprobs[best] - self._margin[seats]
        places = np.flatnonzero(is_next & (nodes >= 0) & ~self._is_waiting[seats])[: budget + 1]
        paths = self._open.at(places)
        scores_all, first = self._scores_all[paths.seats], group_starts(paths.seats)
        wanted = np.where(scores_all | (paths.logprobs > _LIKELY), self._forest.of(paths)[TO_FORK], 1)
        before = wanted.cumsum() - wanted
        wanted = np.minimum(wanted, np.maximum(0, room[paths.seats] - (before - before[first])))
        counts = np.minimum(wanted, np.maximum(0, budget - (wanted.cumsum() - wanted)))
        # A search that was cut short would take other turns, so its tokens would depend on its neighbors.
        if len(short := np.flatnonzero(counts < wanted)) and first[short[0]] and not scores_all[short[0]]:
            counts[first[short[0]] :] = 0
        taken = np.flatnonzero(counts)
        return Moves(paths.at(taken), counts[taken], places[taken])

    def tokens(self, moves: Moves) -> tuple[Indices, Indices]:
        """The tokens to feed, and how far after the prompt each move begins."""
        first = self._forest.index(moves.paths)
        return self._forest.nodes[TOKEN, ranges(first, moves.counts)], self._forest.nodes[DEPTH, first] - 1

    def ways(self, paths: Paths, counts: Indices) -> Ways:
        forest, moves = self._forest, np.arange(len(counts)).repeat(counts)
        nodes = forest.nodes[:, ranges(forest.index(paths), counts)]
        queries = np.arange(len(moves)).repeat(nodes[WAY_COUNT])
        tokens, targets = forest.ways[:, ranges(nodes[FIRST_WAY], nodes[WAY_COUNT])]
        moves = moves[queries]
        return Ways(paths, queries, tokens, moves, targets, queries == counts.cumsum()[moves] - 1)

    def commit(self, moves: Moves) -> None:
        """The moves have gone to the model. Their rows wait for `receive`."""
        seats, staying = moves.paths.seats, np.ones(len(self._open.seats), bool)
        staying[moves.places] = False
        self._open = self._open.at(np.flatnonzero(staying))
        self._is_waiting[seats] = True
        self.steps[seats] += 1  # Once for a row, however many moves it has.
        np.add.at(self.fed, seats, moves.counts)

    def receive(self, ways: Ways, logprobs: Floats, origins: Indices) -> dict[int, Reading]:
        """`origins` names each move's last token. Returns the labels of the rows that have ended, by seat."""
        seats = ways.paths.seats
        self._is_waiting[seats] = False
        paths = self._open.followed_by(_extended(ways, logprobs, origins))
        ended = dict.fromkeys(seats[ways.moves[np.isnan(logprobs)]].tolist(), Reading(-1))
        if ended:
            paths = paths.at(np.flatnonzero(~np.isin(paths.seats, list(ended))))
        paths = self._pruned(paths)
        is_done = ~self._is_waiting
        is_done[paths.seats[paths.nodes >= 0]] = False
        self._open = paths.at(np.flatnonzero(~is_done[paths.seats]))
        ended |= _rankings(paths.at(np.flatnonzero(is_done[paths.seats])))
        self._forest.clear(list(ended))
        return ended

    def abandon(self, seat: int) -> None:
        """For a row that does not wait for `receive`."""
        self._open = self._open.at(np.flatnonzero(self._open.seats != seat))
        self._forest.clear([seat])

    def _pruned(self, paths: Paths) -> Paths:
        """In order, and without what cannot beat a label of its row, or come within its margin."""
        # Complex numbers sort by one part and then the other, and a stable sort is quick over what is in order.
        keys = np.empty(len(paths.seats), np.complex128)
        keys.real, keys.imag = self._order[paths.seats], -paths.logprobs
        order = keys.argsort(kind="stable")
        seats, is_label = paths.seats[order], paths.nodes[order] < 0
        labels_before = is_label.cumsum() - is_label
        is_kept = self._scores_all[seats] | (labels_before == labels_before[group_starts(seats)])
        if self._margin[seats].any():
            logprobs, best = paths.logprobs[order], np.full(len(self._margin), -np.inf)
            np.maximum.at(best, seats[is_label], logprobs[is_label])
            is_kept |= logprobs > best[seats] - self._margin[seats]
        return paths.at(order[is_kept])


def _extended(ways: Ways, logprobs: Floats, origins: Indices) -> Paths:
    """The paths that go on from the moves. A label's end tokens count together."""
    own, onward = np.flatnonzero(~ways.is_onward), np.flatnonzero(ways.is_onward)
    reached = ways.paths.logprobs + np.bincount(ways.moves[own], logprobs[own], len(origins))
    moves, targets = ways.moves[onward], ways.targets[onward]
    firsts = np.flatnonzero(np.append(True, (targets[1:] != targets[:-1]) | (moves[1:] != moves[:-1])))
    with np.errstate(invalid="ignore"):  # A row with NaN fails.
        added = np.logaddexp.reduceat(logprobs[onward], firsts)
    moves = moves[firsts]
    return Paths(ways.paths.seats[moves], targets[firsts], reached[moves] + added, origins[moves])


def _rankings(labels: Paths) -> dict[int, Reading]:
    pairs = list(zip((~labels.nodes).tolist(), labels.logprobs.tolist(), strict=True))
    bounds = [*np.unique(group_starts(labels.seats)).tolist(), len(pairs)]
    seats = labels.seats[bounds[:-1]].tolist()
    return {seat: Reading(0, (), pairs[start:end]) for seat, start, end in zip(seats, bounds, bounds[1:], strict=False)}


class _Forest:
    """The tries in use, end to end in one array, so that rows with different labels share the work."""

    def __init__(self, seats: int) -> None:
        self.nodes, self.ways = np.empty((5, 0), np.int64), np.empty((2, 0), np.int64)
        self._trie_of: dict[int, LabelTrie] = {}
        self._roots: dict[LabelTrie, int] = {}
        self._root_of = np.zeros(seats, np.int64)

    def plant(self, seats: Sequence[int], tries: Sequence[LabelTrie]) -> None:
        self._trie_of.update(zip(seats, tries, strict=True))
        if not self._roots.keys() >= set(tries):
            self._join(list(dict.fromkeys(self._trie_of.values())))
            seats = list(self._trie_of)
        self._root_of[seats] = [self._roots[self._trie_of[seat]] for seat in seats]

    def clear(self, seats: Sequence[int]) -> None:
        for seat in seats:
            del self._trie_of[seat]

    def index(self, paths: Paths) -> Indices:
        return self._root_of[paths.seats] + paths.nodes

    def of(self, paths: Paths) -> Indices:
        return self.nodes[:, self.index(paths)]

    def _join(self, tries: list[LabelTrie]) -> None:
        self.nodes = np.concatenate([trie.nodes for trie in tries], axis=1)
        self.ways = np.concatenate([trie.ways for trie in tries], axis=1)
        self.nodes[FIRST_WAY] = self.nodes[WAY_COUNT].cumsum() - self.nodes[WAY_COUNT]
        self._roots = dict(zip(tries, np.flatnonzero(self.nodes[DEPTH] == 0).tolist(), strict=True))
