"""Continuous batching over the prefix tree, in plain integers.

Work runs in order of admission, so a node is always filled before, or in the same step as, the tokens below it.
An answer that finds no slots to grow into waits for other requests to end, and nothing new starts meanwhile.
"""

from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from prefixflow.engine.admission import Admission
from prefixflow.engine.decoding.decoder import Read, Reading
from prefixflow.engine.decoding.search import NO_MOVES, Floats
from prefixflow.engine.request import Completion
from prefixflow.engine.running import Running
from prefixflow.engine.searching import Searching, SearchWork
from prefixflow.engine.seats import Seats
from prefixflow.engine.states import Segment, State, cut_at_saves
from prefixflow.engine.step import Scored, Step, StepBuilder, joined, ranges
from prefixflow.engine.tree import Node, PrefixTree

_MOST_STARVED = 0.25
"""Of the running requests, the share that may wait for slots. Past it, the youngest of them give theirs to the rest."""


@dataclass(slots=True)
class Work:
    """The requests in a step, apart from searches under way. Only the last may run less than it has waiting."""

    rows: list[Running] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    read_ends: list[int] = field(default_factory=list)
    """For each row: its tokens, and where its reads end."""
    reads: list[Read] = field(default_factory=list)
    is_cut: bool = False
    states: list[State] = field(default_factory=list)
    """With recurrent layers: each row's after the step."""


@dataclass(frozen=True, slots=True)
class Batch:
    step: Step
    """Its logit rows are those of `work.reads`, and then those of the searches' moves."""
    work: Work
    searches: SearchWork | None
    decode_tokens: int

    @property
    def reads(self) -> list[Read]:
        return self.work.reads

    @property
    def scored(self) -> Scored | None:
        return self.searches.scored if self.searches else None


