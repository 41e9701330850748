"""Continuous batching over the prefix tree, in plain integers.

Requests are admitted in depth-first order, each with slots for its uncached tokens and its longest answer, so nothing
is preempted and nothing deadlocks. Work runs in order of admission, so a node is always filled before, or in the same
step as, the tokens below it.
"""

from bisect import bisect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np

from prefixflow.engine.decoding.decoder import Read, Reading
from prefixflow.engine.decoding.search import NO_MOVES, Floats
from prefixflow.engine.request import Completion, Request
from prefixflow.engine.running import Running
from prefixflow.engine.searching import Searching, SearchWork
from prefixflow.engine.seats import Seats
from prefixflow.engine.slots import Extent
from prefixflow.engine.step import Scored, Step, StepBuilder, joined, ranges
from prefixflow.engine.tree import Bookmark, Node, PrefixTree, Tokens


@dataclass(slots=True)
class Work:
    """The requests in a step, apart from searches under way. Only the last may run less than it has waiting."""

    rows: list[Running] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    read_ends: list[int] = field(default_factory=list)
    """For each row: its tokens, and where its reads end."""
    reads: list[Read] = field(default_factory=list)
    is_cut: bool = False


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


class Restoration(NamedTuple):
    tokens: int
    write: Callable[[list[Extent]], None]
    """Puts their KV into these slots."""


class Prefixes(Protocol):
    """KV that is kept outside the pool."""

    def find(self, request: Request, held: int) -> Restoration | None:
        """The prompt's tokens from `held` on that need not be computed."""

    def offer(self, request: Request, extents: list[Extent]) -> None:
        """A request with something to keep has ended. These slots have its prompt."""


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
        self.prefixes: Prefixes | None = None
        self.waiting: deque[Request] = deque()
        self.running: dict[Running, None] = {}
        self._seats = Seats(depth * max_reads)
        self._searching = Searching(self._seats)
        self._fed: dict[Running, None] = {}
        """The running requests that are not searching. Those that are past their prompt come first."""
        self._spans = spans
        self._share = share
        # In depth-first order the next prompt shares most with the last one, so that path is kept for it.
        self._last = Bookmark(self.tree)
        self._pins: dict[Request, Bookmark] = {}
        """For each follow-up, what it shares. These are the first of `waiting`."""
        self._held: dict[int, Node] = {}
        self.is_stalled = False

    def follow(self, requests: Sequence[Request], released: Iterable[int]) -> None:
        for request in requests:
            self.waiting.insert(len(self._pins), request)
            self._pins[request] = pin = Bookmark(self.tree)
            pin.move(self._match(self.tree.path_of(request.prompt, request.fence)))
        for id in released:
            if leaf := self._held.pop(id, None):
                self.tree.release(leaf)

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
        starts = [
            (running, search, end - 1)
            for running, end in zip(work.rows[: len(work.rows) - work.is_cut], work.read_ends, strict=False)
            if running.reads and (search := running.reads[-1].search)
        ]
        searches = None
        if starts or moved:
            searches = self._searching.work(moves, step.slots[len(step.slots) - moved :], starts, len(work.reads))
        prefills = zip(work.rows[decoding:], work.counts[decoding:], strict=True)
        prompt_tokens = sum(min(count, running.leaf.end - running.position) for running, count in prefills)
        return Batch(step, work, searches, len(step.tokens) - prompt_tokens)

    def commit(self, batch: Batch) -> None:
        """The device has taken the step."""
        work = batch.work
        for running, end in zip(work.rows[: len(work.rows) - work.is_cut], work.read_ends, strict=False):
            running.launch(end - 1)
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
            start = end
        if work.is_cut:
            work.rows[-1].receive_part(readings[start:])
        if batch.searches:
            found = self._searching.receive(batch.searches, logprobs)
            ended += [running for running, labels in found if running.receive([labels])]
        return [self._retire(running) for running in ended]

    def _choose(self, tokens_left: int, reads_left: int) -> Work:
        """The last row is cut where a budget ends."""
        work = Work()
        rows, counts, reads, read_ends = work.rows, work.counts, work.reads, work.read_ends
        for running in chain(self._fed, self._admitted()) if tokens_left and reads_left else ():
            if not (count := len(running.tokens)):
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
        return work

    def _admitted(self) -> Iterator[Running]:
        """New requests, for as long as the caller wants more and they fit."""
        while self.waiting and len(self.running) < self._seats.count:
            if admitted := self._admit(self.waiting[0]):
                if pin := self._pins.pop(self.waiting.popleft(), None):
                    pin.drop()
                self.running[admitted] = self._fed[admitted] = None
                yield admitted
            elif self.running or self._held or not self._give_up_a_path():
                return

    def _lay_out_decodes(self, work: Work, rows: int) -> Step:
        """The first `rows` rows, which are past their prompts."""
        decoding, counts = work.rows[:rows], np.array(work.counts[:rows])
        tokens = np.array([token for running in decoding for token in running.tokens][: counts.sum()])
        seats, positions = np.array([[row.seat for row in decoding], [row.position for row in decoding]])
        reads = np.diff(work.read_ends[:rows], prepend=0)
        return self._seats.lay_out(seats, positions, counts, tokens, ranges(counts.cumsum() - reads, reads))

    def _give_up_a_path(self) -> bool:
        """Only follow-ups that have yet to start fill the pool. The last of them computes its prompt again."""
        marks = [*reversed(self._pins.values())][:-1]
        mark = next((mark for mark in [self._last, *marks] if mark.node is not self.tree.root), None)
        if mark:
            mark.drop()
        return mark is not None

    def _match(self, prompt: Tokens) -> Node:
        # The last token always runs, because its logits are needed.
        splits, cached = self.tree.splits, self.tree.match(prompt[: -1 if self._share else 0])
        if self.tree.splits > splits:
            self._seats.split_at(sum(cached.extents[-1]))
        return cached

    def _admit(self, request: Request) -> Running | None:
        prompt, room = self.tree.path_of(request.prompt, request.fence), request.decoder.room
        mark = self._pins.get(request, self._last)
        mark.move(cached := self._match(prompt))
        spare = request.hold if mark is self._last and (self.running or self._held) else 0
        if len(prompt) - cached.end + room + spare > self.tree.slots.available:
            return None
        if self.prefixes and (found := self.prefixes.find(request, cached.end)):
            # Its span is no request's, so its tokens are charged to none.
            cached = self.tree.grow(cached, prompt[cached.end :][: found.tokens].copy(), 0, next(self._spans))
            cached.is_leaf = False
            mark.move(cached)
            found.write(cached.extents)
        leaf = self.tree.grow(cached, prompt[cached.end :].copy(), room, next(self._spans))
        mark.move(self.tree.hold(leaf))
        return Running(request, leaf, self._seats.take(leaf))

    def _retire(self, running: Running) -> Completion:
        completion = running.finish()
        if self.prefixes and running.request.keep and not completion.error:
            path = reversed(list(running.leaf.path()))
            self.prefixes.offer(running.request, [extent for node in path for extent in node.extents])
        del self.running[running]
        self._fed.pop(running, None)
        self._seats.release(running.seat)
        if running.request.hold:
            self._held[running.request.id] = running.leaf
        else:
            self.tree.release(running.leaf)
        return completion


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
