"""Hands a round's requests to its back end, and sorts the answers back into shards."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence

from prefixflow.pipeline.planning.follow_ups import FollowUps
from prefixflow.pipeline.records import Answer, Request
from prefixflow.pipeline.store.rounds import Round


class ShardTracker:
    def __init__(self, round_: Round, follow_ups: FollowUps | None) -> None:
        self._round, self._follow_ups = round_, follow_ups
        self.shards, self.pending, self.common_tokens = round_.plan.shards, round_.pending, round_.plan.common_tokens
        self.under_way: defaultdict[int, list[Answer]] = defaultdict(list)
        self._unanswered: Counter[int] = Counter()
        """These two are by shard."""
        self._shard_of: dict[int, int] = {}
        self.finished: deque[tuple[int, list[Answer]]] = deque()
        """Whole shards, for the caller to store and remove."""

    def take(self, shard: int) -> list[Request]:
        return self._enter(shard, self._round.requests(shard))

    def follow_ups(self, answered: Sequence[tuple[Request, Answer]]) -> list[Request]:
        """They count as part of the same shard."""
        if not self._follow_ups:
            return []
        by_shard = defaultdict(list)
        for request, answer in answered:
            by_shard[self._shard_of[request.order]].append((request, answer))
        return [
            new for shard, own in by_shard.items() for new in self._enter(shard, self._follow_ups.after(shard, own))
        ]

    def add(self, answers: Iterable[Answer]) -> None:
        for answer in answers:
            self.under_way[shard := self._shard_of.pop(answer.order)].append(answer)
            self._unanswered[shard] -= 1
            if not self._unanswered[shard]:
                self.finished.append((shard, self.under_way.pop(shard)))
                if self._follow_ups:
                    self._follow_ups.forget(shard)

    def _enter(self, shard: int, requests: list[Request]) -> list[Request]:
        self._shard_of |= {request.order: shard for request in requests}
        self._unanswered[shard] += len(requests)
        return requests
