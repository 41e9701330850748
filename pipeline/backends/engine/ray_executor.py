"""Workers as Ray actors. Requests and answers travel through Ray, so a worker needs only the model."""

import logging
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from logging.handlers import BufferingHandler
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from prefixflow.pipeline.backends.engine.cluster import connected, share_of
from prefixflow.pipeline.backends.engine.executor import Death
from prefixflow.pipeline.backends.engine.worker import Call, Report, Worker, WorkerSettings
from prefixflow.pipeline.errors import JobError, RunError

logger = logging.getLogger(__name__)

_PLACEMENT_SECONDS = 300
_Reply = tuple[Report, list[str]]
"""With the warnings that the worker has logged."""


class WorkerActor:
    def load(self, settings: WorkerSettings, number: int, cores: int, environment: dict[str, str]) -> _Reply:
        os.environ.update(environment)
        import torch

        from prefixflow.engine.runners.sizing import host_kv_bytes

        self._log = BufferingHandler(capacity=1000)
        logging.getLogger("prefixflow").addHandler(self._log)
        if settings.device == "cpu":
            torch.set_num_threads(cores)
            own_share = host_kv_bytes() * cores // (os.cpu_count() or cores)
            settings = replace(settings, kv_memory=settings.kv_memory or own_share)
        self._worker = Worker(settings, number)
        return self.work(Call())

    def work(self, call: Call) -> _Reply:
        report = self._worker.work(call)
        warnings = [record.getMessage() for record in self._log.buffer]
        self._log.flush()
        return report, warnings


@contextmanager
def _interruptible() -> Iterator[None]:
    """While it waits, Ray turns what a signal handler raises, such as Prefect's for SIGTERM, into a `SystemError`."""
    try:
        yield
    except SystemError as error:
        raise error.__cause__ or error from None


class RayExecutor:
    depth = 2
    reserve_seconds = 0.0

    def __init__(self, settings: WorkerSettings, size: int, environment: dict[str, str]) -> None:
        self.size = size
        self._settings, self._environment = settings, environment
        self._share = share_of(size, settings.device)
        self._actors: dict[int, Any] = {}
        self._calls: dict[int, deque[Any]] = {}
        self._unplaced: dict[int, tuple[Any, float]] = {}
        """For each actor that has no process yet, the call that says when it has, and when it was asked for."""
        self._warnings: set[str] = set()

    def start(self, worker: int) -> None:
        if worker in self._actors:
            ray.kill(self._actors[worker])
        actor: Any = ray.remote(WorkerActor).options(**self._share).remote()
        self._actors[worker] = actor
        self._unplaced[worker] = actor.__ray_ready__.remote(), time.monotonic()
        cores = max(1, int(self._share["num_cpus"]))
        self._calls[worker] = deque([actor.load.remote(self._settings, worker, cores, self._environment)])

    def send(self, worker: int, call: Call) -> None:
        self._calls[worker].append(self._actors[worker].work.remote(call))

    @_interruptible()
    def receive(self) -> tuple[int, Report | Death]:
        oldest = {calls[0]: worker for worker, calls in self._calls.items() if calls}
        while not (ready := ray.wait(list(oldest), timeout=1)[0]):
            self._check_placement(list(oldest.values()))
        worker = oldest[ready[0]]
        calls = self._calls[worker] = self._calls.pop(worker)  # To the back, so that no worker is always heard last.
        try:
            report, warnings = ray.get(calls.popleft())
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else None
            if isinstance(cause, JobError | RunError):
                raise type(cause)(f"worker {worker}: {cause}") from None
            return worker, Death(f"{type(cause).__name__}: {cause}" if cause else _last_words(error))
        for warning in (warning for warning in warnings if warning not in self._warnings):
            self._warnings.add(warning)
            logger.warning("%s", warning)
        return worker, report

    def close(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor)

    def _check_placement(self, awaited: list[int]) -> None:
        """While other workers are busy, a late one holds nobody up."""
        self._unplaced = {w: own for w, own in self._unplaced.items() if not ray.wait([own[0]], timeout=0)[0]}
        overdue = time.monotonic() - _PLACEMENT_SECONDS
        if all(worker in self._unplaced and self._unplaced[worker][1] < overdue for worker in awaited):
            raise RunError(
                f"Ray has found no room for worker {awaited[0]} in {_PLACEMENT_SECONDS} seconds: "
                "other jobs may hold the cluster. Try fewer --workers."
            )


@contextmanager
def ray_executor(settings: WorkerSettings, size: int, address: str | None) -> Iterator[RayExecutor]:
    with connected(address) as environment:
        executor = RayExecutor(settings, size, environment)
        try:
            yield executor
        finally:
            executor.close()


def _last_words(error: RayError) -> str:
    if "memory" in str(error).partition("\n")[0]:
        return "Ray ended it because its machine was low on memory"
    return "its process ended: it crashed, was killed, or lost its machine"
