"""Feeds a round's shards to the workers, gathers their answers, and recovers when a worker dies.

Any request that a worker held may have killed it. Those requests run again in two halves, each alone on a worker, and
a half that kills again is halved again. A request that kills twice by itself becomes an error row.
"""

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from prefixflow.pipeline.errors import JobError, RowError, RunError, TransientError
from prefixflow.pipeline.records import Entry, Planned
from prefixflow.pipeline.worker_stats import Effort, summed
from prefixflow.pipeline.store.rounds import Round
from prefixflow.pipeline.backends.engine.assignment import Assignment
from prefixflow.pipeline.backends.engine.executor import Crew, Death
from prefixflow.pipeline.planning.follow_ups import FollowUps
from prefixflow.pipeline.backends.engine.worker import LOOKAHEAD, Call, Report

logger = logging.getLogger(__name__)

_HOPELESS = 32
"""Deaths with no answer between them. Halving the largest shard down to one request takes 15."""
_LOADS = 3
"""How often in a row a worker may die while it loads."""
_RESERVE_BYTES = 256 << 20
"""Of prompts that a worker holds. Beyond this it gets no more in advance."""


class _Suspects(NamedTuple):
    requests: list[Planned]
    has_killed: bool = False
    """It is one request, and a worker has died with nothing else."""


@dataclass
class _Hand:
    """What is known of one worker's life."""

    calls: deque[int] = field(default_factory=lambda: deque([0]))
    """The number of requests in each call that it has yet to report on. Its start is the first."""
    last_effort: Effort | None = None
    """None until it has loaded."""
    waiting: int = 0
    held: dict[int, Planned] = field(default_factory=dict)
    follow_ups: list[Planned] = field(default_factory=list)
    released: list[int] = field(default_factory=list)
    """These two go with its next call."""
    suspects: _Suspects | None = None
    unanswered_tokens: int = 0
    answers: int = 0
    engine_seconds: float = 0.0
    failed_loads: int = 0
    """Of the workers that it replaces."""

    def answers_in(self, seconds: float) -> float:
        """At its speed so far."""
        return seconds * self.answers / self.engine_seconds if self.engine_seconds else 0


