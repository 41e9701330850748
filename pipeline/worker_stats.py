"""What the workers spent, stored beside the answers that it bought."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(kw_only=True)
class Effort:
    attempt: str
    worker: int
    attention: str
    forward: str
    load_seconds: float = 0.0
    engine_seconds: float = 0.0
    decode_seconds: float = 0.0
    """Of the engine's: each step is divided by its tokens."""
    discarded_tokens: int = 0
    """Tokens that went through the model, but belong to no stored answer."""
    graph_steps: int = 0
    eager_steps: int = 0

    def of_discarding(self, tokens: int) -> "Effort":
        """An effort of the same worker that is only these tokens."""
        return Effort(
            attempt=self.attempt,
            worker=self.worker,
            discarded_tokens=tokens,
            attention=self.attention,
            forward=self.forward,
        )


def summed(efforts: Iterable[Effort]) -> list[Effort]:
    """One for each worker of each attempt."""
    sums: dict[tuple[str, int], Effort] = {}
    for effort in efforts:
        if (total := sums.get((effort.attempt, effort.worker))) is None:
            sums[effort.attempt, effort.worker] = replace(effort)
            continue
        total.load_seconds += effort.load_seconds
        total.engine_seconds += effort.engine_seconds
        total.decode_seconds += effort.decode_seconds
        total.discarded_tokens += effort.discarded_tokens
        total.graph_steps += effort.graph_steps
        total.eager_steps += effort.eager_steps
    return list(sums.values())


def elapsed(efforts: Iterable[Effort], phase: Literal["load_seconds", "engine_seconds"]) -> float:
    """Workers run side by side and attempts one after another, so each attempt counts its slowest worker."""
    slowest: defaultdict[str, float] = defaultdict(float)
    for effort in summed(efforts):
        slowest[effort.attempt] = max(slowest[effort.attempt], getattr(effort, phase))
    return sum(slowest.values())
