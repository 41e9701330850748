"""One round being answered: takes answers from the dispatcher, and stores them."""

import time
from collections import Counter
from collections.abc import Callable

from prefixflow.pipeline.caches.result_cache import Cascade
from prefixflow.pipeline.run.early_stop import EarlyStop
from prefixflow.pipeline.progress import AnswerBar
from prefixflow.pipeline.records import Entry
from prefixflow.pipeline.store.rounds import Round
from prefixflow.pipeline.backends.engine.dispatcher import Dispatcher
from prefixflow.pipeline.planning.follow_ups import FollowUps
from prefixflow.pipeline.run.checked_job import Workload

SAVE_SECONDS = 2.0
"""How long an answer waits for the rest of its shard before it is stored."""
_SLOW_SAVE_SECONDS, _SAVING_SHARE = 20.0, 0.02
"""A slow store is written to less often, so that it takes no more of the time than this share."""


class Answering:
    def __init__(
        self,
        workload: Workload,
        planned: Round,
        dispatcher: Dispatcher,
        cascade: Cascade | None,
        follow_ups: FollowUps | None,
        publish: Callable[[], None],
    ) -> None:
        self._round, self._dispatcher, self._cascade = planned, dispatcher, cascade
        self._publish = publish
        kept = planned.resume()
        self._pending = set(planned.pending)
        self._saved: Counter[int] = Counter()
        """By shard, how many of the dispatcher's answers are stored."""
        self._save_at = time.monotonic() + SAVE_SECONDS
        self._early_stop = EarlyStop(workload.options, workload.privacy, planned.rows)
        self._total = sum(shard.requests for shard in planned.shards)
        self._stored = self._total - sum(planned.shards[shard].requests for shard in self._pending)
        are_rows = len(workload.tasks) == 1 and planned.is_last and not planned.index
        self._bar = AnswerBar(self._total, self._stored + kept, "rows" if are_rows else "requests")
        self.order = dispatcher.begin(planned, self._bar.add, follow_ups)
        """The pending shards, in the order in which to wait for them."""

    @property
    def share_done(self) -> float:
        return self._stored / self._total

    def wait_for(self, shard: int) -> None:
        """Return once the shard is stored. Others that finish meanwhile are stored too."""
        dispatcher = self._dispatcher
        while shard in self._pending or dispatcher.finished:
            if not dispatcher.finished:
                if time.monotonic() >= self._save_at:
                    self._save_parts()
                dispatcher.advance()
                continue
            number, entries = dispatcher.finished[0]
            last = entries[self._saved[number] :]
            self._round.store(number, last, dispatcher.efforts)
            dispatcher.finished.popleft()  # Only now, so that a write that failed can be tried again.
            self._pending.remove(number)
            self._stored += self._round.shards[number].requests
            self._after_storing(last)
            self._early_stop.check(entries)
        if not self._pending:
            self.close()

    def close(self) -> None:
        self._bar.close()

    def _save_parts(self) -> None:
        started = time.monotonic()
        for shard, entries in self._dispatcher.answers.items():
            if part := entries[self._saved[shard] :]:
                self._round.store_part(shard, part, self._dispatcher.efforts)
                self._saved[shard] = len(entries)
                self._after_storing(part)
        self._publish()
        now = time.monotonic()
        self._save_at = now + min(max(SAVE_SECONDS, (now - started) / _SAVING_SHARE), _SLOW_SAVE_SECONDS)

    def _after_storing(self, entries: list[Entry]) -> None:
        self._dispatcher.efforts.clear()
        if self._cascade:
            self._cascade.remember(entries)
