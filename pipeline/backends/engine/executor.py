"""Where workers run: the interface, and this process."""

import gc
from collections import deque
from typing import NamedTuple, Protocol

from prefixflow.pipeline.backends.engine.worker import Call, Report, Worker, WorkerSettings
from prefixflow.pipeline.errors import JobError, RunError


class Death(NamedTuple):
    """A worker is lost, with all that it was sent and had not answered."""

    cause: str


class Executor(Protocol):
    """Each `start` and each `send` is answered by a report, in order, unless the worker dies first."""

    size: int
    depth: int
    """How many calls to keep in flight, so that a worker never waits for the next."""
    reserve_seconds: float
    """How much work to hand out in advance, for a worker that goes on while the dispatcher's caller is busy."""

    def start(self, worker: int) -> None: ...

    def send(self, worker: int, call: Call) -> None: ...

    def receive(self) -> tuple[int, Report | Death]:
        """Wait for the next news. Raises a worker's own `JobError` or `RunError`."""


class LocalExecutor:
    """One worker, in this process. It works while it is waited for, and an exception is its death."""

    size = depth = 1
    reserve_seconds = 0.0

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._worker: Worker | None = None
        self._calls: deque[Call] = deque()

    def start(self, worker: int) -> None:
        if self._worker:
            self._worker = None
            gc.collect()  # The dead engine's pool must be gone before the next one is sized.
        self._calls.append(Call())

    def close(self) -> None:
        """Frees the weights and the pool now. A process that holds several pools may be refused a fork."""
        self._worker = None

    def send(self, worker: int, call: Call) -> None:
        self._calls.append(call)

    def receive(self) -> tuple[int, Report | Death]:
        self._worker = self._worker or Worker(self._settings, 0)
        try:
            return 0, self._worker.work(self._calls.popleft())
        except (JobError, RunError):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
        if _has_faulted(self._settings.device):
            raise RunError(
                f"the GPU faulted ({cause}). CUDA cannot recover in this process, so no new engine can start here. "
                "Run again in a new process, and without --isolate off, so that a fault costs only a retry."
            )
        return 0, Death(cause)


def _has_faulted(device: str) -> bool:
    """After a fault, every CUDA call of the process fails."""
    import torch

    try:
        if device.startswith("cuda"):
            torch.cuda.synchronize(device)
    except RuntimeError:
        return True
    return False
