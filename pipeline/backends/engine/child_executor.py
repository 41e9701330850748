"""One worker in a child process. A fault ends only the child, and the device works while this process stores."""

from contextlib import suppress
from functools import partial
from itertools import chain
from typing import NamedTuple, NoReturn, Self

from prefixflow.engine.child import Channel, Child, ChildDied
from prefixflow.pipeline.backends.engine.executor import Death
from prefixflow.pipeline.backends.engine.worker import Call, Report, Worker, WorkerSettings
from prefixflow.pipeline.errors import JobError, RunError


class ChildExecutor:
    size = depth = 1
    reserve_seconds = 10.0

    def __init__(self, settings: WorkerSettings) -> None:
        self._serve = partial(_serve, settings, _LibrarySettings.here())
        self._child: Child | None = None

    def start(self, worker: int) -> None:
        self.close()  # The dead engine's pool must be gone before the next one is sized.
        try:
            self._child = Child(self._serve)
        except OSError as error:
            raise RunError(f"cannot start a process for the engine: {error}. --isolate off needs none.") from None

    def close(self) -> None:
        if self._child:
            self._child.close()

    def send(self, worker: int, call: Call) -> None:
        assert self._child
        self._child.send(call)

    def receive(self) -> tuple[int, Report | Death]:
        assert self._child
        try:
            return 0, self._child.receive()
        except (JobError, RunError):
            raise
        except ChildDied as death:
            return 0, Death(str(death))
        except Exception as error:
            return 0, Death(f"{type(error).__name__}: {error}")


class _LibrarySettings(NamedTuple):
    """What a script may have set by a call. The environment reaches the child by itself."""

    threads: int
    verbosity: int
    shows_progress: bool

    @classmethod
    def here(cls) -> Self:
        import torch
        from transformers.utils import logging as output

        return cls(torch.get_num_threads(), output.get_verbosity(), output.is_progress_bar_enabled())

    def apply(self) -> None:
        import torch
        from transformers.utils import logging as output

        torch.set_num_threads(self.threads)
        output.set_verbosity(self.verbosity)
        if not self.shows_progress and output.is_progress_bar_enabled():
            output.disable_progress_bar()


def _serve(settings: WorkerSettings, libraries: _LibrarySettings, driver: Channel) -> NoReturn:
    """Works and reports for as long as there is work, whether or not the driver calls."""
    libraries.apply()
    worker, calls = Worker(settings, 0), [Call()]
    while True:
        merged = Call(*(list(chain(*parts)) for parts in zip(*calls, strict=True)))
        driver.send(worker.work(merged)._replace(calls=len(calls)))
        calls = [] if worker.can_go_on else [driver.receive()]
        with suppress(TimeoutError):
            while True:
                calls.append(driver.receive(timeout=0))
