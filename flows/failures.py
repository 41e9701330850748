"""How a failure becomes a Prefect state without taking any of the user's text along.

Prefect stores the message and traceback of whatever a flow or task raises or puts in a state, and those can
quote a row. So an error is caught before Prefect sees it, and travels around it.
"""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from prefect import Flow, State, Task, get_client
from prefect.client.schemas import FlowRun, TaskRun
from prefect.states import Failed
from prefect.utilities.asyncutils import run_coro_as_sync

from prefixflow.pipeline import JobError, RunError, RunResult
from prefixflow.pipeline.errors import TransientError
from prefixflow.pipeline.retries import warn_of_retry

logger = logging.getLogger(__name__)

_withheld: ContextVar[list[Exception] | None] = ContextVar("withheld", default=None)


class FailedRowsError(RunError):
    """The run failed one of its `checks`, or more rows than `max_failed`. Its `result` is complete."""

    def __init__(self, result: RunResult) -> None:
        summary = result.summary
        rows = (
            f"{summary['failed_rows']:,} of {summary['rows']:,} rows failed, more than max_failed allows. "
            f"The causes are in the error column of {result.results_path}."
        )
        super().__init__("; ".join(summary.get("failed_checks", ())) or rows)
        self.result = result

    def __reduce__(self) -> tuple[type["FailedRowsError"], tuple[RunResult]]:
        return type(self), (self.result,)


def failed_state(error: Exception) -> State[Any]:
    """A state that says no more than the kind of `error`, which goes to `result_of` or else to the local log."""
    if isinstance(error, FailedRowsError):
        return Failed(message=str(error), data=error)
    if (withheld := _withheld.get()) is not None:
        withheld.append(error)
    else:
        logger.error("%s", error, exc_info=None if isinstance(error, JobError | RunError) else error)
    message = f"{type(error).__name__}: the details may quote the input, so they are only on the run's standard error."
    return Failed(message=message, data=JobError(message) if isinstance(error, JobError) else RunError(message))


def may_pass(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
    """Whether Prefect should retry a task that gave its error to `failed_state`."""
    error = withheld[-1] if (withheld := _withheld.get()) else None
    if isinstance(error, TransientError) and task_run.run_count <= task.retries:
        warn_of_retry(error)
        return True
    return False


def result_of(call: Callable[[], State[Any]], *, full_error: bool = True) -> Any:
    """Run a flow or task and return its result, or raise the error that it gave to `failed_state`.

    Without `full_error`, that error is logged and the state's bare one is raised.
    """
    withheld: list[Exception] = []
    token = _withheld.set(withheld if full_error else None)
    try:
        state = call()
    finally:
        _withheld.reset(token)
    if state.is_failed() and withheld:
        raise withheld[-1]
    # Under a running event loop, as in a notebook, `state.result()` would return a coroutine.
    return run_coro_as_sync(state.aresult())


def fail_after_crash(flow: Flow[..., Any], flow_run: FlowRun, state: State[Any]) -> None:
    """Prefect calls a run that a signal stopped crashed. An alert on failed runs must see it too."""
    with get_client(sync_client=True) as client:
        client.set_flow_run_state(flow_run.id, Failed(message=state.message), force=True)
