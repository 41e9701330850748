"""The flow that runs one job, with a task for each shard."""

import datetime
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from prefect import Flow, State, get_client, task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.states import Completed

from prefixflow.flows.artifact import ProgressArtifacts, show_summary
from prefixflow.flows.failures import FailedRowsError, fail_after_crash, failed_state, may_pass, result_of
from prefixflow.flows.server import TemporaryServer, has_server, inside_prefect
from prefixflow.pipeline import Job, RunError, RunResult
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.retries import RETRY_SECONDS
from prefixflow.pipeline.run.steps import Run, open_run
from prefixflow.pipeline.urls import Url

# A run that was opened before its flow began. It cannot travel as a parameter, since Prefect stores those.
_head_start: ContextVar[Run | None] = ContextVar("head_start", default=None)


class BatchFlow(Flow[..., Any]):
    """A flow that brings its own server when there is none, and stores only paths and numbers as parameters."""

    def __call__(  # type: ignore[override]
        self, job: Job | str | Path, *, return_state: bool = False, wait_for: Any = None, **options: Any
    ) -> Any:
        call = partial(self._run_to_state, job, options, wait_for)
        # An enclosing flow would store the error that it is given, so it gets the bare one.
        return call() if return_state else result_of(call, full_error=not inside_prefect())

    def _run_to_state(self, job: Job | str | Path, options: dict[str, Any], wait_for: Any) -> Any:
        with ExitStack() as stack:
            if not has_server():
                # The server warms up while the model loads, and listens only for a job that has passed every check.
                server = stack.enter_context(closing(TemporaryServer()))
                run = stack.enter_context(open_run(job, Options.of(**options), before_model=server.warm_up))
                if run.is_finished:  # There is nothing to track, and nobody to see it.
                    result = run.finish()
                    return Completed(data=result) if result.ok else failed_state(FailedRowsError(result))
                run.prepare()
                stack.enter_context(server.in_use())
                stack.callback(_head_start.reset, _head_start.set(run))
            try:
                return super().__call__(job, return_state=True, wait_for=wait_for, **options)
            except Exception as error:  # The job's own failures come back as states, so this one is Prefect's.
                raise RunError(
                    f"Prefect could not track the run ({error}). Check its server, or pass --no-prefect."
                ) from error

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        options = {name: _storable(value) for name, value in parameters.get("options", {}).items()}
        return {"job": _storable(parameters.get("job")), "options": options}

    def with_options(self, **settings: Any) -> "BatchFlow":
        changed = super().with_options(**settings)
        # Prefect builds the copy as a plain Flow, which would store a whole Job or table as a parameter.
        copy = BatchFlow(changed.fn)
        vars(copy).update(vars(changed))
        return copy


def run_batch(job: Job | str | Path, **options: Any) -> RunResult | State[Any]:
    """Run a prefixflow job: a job file, a request table or a Job, with the options of `prefixflow run`."""
    context = FlowRunContext.get()
    assert context is not None and context.flow_run is not None
    try:
        with _own_or_open_run(job, options) as run:
            if not (context.flow and context.flow.flow_run_name):
                with get_client(sync_client=True) as client:
                    client.set_flow_run_name(context.flow_run.id, run.folder.name)
            _answer_shards(run)
            result = run.finish()
        show_summary(run.name, result)
        return result if result.ok else failed_state(FailedRowsError(result))
    except Exception as error:
        return failed_state(error)


@contextmanager
def _own_or_open_run(job: Job | str | Path, options: dict[str, Any]) -> Iterator[Run]:
    if (run := _head_start.get()) is not None:
        yield run
    else:
        with open_run(job, Options.of(**options)) as run:
            yield run


def _answer_shards(run: Run) -> None:
    @task(
        name="shard",
        task_run_name="round {round_index} shard {shard}",
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(RETRY_SECONDS),
        retry_delay_seconds=list(RETRY_SECONDS),
        retry_condition_fn=may_pass,
    )
    def answer(round_index: int, shard: int) -> State[Any] | None:
        try:
            run.answer(round_index, shard)
        except Exception as error:
            return failed_state(error)
        return None

    answer_to_state: Callable[[int, int], Any] = partial(answer, return_state=True)
    progress = ProgressArtifacts()
    for round_index, shard in run.shards():
        result_of(partial(answer_to_state, round_index, shard))
        progress.show(round_index, run.share_done(round_index))


def _storable(value: object) -> object:
    if url := Url.parse(value):
        return str(url)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike | datetime.date):
        return str(value)
    return f"<{type(value).__name__}>"


batch_flow: Flow[..., RunResult] = BatchFlow(
    run_batch,
    name="prefixflow",
    persist_result=False,
    # Prefect logs the parameters that it rejects. `Options` and `Run` check them instead.
    validate_parameters=False,
    on_crashed=[fail_after_crash],
)
