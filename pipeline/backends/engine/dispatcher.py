"""Feeds a round's shards to the workers, gathers their answers, and recovers when a worker dies.

Any request that a worker had may have killed it. Those requests run again in two halves, each alone on a worker, and
a half that kills again is halved again. A request that kills twice by itself becomes an error row.
"""

import logging
from collections import deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from prefixflow.pipeline.backends.backend import Progress, Work
from prefixflow.pipeline.backends.engine.assignment import Assignment
from prefixflow.pipeline.backends.engine.executor import Death, Executor
from prefixflow.pipeline.backends.engine.worker import LOOKAHEAD, Call, Report
from prefixflow.pipeline.caches.database import PrefixSettings
from prefixflow.pipeline.errors import JobError, RunError, TransientError
from prefixflow.pipeline.planning.shards import add_branch_points
from prefixflow.pipeline.records import Answer, Request, WorkerStats

logger = logging.getLogger(__name__)

_HOPELESS = 32
"""Deaths with no answer between them. Halving the largest shard down to one request takes 15."""
_LOADS = 3
"""How often in a row a worker may die while it loads."""
_RESERVE_BYTES = 256 << 20
"""Of prompts that a worker has yet to answer. Beyond this it gets no more in advance."""


class _Suspects(NamedTuple):
    requests: list[Request]
    has_killed: bool = False
    """It is one request, and a worker has died with nothing else."""


@dataclass
class _WorkerState:
    """What is known of one worker's life."""

    calls: deque[int] = field(default_factory=lambda: deque([0]))
    """The number of requests in each call that it has yet to report on. Its start is the first."""
    last_stats: WorkerStats | None = None
    """None until it has loaded."""
    waiting: int = 0
    unanswered: dict[int, Request] = field(default_factory=dict)
    follow_ups: list[Request] = field(default_factory=list)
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

    def given(self, requests: list[Request]) -> list[Request]:
        self.unanswered |= {request.order: request for request in requests}
        return requests


class Pool:
    """The workers of a run, which outlive its rounds."""

    def __init__(self, executor: Executor, uses_branch_points: bool = False) -> None:
        """Starts them, and does not wait."""
        self.executor, self.states = executor, [_WorkerState() for _ in range(executor.size)]
        self.stats: list[WorkerStats] = []
        """Those that are yet to be reported."""
        self.attempts: list[tuple[str, PrefixSettings | None]] = []
        """The one under way, unless it started the workers."""
        self.uses_branch_points, self._has_loaded = uses_branch_points, False
        for worker in range(executor.size):
            executor.start(worker)

    def wait_until_ready(self) -> None:
        while not self._has_loaded:
            worker, news = self.executor.receive()
            if isinstance(news, Death):
                self.load_again(worker, news.cause)
            else:
                self.note(self.states[worker], news)
            self._has_loaded = all(state.last_stats for state in self.states)

    def dispatch(self, work: Work) -> "Dispatcher":
        return Dispatcher(self, work)

    def note(self, state: _WorkerState, report: Report) -> None:
        for _ in range(report.calls):
            state.calls.popleft()
        state.answers += len(report.answers)
        state.engine_seconds += report.stats.engine_seconds
        state.last_stats, state.waiting = report.stats, report.waiting
        state.unanswered_tokens += report.forward_tokens
        self.stats.append(report.stats)

    def load_again(self, worker: int, cause: str) -> None:
        self.states[worker] = state = _WorkerState(failed_loads=self.states[worker].failed_loads + 1)
        others_go_on = self._has_loaded and any(other.last_stats for other in self.states)
        if state.failed_loads >= _LOADS and not others_go_on:
            raise RunError(f"worker {worker} died {state.failed_loads} times while loading the model: {cause}")
        logger.warning("worker %d died while loading the model (%s). Starting it again.", worker, cause)
        self.executor.start(worker)


