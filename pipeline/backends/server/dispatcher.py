"""Sends a round's requests in tree order, each leader ahead of its followers, and sees every one to its answer."""

import threading
import time
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from more_itertools import peekable

from prefixflow.pipeline.backends.backend import Progress, Work
from prefixflow.pipeline.backends.server.branches import Pending
from prefixflow.pipeline.backends.server.clients import Response
from prefixflow.pipeline.backends.server.connection import Connection, in_order
from prefixflow.pipeline.backends.server.dialect import Body
from prefixflow.pipeline.backends.server.replicas import Pace, Replica, backoff
from prefixflow.pipeline.backends.server.verdicts import Verdict, verdict
from prefixflow.pipeline.backends.server.width import Width
from prefixflow.pipeline.errors import JobError, RunError
from prefixflow.pipeline.records import Answer, WorkerStats

TRIES = 8
FIRST_CONTACT_SECONDS, SILENCE_SECONDS = 5.0, 300.0
"""How long all replicas may fail: before any has answered, and later."""
_WINDOW = 2
"""Requests are taken on up to so many times the slots."""
_SPREAD_AFTER = 64
"""A branch that has had so many requests is worth computing on a second replica."""
_LOOK_SECONDS = 0.2


class Replicas(NamedTuple):
    """A model's workers."""

    connection: Connection
    replicas: Sequence[Replica]
    pace: Pace
    width: Width

    def wait_until_ready(self) -> None:
        """The first request will show that."""

    def dispatch(self, work: Work) -> "Dispatcher":
        return Dispatcher(self, work)


class _Flight(NamedTuple):
    pending: Pending
    replica: Replica
    optional: Collection[str]
    sent_at: float
    worst_usd: float