class Scheduler:
    def __init__(
        self, capacity: int, spans: Iterator[int], *, share: bool, max_tokens: int, max_reads: int, depth: int = 1
    ) -> None:
        self.depth = depth
        """Steps in flight at once, 1 or 2. With 2, twice the rows run, and those that wait for the host take turns."""
        self.max_tokens = max_tokens
        """The token budget of a step."""
        self.max_reads = max_reads
        """The most rows of logits in a step."""
        self.tree = PrefixTree(capacity)
        self.running: dict[Running, None] = {}
        self._seats = Seats(depth * max_reads)
        self.admission = Admission(self.tree, self._seats, spans, share=share)
        self.waiting = self.admission.waiting
        self._searching = Searching(self._seats)
        self._fed: dict[Running, None] = {}
        """The running requests that are not searching. Those that are past their prompt come first."""
        self.is_stalled = False

    def schedule(self) -> Batch | None:
        """The next step, if any work is ready. Until `commit`, a step that fails can be scheduled again.

        It may be called before the last step is delivered. Tokens that are not known yet then stand as `~index`.
        """
        moves = self._searching.choose(min(self.max_tokens, self.max_reads)) if self._searching else NO_MOVES
        moved = int(moves.counts.sum())
        # Admission splits nodes, so all the work is chosen before any of it is laid out.
        work = self._choose(self.max_tokens - moved, self.max_reads - moved)
        self.is_stalled = bool(self.waiting) and not self.running
        if not (work.rows or moved):
            return None
        decoding = bisect(work.rows, False, key=lambda running: running.position < running.leaf.end)
        steps = [self._lay_out_decodes(work, decoding)] if decoding else []
        steps += [_lay_out_prefills(work, decoding)] if decoding < len(work.rows) else []
        steps += [self._searching.lay_out(moves)] if moved else []
        step = joined(steps)
        if self.admission.most_states is not None:
            searched = self._searching.segments(moves, step.slots[len(step.slots) - moved :])
            step = replace(step, segments=[*_segments(work), *searched])
        starts = [
            (running, search, end - 1)
            for running, end in zip(work.rows[: len(work.rows) - work.is_cut], work.read_ends, strict=False)
            if running.searched and (search := running.reads[-1].search)
        ]
        searches = None
        if starts or moved:
            searches = self._searching.work(moves, step.slots[len(step.slots) - moved :], starts, len(work.reads))
        prefills = zip(work.rows[decoding:], work.counts[decoding:], strict=True)
        prompt_tokens = sum(min(count, row.leaf.end - row.position) for row, count in prefills if not row.is_resumed)
        return Batch(step, work, searches, len(step.tokens) - prompt_tokens)

    def commit(self, batch: Batch) -> None:
        """The device has taken the step."""
        work = batch.work
        for running, end in zip(work.rows[: len(work.rows) - work.is_cut], work.read_ends, strict=False):
            running.launch(end - 1)
        for running, state in zip(work.rows, work.states, strict=False):
            running.state = state
        if work.is_cut:
            work.rows[-1].launch_part(work.counts[-1], len(work.reads) - [0, *work.read_ends][-2])
        if batch.searches:
            self._searching.commit(batch.searches)
            for running in batch.searches.starting:
                del self._fed[running]

    def deliver(self, batch: Batch, readings: list[Reading], logprobs: Floats) -> list[Completion]:
        """Hand a committed batch's readings to the decoders, and return the requests that ended.

        `logprobs` are those of `batch.scored`.
        """
        work, ended, start = batch.work, [], 0
        starting = set(batch.searches.starting) if batch.searches else ()
        for running, end in zip(work.rows[: len(work.rows) - work.is_cut], work.read_ends, strict=False):
            if running not in starting and running.receive(readings[start:end]):
                ended.append(running)
            elif running.stepped_back and running.state:  # A state cannot step back, so its tokens run again.
                self._requeue(running)
            start = end
        if work.is_cut:
            work.rows[-1].receive_part(readings[start:])
        if batch.searches:
            found = self._searching.receive(batch.searches, logprobs)
            ended += [running for running, labels in found if running.receive([labels])]
            ended += [running for running in self._searching.cramped(batch.searches) if not self._widen(running)]
        return [self._retire(running) for running in ended]

    def _widen(self, running: Running) -> bool:
        """More room for a search, which starts over if the pool has none now. False if it never will."""
        start, can_grow = running.room_end, running.widen_search()
        if can_grow and self.admission.extend(running):
            self._searching.add_room(running, start)
            return True
        self._searching.abandon(running)
        if can_grow:
            running.restart_search()
            self.admission.preempt(running)
            del self.running[running]
        return can_grow

    def _choose(self, tokens_left: int, reads_left: int) -> Work:
        """The last row is cut where a budget ends."""
        work, budgets = Work(), (tokens_left, reads_left)
        starved: list[Running] = []
        rows, counts, reads, read_ends = work.rows, work.counts, work.reads, work.read_ends
        for running in chain(self._fed, self._admitted(starved)) if tokens_left and reads_left else ():
            if not (count := len(running.tokens)):
                continue
            if running.position + count + running.searched > running.room_end and not self.admission.extend(running):
                starved.append(running)
                continue
            rows.append(running)
            reads += running.reads
            tokens_left -= count
            if tokens_left > 0 and len(reads) < reads_left:
                counts.append(count)
                read_ends.append(len(reads))
                continue
            over = max(-tokens_left, len(reads) - reads_left)
            del reads[len(reads) - min(over, len(running.reads)) :]
            counts.append(count - over)
            read_ends.append(len(reads))
            work.is_cut = over > 0
            break
        if self._preempt(starved) and not rows:
            return self._choose(*budgets)
        return work

    def _admitted(self, starved: list[Running]) -> Iterator[Running]:
        """New requests, for as long as the caller wants more and they fit."""
        while self.waiting and not starved and not self._seats.is_full and (admitted := self.admission.admit()):
            self.running[admitted] = self._fed[admitted] = None
            yield admitted

    def _preempt(self, starved: list[Running]) -> bool:
        idle = [running for running in starved if not running.in_flight]
        if len(idle) <= _MOST_STARVED * len(self.running):
            return False
        while idle:
            if self.admission.extend(idle[0]):
                del idle[0]
                continue
            self._requeue(idle.pop())
        return True

    def _requeue(self, running: Running) -> None:
        self.admission.preempt(running)
        del self.running[running], self._fed[running]

    def _lay_out_decodes(self, work: Work, rows: int) -> Step:
        """The first `rows` rows, which are past their prompts."""
        decoding, counts = work.rows[:rows], np.array(work.counts[:rows])
        tokens = np.array([token for running in decoding for token in running.tokens][: counts.sum()])
        seats, positions = np.array([[row.seat for row in decoding], [row.position for row in decoding]])
        reads = np.diff(work.read_ends[:rows], prepend=0)
        return self._seats.lay_out(seats, positions, counts, tokens, ranges(counts.cumsum() - reads, reads))

    def _retire(self, running: Running) -> Completion:
        completion = running.finish()
        self.admission.retire(running)
        del self.running[running]
        self._fed.pop(running, None)
        return completion


def _segments(work: Work) -> Iterator[Segment]:
    for row, count in zip(work.rows, work.counts, strict=True):
        yield from (own := list(cut_at_saves(row.state, row.position, count, row.saves)))
        assert isinstance(own[-1].target, State)
        work.states.append(own[-1].target)


def _lay_out_prefills(work: Work, first: int) -> Step:
    builder, read = StepBuilder(), work.read_ends[first - 1] if first else 0
    for running, count, end in zip(work.rows[first:], work.counts[first:], work.read_ends[first:], strict=True):
        _add(builder, running.leaf, running.position, running.tokens[:count])
        builder.logit_rows += range(len(builder.tokens) - (end - read), len(builder.tokens))
        read = end
    return builder.build()


def _add(builder: StepBuilder, node: Node, position: int, tokens: Sequence[int]) -> None:
    """The first tokens are in the node's ancestors if a later prompt has split it."""
    if (above := node.start - position) > 0 and node.parent:
        _add(builder, node.parent, position, tokens[:above])
        position, tokens = node.start, tokens[above:]
    if tokens:
        builder.add(node, position, tokens)
