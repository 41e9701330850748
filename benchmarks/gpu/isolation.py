"""Runs trials in another process, so that a fault, a hang or a full card costs one figure and not the rest."""

import multiprocessing
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import NamedTuple, TypeVar

_EXIT_SECONDS = 0.5

Result = TypeVar("Result")


class Failure(NamedTuple):
    cause: str


class Worker:
    """One process serves all trials, and is replaced after a failure: CUDA does not recover from most."""

    def __init__(self) -> None:
        self._running: tuple[BaseProcess, Connection] | None = None

    def attempt(self, trial: Callable[[], Result], deadline: float) -> Result | Failure:
        """`deadline` is on the clock of `time.monotonic`."""
        if time.monotonic() >= deadline:
            return Failure("not run: out of time")
        _, pipe = self._running = self._running or _start()
        try:
            pipe.send(trial)
            ready = pipe.poll(max(0, deadline - time.monotonic()))
            outcome: Result | Failure = pipe.recv() if ready else Failure("stopped: out of time")
        except (EOFError, ConnectionError):
            outcome = Failure("failed: its process died")
        if isinstance(outcome, Failure):
            self.close()
        return outcome

    def close(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            pipe.close()
            process.join(_EXIT_SECONDS)
            process.kill()
            process.join()


def _start() -> tuple[BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with theirs:
        process = context.Process(target=_serve, args=(theirs,), daemon=True)
        process.start()
    return process, ours


def _serve(pipe: Connection) -> None:
    while True:
        try:
            trial = pipe.recv()
        except EOFError:
            return
        try:
            outcome = trial()
        except Exception as error:  # A driver, a compiler or a peer can fail in any way.
            traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0]
            outcome = Failure(f"failed: {type(error).__name__}: {first_line:.160}")
        pipe.send(outcome)
