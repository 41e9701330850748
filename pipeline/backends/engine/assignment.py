"""Which worker gets which shard.

Shards are in tree order, so each worker gets a run of neighbors, and one that runs out takes the end of the longest
run that is left. A cut through a group makes the second worker compute that group's prefix again, so such cuts have
a budget, which only a group too large for one worker may exceed.
"""

from collections import deque
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from prefixflow.pipeline.planning.shards import Shard

_BUDGET = 0.04
"""Of the prompt tokens to compute."""
_WORTH_IT = 10
"""A cut beyond the budget must move this many times the tokens that it repeats, and twice what a cheap cut would."""


class _Cut(NamedTuple):
    finish: float
    """When the slower side would end."""
    place: int
    repeated: int
    moved: int


class Assignment:
    def __init__(self, shards: Sequence[Shard], pending: Sequence[int], common_tokens: int, workers: int) -> None:
        self._shards, self._common = shards, common_tokens
        self._budget = _BUDGET * sum(shards[shard].prompt_tokens for shard in pending)
        self._abandoned: deque[deque[int]] = deque()
        first = deque(pending)
        later = [self._cut(first, 1 / left, least=1) for left in range(workers, 1, -1)]
        self._queues = [first, *reversed(later)]

    def expected_order(self) -> list[int]:
        """The shards, about as they will finish."""
        return [shard for turn in zip_longest(*self._queues) for shard in turn if shard is not None]

    def take(self, worker: int, is_idle: bool) -> int | None:
        """The worker's next shard. Only an idle one takes from others."""
        if is_idle and not self._queues[worker]:
            if self._abandoned:
                self._queues[worker] = self._abandoned.popleft()
            else:
                self._queues[worker] = self._cut(max(self._queues, key=self._work), 1 / 2, least=0)
        return self._queues[worker].popleft() if self._queues[worker] else None

    def abandon(self, worker: int) -> None:
        """A worker is gone, perhaps for good. The next idle one gets its shards."""
        if self._queues[worker]:
            self._abandoned.append(self._queues[worker])
            self._queues[worker] = deque()

    def _work(self, shards: Sequence[int]) -> int:
        return sum(self._shards[shard].prompt_tokens + self._shards[shard].answer_tokens for shard in shards)

    def _cut(self, queue: deque[int], share: float, least: int) -> deque[int]:
        """Take about `share` of the work off the end of `queue`, leaving it `least` shards."""
        total, kept, cuts = self._work(queue), 0, []
        for index, shard in enumerate(queue):
            repeated, moved = max(0, self._shards[shard].opening - self._common), total - kept
            if index >= least:
                cuts.append(_Cut(max(kept / (1 - share), (moved + repeated) / share), index, repeated, moved))
            kept += self._work([shard])
        no_cut = _Cut((total + 1) / (1 - share), len(queue), 0, 0)
        cheap = min([no_cut, *(cut for cut in cuts if cut.repeated <= self._budget)])
        dear = min([no_cut, *(cut for cut in cuts if cut.repeated * _WORTH_IT <= cut.moved)])
        _, index, repeated, _ = dear if dear < cheap and dear.moved > 2 * cheap.moved else cheap
        self._budget = max(0, self._budget - repeated)
        return deque(reversed([queue.pop() for _ in range(index, len(queue))]))
