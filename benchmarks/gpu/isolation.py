"""Runs trials in another process, so that a fault, a hang or a full card costs one figure and not the rest."""

import time
import traceback
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from prefixflow.engine.child import Child, ChildDied

Result = TypeVar("Result")


class Failure(NamedTuple):
    cause: str


class Worker:
    """One process serves all trials, and is replaced after a failure: CUDA does not recover from most."""

    def __init__(self) -> None:
        self._child: Child | None = None

    def attempt(self, trial: Callable[[], Result], deadline: float) -> Result | Failure:
        """`deadline` is on the clock of `time.monotonic`."""
        if (seconds := deadline - time.monotonic()) <= 0:
            return Failure("not run: out of time")
        self._child = self._child or Child()
        try:
            return self._child.call(trial, seconds)
        except TimeoutError:
            cause = "stopped: out of time"
        except ChildDied as death:
            cause = f"failed: {death}"
        except Exception as error:  # A driver, a compiler or a peer can fail in any way.
            traceback.print_exception(error)
            first_line = str(error).strip().partition("\n")[0]
            cause = f"failed: {type(error).__name__}: {first_line:.160}"
        self.close()
        return Failure(cause)

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None
