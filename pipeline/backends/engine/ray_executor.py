"""Workers as Ray actors. Requests and answers travel through Ray, so a worker needs only the model."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from logging.handlers import BufferingHandler
from operator import methodcaller
from pathlib import Path
from typing import Any, NoReturn

import psutil
import ray
from huggingface_hub import get_token
from ray.exceptions import RayError, RayTaskError

from prefixflow.engine.child import Channel, Child, ChildDied
from prefixflow.pipeline.backends.engine.cluster import connect, driver_environment, is_local, share_of, share_of_node
from prefixflow.pipeline.backends.engine.executor import Death, Executor
from prefixflow.pipeline.backends.engine.worker import Call, Report, Worker, WorkerSettings
from prefixflow.pipeline.errors import JobError, RunError

logger = logging.getLogger(__name__)

_PLACEMENT_SECONDS = 300
_Reply = tuple[Report, list[str]]
"""With the warnings that the worker has logged."""


class WorkerActor:
    def set_environment(self, environment: dict[str, str]) -> None:
        """It may hold a token, so it comes as an argument: Ray logs and shows a `runtime_env`."""
        os.environ.update(environment)

    def load(self, settings: WorkerSettings, number: int, cpus: float) -> _Reply:
        import torch

        from prefixflow.engine.runners.sizing import host_kv_bytes

        self._log = BufferingHandler(capacity=1000)
        logging.getLogger("prefixflow").addHandler(self._log)
        if settings.device == "cpu":
            fraction, threads = share_of_node(cpus)
            torch.set_num_threads(threads)
            settings = replace(settings, kv_memory=settings.kv_memory or int(host_kv_bytes() * fraction))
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
    """For a process that is connected to Ray."""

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
        self._unplaced[worker] = actor.set_environment.remote(self._environment), time.monotonic()
        self._calls[worker] = deque([actor.load.remote(self._settings, worker, self._share["num_cpus"])])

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


class DriverExecutor:
    """A `RayExecutor` in a child process, which is Ray's driver.

    Ray takes its settings from the environment as it is imported, and takes over signals. In a child it gets ours
    whatever the user's program has imported, and leaves that program as it was.
    """

    depth = RayExecutor.depth
    reserve_seconds = RayExecutor.reserve_seconds

    def __init__(self, driver: Child, size: int) -> None:
        self._driver, self.size = driver, size

    def start(self, worker: int) -> None:
        self._driver.send(methodcaller("start", worker))

    def send(self, worker: int, call: Call) -> None:
        self._driver.send(methodcaller("send", worker, call))

    def receive(self) -> tuple[int, Report | Death]:
        self._driver.send(methodcaller("receive"))
        try:
            news: tuple[int, Report | Death] = self._driver.receive()
        except ChildDied as death:
            raise RunError(f"the connection to Ray was lost: {death}") from None
        return news

    def close(self) -> None:
        """A cluster ends the actors of a driver that has ended. A Ray of our own would leave its agents behind."""
        started = []
        with suppress(psutil.NoSuchProcess):
            started = psutil.Process(self._driver.pid).children(recursive=True)
        self._driver.close()
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def ray_executor(settings: WorkerSettings, size: int, address: str | None) -> Iterator[Executor]:
    environment = {"HF_TOKEN": token} if (token := get_token()) else {}
    if ray.is_initialized():
        with closing(RayExecutor(settings, size, environment)) as executor:
            yield executor
        return
    if is_local(address):
        environment["HOME"] = str(Path.home())
    drive = partial(_drive, address, partial(RayExecutor, settings, size, environment))
    with driver_environment(address) as variables, closing(DriverExecutor(Child(drive, variables), size)) as driver:
        yield driver


def _drive(address: str | None, make_executor: Callable[[], RayExecutor], parent: Channel) -> NoReturn:
    """Only `receive` has a reply, so the parent does not wait for the other calls, and gets their errors there."""
    connect(address)
    executor = make_executor()
    while True:
        if (news := parent.receive()(executor)) is not None:
            parent.send(news)


def _last_words(error: RayError) -> str:
    if "memory" in str(error).partition("\n")[0]:
        return "Ray ended it because its machine was low on memory"
    return "its process ended: it crashed, was killed, or lost its machine"
