"""From a failure or a signal to one message and an exit status."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from types import FrameType

import typer

logger = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Status(IntEnum):
    RUN_FAILED = 1
    WRONG_JOB = 2
    TOO_MANY_FAILED_ROWS = 3
    MAX_COST = 4


@contextmanager
def exit_on_error() -> Iterator[None]:
    from prefixflow.pipeline import CostError, JobError, RunError

    try:
        yield
    except (JobError, RunError) as error:
        logger.error("%s", error)
        stopped = Status.MAX_COST if isinstance(error, CostError) else Status.RUN_FAILED
        raise typer.Exit(Status.WRONG_JOB if isinstance(error, JobError) else stopped) from None


@contextmanager
def exit_on_signal(advice: str = "") -> Iterator[None]:
    """Unwind on Ctrl-C or SIGTERM, so that locks and child processes are released, then exit with 128+N."""
    received: signal.Signals | None = None

    def unwind(number: int, frame: FrameType | None) -> None:
        nonlocal received
        received = signal.Signals(number)
        for stop in STOP_SIGNALS:
            signal.signal(stop, signal.SIG_DFL)  # A second signal does not wait for the unwinding.
        raise KeyboardInterrupt

    previous = {stop: signal.signal(stop, unwind) for stop in STOP_SIGNALS}
    try:
        yield
        if received:  # Python drops an exception that is raised inside a finalizer.
            raise KeyboardInterrupt
    except BaseException as error:
        # A library may turn the interrupt into an error of its own, above all while it is being imported.
        if received is None and not isinstance(error, KeyboardInterrupt):
            raise
        received = received or signal.SIGINT
        logger.error("%s", f"Stopped by {received.name}. {advice}".strip())
        raise typer.Exit(128 + received) from None
    finally:
        if received is None:
            for stop, handler in previous.items():
                signal.signal(stop, handler)


def skip_teardown() -> None:
    """Leave what the process still holds to the system. Python would take two seconds to free it piece by piece."""
    gc.freeze()
    # Triton's bindings would list each of their objects on standard error as a leak, and cannot be told not to.
    with suppress(OSError, ValueError):
        sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