class Dispatcher:
    def __init__(self, crew: Crew) -> None:
        """Starts the workers, and does not wait for them."""
        self._crew = crew
        self._hands = [_Hand() for _ in range(crew.size)]
        self._suspects: deque[_Suspects] = deque()
        self._shard_of: dict[int, int] = {}
        self._unanswered: Counter[int] = Counter()
        self.answers: dict[int, list[Entry]] = {}
        """These two are by shard, for those under way."""
        self._deaths = 0
        self._has_loaded = False
        self.finished: deque[tuple[int, list[Entry]]] = deque()
        """Whole shards, for the caller to store and remove."""
        self.efforts: list[Effort] = []
        """Likewise."""
        for worker in range(crew.size):
            crew.start(worker)

    def wait_for_load(self) -> None:
        """Return once all workers have loaded for the first time."""
        while not self._has_loaded:
            worker, news = self._crew.receive()
            if isinstance(news, Death):
                self._load_again(worker, news.cause)
            else:
                self._note(self._hands[worker], news)
            self._has_loaded = all(hand.last_effort for hand in self._hands)

    def begin(
        self, planned: Round, on_report: Callable[[int, list[Entry]], None], follow_ups: FollowUps | None = None
    ) -> list[int]:
        """Turn to a round. Returns its pending shards, about as they will finish.

        `on_report` gets the number of tokens that a worker has run, and the entries that it has finished.
        """
        self._round, self._on_report, self._follow_ups = planned, on_report, follow_ups
        self._assignment = Assignment(planned.shards, planned.pending, planned.common_tokens, self._crew.size)
        order = self._assignment.expected_order()
        for worker, hand in enumerate(self._hands):
            if hand.last_effort is None:
                self._assignment.abandon(worker)
        return order

    def advance(self) -> None:
        """Hand out work, and wait for one worker's news. Raises `TransientError` for a death that is news."""
        self._feed_all()
        try:
            worker, news = self._crew.receive()
        except JobError as error:
            if all(hand.last_effort for hand in self._hands):
                raise
            raise RunError(f"a worker died, and could not be started again: {error}") from None
        if isinstance(news, Death):
            recover = self._bury if self._hands[worker].last_effort else self._load_again
            recover(worker, news.cause)
            return
        hand = self._hands[worker]
        self._note(hand, news)
        self._follow(hand, news.entries)
        for entry in news.entries:
            del hand.held[entry.order]
            hand.unanswered_tokens -= entry.computed_tokens + entry.decode_tokens
            self._deaths = 0
            self._file(entry)
        hand.suspects = hand.suspects if hand.held else None
        self._on_report(news.forward_tokens, news.entries)
        if self._crew.reserve_seconds:
            self._feed_all()  # The caller may be away for seconds now, storing a shard.

    def _feed_all(self) -> None:
        for worker, hand in enumerate(self._hands):
            while hand.last_effort and self._feed(worker, hand):
                pass

    def _feed(self, worker: int, hand: _Hand) -> bool:
        """Make the worker's next call, if there is something to tell it, or if it has work and too few calls."""
        requests: list[Planned] = []
        if self._suspects and not hand.held:
            hand.suspects = self._suspects.popleft()
            requests = hand.suspects.requests
            hand.held |= {request.order: request for request in requests}
        while not hand.suspects and self._wants_more(hand, waiting := hand.waiting + sum(hand.calls) + len(requests)):
            if (shard := self._assignment.take(worker, is_idle=not waiting)) is None:
                break
            self.answers[shard] = []
            requests += self._enter(hand, shard, self._round.requests(shard))
        call = Call(requests, hand.follow_ups, hand.released)
        if not (hand.held and (any(call) or len(hand.calls) < self._crew.depth)):
            return False
        hand.calls.append(len(requests))
        self._crew.send(worker, call)
        hand.follow_ups, hand.released = [], []
        return True

    def _wants_more(self, hand: _Hand, waiting: int) -> bool:
        return waiting < LOOKAHEAD or (
            waiting < hand.answers_in(self._crew.reserve_seconds)
            and sum(len(request.prompt) for request in hand.held.values()) < _RESERVE_BYTES
        )

    def _follow(self, hand: _Hand, entries: list[Entry]) -> None:
        """Give the worker the requests that waited for these answers. They count as part of the same shard."""
        by_shard = defaultdict(list)
        for entry in entries:
            if (request := hand.held[entry.order]).hold:
                by_shard[self._shard_of[entry.order]].append((request, entry))
                hand.released.append(entry.order)
        for shard, answered in by_shard.items():
            if self._follow_ups:
                hand.follow_ups += self._enter(hand, shard, self._follow_ups.after(shard, answered))

    def _enter(self, hand: _Hand, shard: int, requests: list[Planned]) -> list[Planned]:
        hand.held |= {request.order: request for request in requests}
        self._shard_of |= {request.order: shard for request in requests}
        self._unanswered[shard] += len(requests)
        return requests

    def _note(self, hand: _Hand, report: Report) -> None:
        for _ in range(report.calls):
            hand.calls.popleft()
        hand.answers += len(report.entries)
        hand.engine_seconds += report.effort.engine_seconds
        hand.last_effort, hand.waiting = report.effort, report.waiting
        hand.unanswered_tokens += report.forward_tokens
        self.efforts = summed([*self.efforts, report.effort])

    def _file(self, entry: Entry) -> None:
        shard = self._shard_of.pop(entry.order)
        self.answers[shard].append(entry)
        self._unanswered[shard] -= 1
        if not self._unanswered[shard]:
            self.finished.append((shard, self.answers.pop(shard)))
            if self._follow_ups:
                self._follow_ups.forget(shard)

    def _load_again(self, worker: int, cause: str) -> None:
        self._hands[worker] = hand = _Hand(failed_loads=self._hands[worker].failed_loads + 1)
        others_go_on = self._has_loaded and any(other.last_effort for other in self._hands)
        if hand.failed_loads >= _LOADS and not others_go_on:
            raise RunError(f"worker {worker} died {hand.failed_loads} times while loading the model: {cause}")
        logger.warning("worker %d died while loading the model (%s). Starting it again.", worker, cause)
        self._crew.start(worker)

    def _bury(self, worker: int, cause: str) -> None:
        is_news = not self._suspects and all(hand.last_effort and not hand.suspects for hand in self._hands)
        dead, self._hands[worker] = self._hands[worker], _Hand()
        self._deaths += 1
        if self._deaths == _HOPELESS:
            raise RunError(f"workers died {_HOPELESS} times without giving an answer. The last cause: {cause}")
        assert dead.last_effort
        self.efforts.append(dead.last_effort.of_discarding(dead.unanswered_tokens))
        self._assignment.abandon(worker)
        self._crew.start(worker)

        lost = [replace(request, hold=0) for request in dead.held.values()]  # Suspects run with nothing beside them.
        if len(lost) > 1:
            self._suspects.extendleft(_Suspects(half) for half in (lost[len(lost) // 2 :], lost[: len(lost) // 2]))
        elif lost and not (dead.suspects and dead.suspects.has_killed):
            self._suspects.appendleft(_Suspects(lost, has_killed=True))
        elif lost:
            error = RowError("worker_died", f"it killed its worker each time that it ran ({cause})")
            blame = lost[0].blame(f"row {lost[0].row}", error)
            self._file(entry := Entry(**lost[0].origin(), error_code=error.code, error=blame))
            self._on_report(0, [entry])
        message = f"worker {worker} died with {len(lost):,} unanswered requests ({cause})"
        if is_news:
            raise TransientError(message)
        logger.warning("%s. Starting it again.", message)
