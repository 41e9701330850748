"""The step loop: schedule, launch, and hand the readings back, one step ahead of the device where that pays."""

import logging
from dataclasses import dataclass

from torch import Tensor

from prefixflow.engine.budget import TokenBudget
from prefixflow.engine.decoding.sampler import Readout, Sampler
from prefixflow.engine.errors import EngineError
from prefixflow.engine.memory import is_out_of_memory
from prefixflow.engine.request import Completion
from prefixflow.engine.runners.eager import Runner
from prefixflow.engine.scheduler import Batch, Scheduler

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class TokenCounts:
    forward: int = 0
    decode: int = 0
    discarded: int = 0


class StepLoop:
    def __init__(self, scheduler: Scheduler, runner: Runner, sampler: Sampler, counts: TokenCounts) -> None:
        self.runner, self._sampler = runner, sampler
        self._scheduler, self._counts = scheduler, counts
        self._budget = TokenBudget(scheduler.max_tokens)
        self._in_flight: tuple[Batch, Readout] | None = None

    def step(self) -> list[Completion]:
        current, self._in_flight = self._in_flight or self._launch(), None
        if current is None:
            return []
        batch, readout = current
        if self._scheduler.depth > 1:
            # The next step is prepared and queued while this one runs, so the device never waits for the host.
            self._in_flight = self._launch(readout.picks if batch.reads else None)
        return self._scheduler.deliver(batch, *readout.wait())

    def _launch(self, picks: Tensor | None = None) -> tuple[Batch, Readout] | None:
        self._scheduler.max_tokens = self._budget.tokens
        if (batch := self._scheduler.schedule()) is None:
            return None
        tokens = len(batch.step.tokens)
        try:
            readout = self._sampler.read(self.runner(batch.step, picks), batch.reads, batch.scored)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self._discard(tokens)
            return None
        self._budget.succeed()
        self._scheduler.commit(batch)
        self._counts.decode += batch.decode_tokens
        self._counts.forward += tokens
        return batch, readout

    def _discard(self, tokens: int) -> None:
        if tokens == 1:
            raise EngineError("out of memory on a step of one token: lower --kv-memory or use a smaller model")
        if not self._counts.discarded:
            logger.warning("Out of memory on a step of %d tokens. Steps are smaller until there is room again.", tokens)
        self._counts.discarded += tokens
        self._budget.fail(tokens)
