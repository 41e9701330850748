"""Starts the engine where the options put it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

from prefixflow.engine.child import Child, ChildDied
from prefixflow.pipeline.backends.backend import Attempt
from prefixflow.pipeline.backends.engine.checkpoint import Checkpoint
from prefixflow.pipeline.backends.engine.child_executor import ChildExecutor
from prefixflow.pipeline.backends.engine.dispatcher import Pool
from prefixflow.pipeline.backends.engine.executor import Executor, LocalExecutor
from prefixflow.pipeline.backends.engine.worker import Call, Worker, WorkerSettings
from prefixflow.pipeline.errors import JobError, RunError
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.planning.traffic import Traffic
from prefixflow.pipeline.records import Answer, Request

logger = logging.getLogger(__name__)

_ALONE_AT_ONCE = 32


class EngineBackend:
    def __init__(self, checkpoint: Checkpoint, options: Options, make_room: Callable[[], None] | None = None) -> None:
        """With `make_room`, which is called before they start, its workers outlive a run that ends well."""
        self._make_room, self._resources = make_room, ExitStack()
        self._pool: Pool | None = None
        self.checkpoint, self.model, self._options = checkpoint, checkpoint.model, options
        self._isolates = options.isolates(checkpoint.settings.device)

    def expect(self, traffic: Traffic) -> None:
        """The plan is exact."""

    @contextmanager
    def start(self, attempt: Attempt) -> Iterator[Pool]:
        has_ended_well = False
        try:
            if self._pool:
                self._pool.attempts, self._pool.stats = [(attempt.name, attempt.prefixes)], []
            else:
                if self._make_room:
                    self._make_room()
                settings = replace(self.checkpoint.settings, attempt=attempt.name, cache=attempt.prefixes)
                executor = self._resources.enter_context(self._executor(settings))
                self._pool = Pool(executor, self.model.uses_branch_points)
            yield self._pool
            has_ended_well = True
        finally:
            if not (has_ended_well and self._make_room):
                self.close()

    def close(self) -> None:
        self._pool = None
        self._resources.close()

    def answer_alone(self, requests: list[Request]) -> list[Answer]:
        """The engine lives for this call alone, so that the run's own finds the memory free."""
        longest = max(request.length + request.max_tokens for request in requests)
        assert self.model.footprint
        memory = self.model.footprint.kv_memory(_ALONE_AT_ONCE * longest, states=_ALONE_AT_ONCE)
        answer = partial(_answer_all, replace(self.checkpoint.settings, share=False, kv_memory=memory), requests)
        if not self._isolates:
            return answer()
        try:
            with Child() as child:  # PyTorch here would keep the card's memory for itself.
                return child.call(answer)
        except ChildDied as death:
            raise RunError(f"the engine died: {death}") from None

    def _executor(self, settings: WorkerSettings) -> AbstractContextManager[Executor]:
        if not self._options.uses_ray:
            return closing(ChildExecutor(settings) if self._isolates else LocalExecutor(settings))
        if find_spec("ray") is None:
            raise JobError("--workers and --ray-address need Ray: pip install 'prefixflow[ray]'")
        from prefixflow.pipeline.backends.engine.ray_executor import ray_executor

        logger.info("Starting %d workers on Ray.", self._options.workers)
        return ray_executor(settings, self._options.workers, self._options.ray_address)


def _answer_all(settings: WorkerSettings, requests: list[Request]) -> list[Answer]:
    worker = Worker(settings, 0)
    answers = worker.work(Call(requests)).answers
    while len(answers) < len(requests):
        answers += worker.work(Call()).answers
    return answers
