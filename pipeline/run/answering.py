"""One round being answered: takes answers from the back end, and stores them."""

import time
from collections import Counter
from collections.abc import Callable

from prefixflow.pipeline.backends.backend import Workers
from prefixflow.pipeline.planning.follow_ups import FollowUps
from prefixflow.pipeline.progress import AnswerBar
from prefixflow.pipeline.records import Answer, WorkerStats, summed
from prefixflow.pipeline.run.early_stop import EarlyStop
from prefixflow.pipeline.run.tracker import ShardTracker
from prefixflow.pipeline.run.watch import Watch
from prefixflow.pipeline.store.rounds import Round

SAVE_SECONDS = 2.0
"""How long an answer waits for the rest of its shard before it is stored."""
_SLOW_SAVE_SECONDS, _SAVING_SHARE = 20.0, 0.02
"""A slow store is written to less often, so that it takes no more of the time than this share."""


class Answering:
    def __init__(
        self,
        round_: Round,
        workers: Workers,
        follow_ups: FollowUps | None,
        remember: Callable[[list[Answer]], None],
        early_stop: EarlyStop,
        sync: Callable[[], None],
        unit: str,
        watch: Watch,
    ) -> None:
        self._watch = watch
        self._round, self._remember, self._early_stop, self._sync = round_, remember, early_stop, sync
        kept = round_.resume()
        self._tracker = tracker = ShardTracker(round_, follow_ups)
        self._pending = set(tracker.pending)
        self._saved: Counter[int] = Counter()
        """By shard, how many of the tracker's answers are stored."""
        self._stats: list[WorkerStats] = []
        """Those that are not."""
        self._save_at, self._has_paid = time.monotonic() + SAVE_SECONDS, False
        self._total = sum(shard.requests for shard in tracker.shards)
        self._stored = self._total - sum(tracker.shards[shard].requests for shard in self._pending)
        self._bar = AnswerBar(self._total, self._stored + kept, unit)
        self._dispatch = workers.dispatch(tracker)
        self.order = self._dispatch.order
        """The pending shards, in the order in which to wait for them."""

    @property
    def share_done(self) -> float:
        return self._stored / self._total

    def wait_for(self, shard: int) -> None:
        """Return once the shard is stored. Others that finish meanwhile are stored too."""
        finished = self._tracker.finished
        while shard in self._pending or finished:
            if not finished:
                self._advance()
                continue
            number, answers = finished[0]
            last = answers[self._saved[number] :]
            self._round.store(number, last, self._stats)
            finished.popleft()  # Only now, so that a write that failed can be tried again.
            self._pending.remove(number)
            self._stored += self._tracker.shards[number].requests
            self._after_storing(last)
            self._early_stop.check(answers)
        if not self._pending:
            self.close()

    def close(self) -> None:
        self._bar.close()

    def _advance(self) -> None:
        if (started := time.monotonic()) >= self._save_at:
            self._save_parts()
            self._sync()
            now = time.monotonic()
            self._save_at = now + min(max(SAVE_SECONDS, (now - started) / _SAVING_SHARE), _SLOW_SAVE_SECONDS)
        elif self._has_paid:
            self._save_parts()
        answers, stats, tokens, self._has_paid = self._dispatch.advance()
        self._stats = summed([*self._stats, *stats])
        self._tracker.add(answers)
        self._watch.add(answers)
        self._bar.add(tokens, answers, self._watch.news)

    def _save_parts(self) -> None:
        for shard, answers in self._tracker.under_way.items():
            if part := answers[self._saved[shard] :]:
                self._round.store_part(shard, part, self._stats)
                self._saved[shard] = len(answers)
                self._after_storing(part)

    def _after_storing(self, answers: list[Answer]) -> None:
        self._stats = []
        self._remember(answers)