class Dispatcher:
    def __init__(self, pool: Pool, work: Work) -> None:
        self._pool, self._work, self._executor, self._states = pool, work, pool.executor, pool.states
        self._suspects: deque[_Suspects] = deque()
        self._deaths = 0
        self._assignment = Assignment(work.shards, work.pending, work.common_tokens, len(pool.states))
        self.order = self._assignment.expected_order()
        for worker, state in enumerate(pool.states):
            if state.last_stats is None:
                self._assignment.abandon(worker)

    def advance(self) -> Progress:
        """Raises `TransientError` for a death that is news."""
        self._feed_all()
        try:
            worker, news = self._executor.receive()
        except JobError as error:
            if all(state.last_stats for state in self._states):
                raise
            raise RunError(f"a worker died, and could not be started again: {error}") from None
        state, answers, tokens = self._states[worker], list[Answer](), 0
        if not isinstance(news, Death):
            self._take(state, news)
            answers, tokens = news.answers, news.forward_tokens
        elif state.last_stats:
            answers = self._replace(worker, state.last_stats, news.cause)
        else:
            self._pool.load_again(worker, news.cause)
        if self._executor.reserve_seconds:
            self._feed_all()  # The caller may be away for seconds now, storing a shard.
        stats, self._pool.stats = self._pool.stats, []
        return Progress(answers, stats, tokens)

    def _take(self, state: _WorkerState, report: Report) -> None:
        self._pool.note(state, report)
        answered = [(state.unanswered.pop(answer.order), answer) for answer in report.answers]
        if held := [(request, answer) for request, answer in answered if request.hold]:
            state.released += [request.order for request, _ in held]
            state.follow_ups += state.given(self._work.follow_ups(held))
        state.unanswered_tokens -= sum(answer.computed_tokens + answer.decode_tokens for answer in report.answers)
        state.suspects = state.suspects if state.unanswered else None
        self._deaths = 0 if answered else self._deaths

    def _feed_all(self) -> None:
        for worker, state in enumerate(self._states):
            while state.last_stats and self._feed(worker, state):
                pass

    def _feed(self, worker: int, state: _WorkerState) -> bool:
        """Make the worker's next call, if there is something to tell it, or if it has work and too few calls."""
        requests: list[Request] = []
        if self._suspects and not state.unanswered:
            state.suspects = self._suspects.popleft()
            requests = state.given(state.suspects.requests)
        while not state.suspects and self._wants_more(state, left := state.waiting + sum(state.calls) + len(requests)):
            if (shard := self._assignment.take(worker, is_idle=not left)) is None:
                break
            requests += (taken := state.given(self._work.take(shard)))
            if self._pool.uses_branch_points:
                add_branch_points(taken, self._work.shards[shard + 1 :])
        call = Call(requests, state.follow_ups, state.released)
        if not (state.unanswered and (any(call) or len(state.calls) < self._executor.depth)):
            return False
        state.calls.append(len(requests))
        self._executor.send(worker, call._replace(attempts=self._pool.attempts if requests else ()))
        state.follow_ups, state.released = [], []
        return True

    def _wants_more(self, state: _WorkerState, waiting: int) -> bool:
        return waiting < LOOKAHEAD or (
            waiting < state.answers_in(self._executor.reserve_seconds)
            and sum(request.size for request in state.unanswered.values()) < _RESERVE_BYTES
        )

    def _replace(self, worker: int, stats: WorkerStats, cause: str) -> list[Answer]:
        """Start a dead worker again. Returns the error of a request that is found to have killed it."""
        is_news = not self._suspects and all(state.last_stats and not state.suspects for state in self._states)
        dead, self._states[worker] = self._states[worker], _WorkerState()
        self._deaths += 1
        if self._deaths == _HOPELESS:
            raise RunError(f"workers died {_HOPELESS} times without giving an answer. The last cause: {cause}")
        self._pool.stats.append(replace(stats.blank(), discarded_tokens=dead.unanswered_tokens))
        self._assignment.abandon(worker)
        self._executor.start(worker)

        lost, failed = [replace(request, hold=0) for request in dead.unanswered.values()], []  # Suspects run alone.
        if len(lost) > 1:
            self._suspects.extendleft(_Suspects(half) for half in (lost[len(lost) // 2 :], lost[: len(lost) // 2]))
        elif lost and not (dead.suspects and dead.suspects.has_killed):
            self._suspects.appendleft(_Suspects(lost, has_killed=True))
        elif lost:
            error = lost[0].blame(f"row {lost[0].row}", f"it killed its worker each time that it ran ({cause})")
            failed.append(Answer(*lost[0].origin(), error_code="worker_died", error=error))
        message = f"worker {worker} died with {len(lost):,} unanswered requests ({cause})"
        if is_news:
            raise TransientError(message)
        logger.warning("%s. Starting it again.", message)
        return failed
