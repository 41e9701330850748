"""What the workers spent, stored beside the answers that it bought."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(kw_only=True)
class WorkerStats:
    attempt: str
    worker: int
    attention: str = ""
    forward: str = ""
    load_seconds: float = 0.0
    engine_seconds: float = 0.0
    decode_seconds: float = 0.0
    """Of the engine's: each step is divided by its tokens."""
    discarded_tokens: int = 0
    """Tokens that went through the model, but belong to no stored answer."""
    graph_steps: int = 0
    eager_steps: int = 0

    def blank(self) -> "WorkerStats":
        """Of the same worker, with nothing spent."""
        return WorkerStats(attempt=self.attempt, worker=self.worker, attention=self.attention, forward=self.forward)


_SUMMED = ("load_seconds", "engine_seconds", "decode_seconds", "discarded_tokens", "graph_steps", "eager_steps")


def summed(stats: Iterable[WorkerStats]) -> list[WorkerStats]:
    """One for each worker of each attempt."""
    sums: dict[tuple[str, int], WorkerStats] = {}
    for each in stats:
        total = sums.get(key := (each.attempt, each.worker)) or each.blank()
        sums[key] = replace(total, **{name: getattr(total, name) + getattr(each, name) for name in _SUMMED})
    return list(sums.values())


def elapsed(stats: Iterable[WorkerStats], phase: Literal["load_seconds", "engine_seconds"]) -> float:
    """Workers run side by side and attempts one after another, so each attempt counts its slowest worker."""
    slowest: defaultdict[str, float] = defaultdict(float)
    for each in summed(stats):
        slowest[each.attempt] = max(slowest[each.attempt], getattr(each, phase))
    return sum(slowest.values())
