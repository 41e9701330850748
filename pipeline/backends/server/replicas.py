"""How much each replica is given at once, and how fast all of them are."""

import math
import random
from dataclasses import dataclass

from prefixflow.pipeline.backends.server.clients import Client

_FIRST_LEVEL = 8
_STREAK = 3
"""Failures in a row, after which a replica is taken to be down."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0
_SLACK = 0.1
"""Seconds of a pace that went unused, and may be made up for."""


@dataclass(eq=False)
class Replica:
    """Its level doubles with each round of successes until the server pushes back, and from then on grows by one."""

    client: Client
    most: int
    in_flight: int = 0
    level: float = _FIRST_LEVEL
    paused_until: float = 0
    _lowered_at: float | None = None
    _failures: int = 0

    @property
    def limit(self) -> int:
        return 1 if self.is_down else max(1, min(self.most, int(self.level)))

    @property
    def is_down(self) -> bool:
        return self._failures >= _STREAK

    def has_room(self, now: float) -> bool:
        return now >= self.paused_until and self.in_flight < self.limit

    def succeed(self) -> None:
        self._failures = 0
        self.level = min(self.most, self.level + (1 if self._lowered_at is None else 1 / self.level))

    def fail(self, now: float) -> None:
        self._failures += 1
        if self.is_down:
            self.paused_until = now + backoff(self._failures - _STREAK)

    def slow_down(self, now: float, sent_at: float, seconds: float | None) -> None:
        """Refusals of requests that were already under way count as one."""
        if self._lowered_at is None or sent_at > self._lowered_at:
            self.level, self._lowered_at = max(1, min(self.level, self.most) / 2), now
        self.paused_until = max(self.paused_until, now + (backoff(0) if seconds is None else seconds))


class Pace:
    """So many requests and tokens a minute, spread evenly, since providers enforce their limits over seconds."""

    def __init__(self, requests: float | None, tokens: float | None) -> None:
        self._requests, self._tokens = requests or math.inf, tokens or math.inf
        self.free_at = 0.0

    def take(self, tokens: int, now: float) -> None:
        self.free_at = max(self.free_at, now - _SLACK) + 60 * max(1 / self._requests, tokens / self._tokens)


def backoff(failures: int) -> float:
    return min(_LONGEST_PAUSE, _FIRST_PAUSE * (1 << min(failures, 16))) * random.uniform(0.75, 1.25)