class Dispatcher:
    def __init__(self, workers: Replicas, work: Work) -> None:
        self._connection, self._replicas, self._pace, self._width = workers
        self._requests, self.order = peekable(in_order(work)), list(work.pending)
        self._ready: deque[Pending] = deque()
        self._unanswered = 0
        self._responses: SimpleQueue[tuple[_Flight, Response]] = SimpleQueue()
        self._stats = WorkerStats(attempt=workers.connection.attempt, worker=0)
        self._counted_to = time.monotonic()
        self._failing_since: float | None = None
        self._stop: Exception | None = None
        """It is raised once all that is in flight, and may be paid for, has been reported."""

    def advance(self) -> Progress:
        if not self._stop:
            self._take_on()
            self._send_all()
        if self._stop and not self._in_flight:
            raise self._stop
        landed = []
        with suppress(Empty):
            landed.append(self._responses.get(timeout=self._patience()))
            while True:
                landed.append(self._responses.get_nowait())
        answers = list(filter(None, (self._land(*each) for each in landed)))
        stats, self._stats, now = self._stats, self._stats.blank(), time.monotonic()
        stats.engine_seconds, self._counted_to = now - self._counted_to, now
        tokens = sum(answer.computed_tokens + answer.completion_tokens for answer in answers)
        return Progress(answers, [stats], tokens, is_paid=bool(answers))

    @property
    def _in_flight(self) -> int:
        return sum(replica.in_flight for replica in self._replicas)

    def _patience(self) -> float:
        """Until a pause ends, or else a moment."""
        now, ends = time.monotonic(), [self._pace.free_at, *(replica.paused_until for replica in self._replicas)]
        ends += [each.not_before for each in self._ready]
        return min([_LOOK_SECONDS, *(end - now for end in ends if end > now)])

    def _take_on(self) -> None:
        window = _WINDOW * sum(replica.limit for replica in self._replicas)
        branches = self._connection.branches
        while self._unanswered < window and self._requests:
            leaves_its_branch = branches.last and self._requests.peek()[1] < branches.last.end
            if leaves_its_branch and not self._width.allows_another(branches.last):
                return
            pending, is_ready = branches.add(*next(self._requests))
            self._width.enter(pending)
            self._unanswered += 1
            self._queue([pending] * is_ready)

    def _queue(self, ready: Sequence[Pending]) -> None:
        """Leaders go first, since others wait for them."""
        self._ready.extendleft(each for each in reversed(ready) if each.leads)
        self._ready.extend(each for each in ready if not each.leads)

    def _send_all(self) -> None:
        connection, passed = self._connection, list[Pending]()
        while self._ready and (free := self._with_room(now := time.monotonic())):
            pending = self._ready.popleft()
            if pending.not_before > now or (replica := self._replica_for(pending, free)) is None:
                passed.append(pending)
            elif connection.spending.allows(worst := connection.translator.worst_usd(pending.request)):
                self._send(pending, replica, now, worst)
            else:
                passed.append(pending)
                self._stop = None if self._in_flight else connection.spending.error(worst)
                break
        self._ready.extendleft(reversed(passed))

    def _with_room(self, now: float) -> list[Replica]:
        return [] if now < self._pace.free_at else [replica for replica in self._replicas if replica.has_room(now)]

    def _replica_for(self, pending: Pending, free: Sequence[Replica]) -> Replica | None:
        """The one that has its prefix. A new branch goes where there is most room."""
        roomiest = min(free, key=lambda replica: (replica.is_down, replica.in_flight))
        if (branch := pending.branch) is None:
            return roomiest
        if branch.replica is None or self._replicas[branch.replica].is_down:
            branch.replica = self._replicas.index(roomiest)
        if (home := self._replicas[branch.replica]) in free:
            return home
        return roomiest if branch.sent >= _SPREAD_AFTER else None

    def _send(self, pending: Pending, replica: Replica, now: float, worst: float) -> None:
        connection, request = self._connection, pending.request
        body, optional = connection.body(pending)
        connection.spending.reserve(worst)
        self._pace.take(request.length + connection.translator.most_tokens(request), now)
        self._stats.requests += 1
        self._stats.retries += bool(pending.sendings)
        pending.sendings += 1
        replica.in_flight += 1
        if pending.branch:
            pending.branch.sent += 1
        flight = _Flight(pending, replica, optional, now, worst)
        # A daemon, so that Ctrl-C does not wait for a slow server.
        threading.Thread(target=self._post, args=(flight, body), daemon=True).start()

    def _post(self, flight: _Flight, body: Body) -> None:
        try:
            response = flight.replica.client.post(self._connection.translator.dialect.path, body)
        except Exception as error:  # A thread that ended in silence would leave the run waiting for good.
            response = Response(None, type(error).__name__.encode())
        self._responses.put((flight, response))

    def _land(self, flight: _Flight, response: Response) -> Answer | None:
        """None if the request is to be sent again."""
        connection, pending = self._connection, flight.pending
        flight.replica.in_flight -= 1
        if answer := self._read(flight, response):
            connection.spending.settle(flight.worst_usd, flight.worst_usd if answer.usd is None else answer.usd)
        else:
            if not response.may_be_billed:
                connection.spending.settle(flight.worst_usd, 0)
            try:
                answer = self._after_failure(flight, response)
            except (JobError, RunError) as error:
                self._stop = self._stop or error
        if answer:
            self._unanswered -= 1
            self._width.leave(pending, answer)
        self._queue(connection.branches.release(pending) if answer else [pending])
        return answer

    def _read(self, flight: _Flight, response: Response) -> Answer | None:
        connection = self._connection
        if (reply := connection.reply(response)) is None:
            return None
        flight.replica.succeed()
        connection.has_answered, self._failing_since = True, None
        self._stats.cache_reports += reply.reports_cache
        return connection.translator.answer(flight.pending.request, reply, connection.attempt)

    def _after_failure(self, flight: _Flight, response: Response) -> Answer | None:
        connection, (pending, replica, *_), now = self._connection, flight, time.monotonic()
        found = verdict(response, replica.client.address, connection.translator.model)
        if found in (Verdict.REJECTED, Verdict.TOO_LONG):
            return connection.after_refusal(pending, flight.optional, response, found)
        if found is Verdict.SLOW_DOWN:
            replica.slow_down(now, flight.sent_at, response.retry_after)
        else:
            replica.fail(now)
            pending.failures += found is Verdict.FAILED
            pending.not_before = now + (response.retry_after or backoff(max(0, pending.failures - 1)))
        if pending.failures == TRIES:
            return connection.error(pending, "server_error", f"it failed {TRIES} times, the last with {response}")
        self._failing_since = self._failing_since or now
        patience = SILENCE_SECONDS if connection.has_answered or response.was_sent else FIRST_CONTACT_SECONDS
        is_hopeless = response.was_sent or all(each.is_down for each in self._replicas)
        if now - self._failing_since > patience + (response.retry_after or 0) and is_hopeless:
            raise RunError(f"{replica.client.address} has given no answer for {patience:.0f} seconds ({response.kind})")
        return None
