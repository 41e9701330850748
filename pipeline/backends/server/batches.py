"""Sends a round through a provider's Batch API. Each batch is written down first, so that a later attempt finds it."""

import hashlib
import json
import logging
import time
import uuid
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from prefixflow.pipeline.backends.backend import Attempt, Progress, Work
from prefixflow.pipeline.backends.server.batch_apis import BatchApi, Ended
from prefixflow.pipeline.backends.server.branches import Pending
from prefixflow.pipeline.backends.server.clients import CallFailed, Response
from prefixflow.pipeline.backends.server.connection import Connection, in_order
from prefixflow.pipeline.backends.server.replicas import backoff
from prefixflow.pipeline.backends.server.verdicts import Verdict, verdict
from prefixflow.pipeline.errors import JobError, RunError
from prefixflow.pipeline.records import Answer, Request, WorkerStats
from prefixflow.pipeline.store.durable import read_json, write_json
from prefixflow.pipeline.store.folder import BATCHES

logger = logging.getLogger(__name__)

_TRIES, _CALL_TRIES = 3, 30
_HELD_BYTES = 1 << 30
"""Of requests in open batches. Later ones are submitted as these end."""
_LONGEST_POLL = 60.0
_ARRIVAL_SECONDS = 5.0
"""How long a submission that got no reply is given to appear in the provider's list."""
_QUEUE_FULL = "token_limit_exceeded"


@dataclass(eq=False)
class Batch:
    file: Path
    model: str
    custom_ids: list[str]
    worst_usd: float
    sent_at: float
    id: str | None = None
    """The provider's. None while it is not known whether the batch arrived."""
    pending: dict[str, Pending] = field(default_factory=dict)
    optional: dict[str, Collection[str]] = field(default_factory=dict)
    """These two are by custom id."""
    poll_at: float = 0
    usd: float = 0

    def write(self) -> None:
        write_json(self.file, {name: getattr(self, name) for name in _STORED})


def read_batches(work: Path, model: str) -> list[Batch]:
    batches = []
    for file in sorted((work / BATCHES).glob("*.json")):
        if not (stored := read_json(file)) or not stored.keys() >= set(_STORED):
            raise RunError(f"{file} is damaged, so its batch is lost. Delete it to send its requests again.")
        batches.append(Batch(file, **{name: stored[name] for name in _STORED}))
    return [batch for batch in batches if batch.model == model]


_STORED = ("model", "custom_ids", "worst_usd", "sent_at", "id")


class Batches:
    """A model's workers. A batch is forgotten only after its answers are stored."""

    def __init__(self, connection: Connection, api: BatchApi, attempt: Attempt, address: str) -> None:
        self.connection, self.api, self.sync, self.address = connection, api, attempt.sync, address
        self.folder = attempt.folder / BATCHES
        self.collected: list[Batch] = []

    def wait_until_ready(self) -> None:
        """The first batch will show that."""

    def dispatch(self, work: Work) -> "BatchDispatcher":
        self.forget_collected()
        return BatchDispatcher(self, work)

    def forget_collected(self) -> None:
        if self.collected:
            self.sync()
        while self.collected:
            (batch := self.collected.pop()).file.unlink()
            self.connection.spending.settle(batch.worst_usd, batch.usd)
            if batch.id:
                with suppress(CallFailed):  # The provider drops it after a month.
                    self.api.delete(batch.id)


class BatchDispatcher:
    def __init__(self, batches: Batches, work: Work) -> None:
        self._batches, self._connection, self._api = batches, batches.connection, batches.api
        self._requests, self.order = in_order(work), list(work.pending)
        earlier = read_batches(batches.folder.parent, self._connection.translator.model)
        self._earlier = {custom_id: batch for batch in earlier for custom_id in batch.custom_ids}
        self._ready: deque[Pending] = deque()
        self._open: dict[Batch, None] = {}
        self._held = self._failures = 0
        self._most_requests, self._most_open = self._api.most_requests, float("inf")
        self._stats = WorkerStats(attempt=self._connection.attempt, worker=0)
        self._counted_to = time.monotonic()
        self._stop: Exception | None = None
        """It is raised once the other answers of its batch, which are paid for, have been stored."""

    def advance(self) -> Progress:
        self._batches.forget_collected()
        if self._stop:
            raise self._stop
        self._take_on()
        try:
            answers = [] if self._submit() else self._poll()
            self._failures = 0
        except CallFailed as failure:
            answers = []
            self._wait_after(failure.response)
        stats, self._stats, now = self._stats, self._stats.blank(), time.monotonic()
        stats.engine_seconds, self._counted_to = now - self._counted_to, now
        tokens = sum(answer.computed_tokens + answer.completion_tokens for answer in answers)
        return Progress(answers, [stats], tokens, is_paid=bool(answers))

    def _take_on(self) -> None:
        """An earlier attempt's batch gets all of its requests before it is polled."""
        while self._held < _HELD_BYTES or any(len(batch.pending) < len(batch.custom_ids) for batch in self._open):
            if (taken := next(self._requests, None)) is None:
                return
            pending = self._connection.branches.add(*taken, waits=False)[0]
            self._held += pending.request.size
            if batch := self._earlier.pop(custom_id := self._custom_id(pending.request), None):
                batch.pending[custom_id], pending.sendings = pending, 1
                batch.optional[custom_id] = self._connection.body(pending)[1]
                self._open[batch] = None
                self._stats.requests += 1
            else:
                self._ready.append(pending)

    def _custom_id(self, request: Request) -> str:
        asked = request.order, request.conversation, request.decoding, request.seed, request.max_tokens
        return hashlib.sha256(ascii((self._connection.translator.model, *asked)).encode()).hexdigest()[:32]

    def _submit(self) -> bool:
        """Whether there was a batch to submit."""
        file = self._batches.folder / f"{uuid.uuid4().hex}.json"
        batch = Batch(file, self._connection.translator.model, [], 0, time.time())
        if len(self._open) >= self._most_open or not (lines := self._fill(batch)):
            return False
        self._connection.spending.reserve(batch.worst_usd)
        self._open[batch] = None
        self._write(batch)
        try:
            batch.id = self._api.submit(batch.file.stem, lines)
        except CallFailed as failure:
            if not failure.response.was_sent or 400 <= (failure.response.status or 0) < 500:
                self._give_up(batch)
            batch.sent_at = time.time()
            raise
        self._write(batch)
        self._stats.requests += len(lines)
        self._stats.retries += sum(pending.sendings > 1 for pending in batch.pending.values())
        logger.info("Submitted batch %s with %s requests. It can take a day.", batch.id, f"{len(lines):,}")
        return True

    def _fill(self, batch: Batch) -> list[bytes]:
        connection, lines, size = self._connection, list[bytes](), 0
        while self._ready and len(lines) < self._most_requests:
            custom_id = self._custom_id((pending := self._ready[0]).request)
            (body, optional), worst = connection.body(pending), connection.translator.worst_usd(pending.request)
            size += len(line := json.dumps(self._api.line(custom_id, body)).encode()) + 1
            if not connection.spending.allows(batch.worst_usd + worst):
                if lines or self._open:
                    break
                raise connection.spending.error(worst)
            if lines and size > self._api.most_bytes:
                break
            lines.append(line)
            batch.custom_ids.append(custom_id)
            batch.pending[custom_id], batch.optional[custom_id] = self._ready.popleft(), optional
            batch.worst_usd += worst
            pending.sendings += 1
        return lines

    def _write(self, batch: Batch) -> None:
        self._batches.folder.mkdir(exist_ok=True)
        batch.write()
        self._batches.sync()

    def _give_up(self, batch: Batch) -> None:
        """It never ran, so its requests wait for another."""
        del self._open[batch]
        self._ready.extendleft(reversed(batch.pending.values()))
        self._batches.collected.append(batch)
        self._batches.forget_collected()

    def _poll(self) -> list[Answer]:
        batch, now = min(self._open, key=lambda each: each.poll_at), time.time()
        if (wait := max(batch.poll_at, batch.sent_at + _ARRIVAL_SECONDS * (batch.id is None)) - now) > 0:
            time.sleep(min(wait, 1))
            return []
        ended = self._api.poll(batch.id) if batch.id else self._look_for(batch)
        batch.poll_at = now + min(_LONGEST_POLL, 0.2 + (now - batch.sent_at) / 10)
        return self._collect(batch, ended) if ended else []

    def _look_for(self, batch: Batch) -> Ended | None:
        """A batch is ours once it has answered our requests. If no other may still be, ours never arrived."""
        known, may_be_running = {other.id for other in self._open}, False
        for batch_id in self._api.find(batch.file.stem, batch.sent_at, len(batch.custom_ids)):
            if batch_id not in known:
                if (ended := self._api.poll(batch_id)) and not ended.responses.keys().isdisjoint(batch.custom_ids):
                    batch.id = batch_id
                    self._write(batch)
                    return ended
                may_be_running |= ended is None
        if not may_be_running:
            self._give_up(batch)
        return None

    def _collect(self, batch: Batch, ended: Ended) -> list[Answer]:
        if ended.fault:
            self._give_up(batch)
            if _QUEUE_FULL not in ended.fault or (len(batch.pending) == 1 and not self._open):
                raise RunError(f"{self._batches.address} refuses the batch: {ended.fault}")
            self._most_open = max(1, len(self._open))
            self._most_requests = self._most_requests if self._open else len(batch.pending) // 2
            return []
        connection, answers, again = self._connection, list[Answer](), list[Pending]()
        replies = {name: connection.reply(response) for name, response in ended.responses.items()}
        usages = [reply.usage for reply in replies.values() if reply]
        is_counted = all(usages) and len(usages) == sum(each.status == 200 for each in ended.responses.values())
        batch.usd = sum(map(connection.translator.usd, filter(None, usages))) if is_counted else batch.worst_usd
        for name, pending in batch.pending.items():
            if reply := replies.get(name):
                self._stats.cache_reports += reply.reports_cache
                answers.append(connection.translator.answer(pending.request, reply, connection.attempt))
            elif error := self._after_failure(pending, batch.optional[name], ended.responses.get(name)):
                answers.append(error)
            else:
                again.append(pending)
        del self._open[batch]
        self._ready += again
        self._held -= sum(each.request.size for each in batch.pending.values()) - sum(p.request.size for p in again)
        self._batches.collected.append(batch)
        return answers

    def _after_failure(self, pending: Pending, optional: Collection[str], response: Response | None) -> Answer | None:
        """None if the request is to go into another batch."""
        connection = self._connection
        try:
            found = response and verdict(response, self._batches.address, connection.translator.model)
        except (JobError, RunError) as error:
            self._stop = error
            return None
        if response and found in (Verdict.REJECTED, Verdict.TOO_LONG):
            return connection.after_refusal(pending, optional, response, found)
        pending.failures += 1
        cause = f"it failed in {_TRIES} batches, the last with {response or 'no result'}"
        return connection.error(pending, "server_error", cause) if pending.failures == _TRIES else None

    def _wait_after(self, response: Response) -> None:
        address = self._batches.address
        if verdict(response, address, self._connection.translator.model) in (Verdict.REJECTED, Verdict.TOO_LONG):
            raise RunError(f"{address} refuses the batch ({response})")
        self._failures += 1
        if self._failures == _CALL_TRIES:
            raise RunError(f"{address} gives no answer ({response.kind}). The same command finds its batches again.")
        time.sleep(response.retry_after or backoff(self._failures - 1))
