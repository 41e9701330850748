"""A job as a served Prefect deployment, whose every run has its own date and folder."""

import asyncio
import datetime
import logging
import re
import signal
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import httpx
import pyarrow as pa
from prefect import State, flow, get_client
from prefect.client.schemas import FlowRun, StateType
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.client.schemas.schedules import CronSchedule
from prefect.context import FlowRunContext
from prefect.deployments.runner import DeploymentApplyError, RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, get_current_settings, temporary_settings
from prefect.states import Failed
from prefect.types.entrypoint import EntrypointType
from pydantic import ValidationError

from prefixflow.flows.batch import run_batch
from prefixflow.flows.failures import fail_after_crash, failed_state
from prefixflow.flows.server import has_server
from prefixflow.pipeline import Job, JobError, RunError, RunResult
from prefixflow.pipeline.errors import MissingFileError
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.run.checked_job import check_job, models_of
from prefixflow.pipeline.templates.paths import is_dated, locate
from prefixflow.pipeline.urls import Url
from prefixflow.pipeline.validation import user_path

logger = logging.getLogger(__name__)

_ONE_TIME_OF_DAY = re.compile(r"\d+\s+\d+(\s+\S+){3}|@(daily|midnight|weekly|monthly|yearly|annually)")
_IN_PROGRESS = FlowRunFilter.model_validate({"state": {"type": {"any_": [StateType.PENDING, StateType.RUNNING]}}})
# Prefect's client doubles its wait each time, so these last for weeks. Its default gives up after a minute.
_CLIENT_RETRIES = 20


@flow(name="prefixflow-schedule", persist_result=False, validate_parameters=False, on_crashed=[fail_after_crash])
def scheduled_run(
    job: str, output: str, timezone: str, once_a_day: bool, options: dict[str, Any]
) -> RunResult | State[Any]:
    """Run a prefixflow job for the day of the scheduled start."""
    context = FlowRunContext.get()
    assert context is not None and context.flow_run is not None
    logging.getLogger("prefect.flow_runs").addFilter(_is_news)
    try:
        day, folder = day_and_folder(context.flow_run, output, timezone, once_a_day)
    except Exception as error:
        return failed_state(error)
    while True:
        try:
            return run_batch(job, **{"date": day, **options, "output": folder})
        except asyncio.CancelledError:
            # A server forgets its leases in a restart, and Prefect then interrupts the flow, though the run still
            # has its slot. A user's cancellation comes as a signal instead.
            logger.warning("The Prefect server lost this run's lease, as it does in a restart. Resuming the run.")


def day_and_folder(flow_run: FlowRun, output: str, timezone: str, once_a_day: bool) -> tuple[datetime.date, Path | Url]:
    """From what stays the same when the flow run is late or is retried."""
    assert flow_run.expected_start_time is not None
    start = flow_run.expected_start_time.astimezone(ZoneInfo(timezone))
    day, one_day = start.date(), datetime.timedelta(days=1)
    folder = locate(output, day)
    if folder in (locate(output, day - one_day), locate(output, day + one_day)):
        folder /= str(day)
    if once_a_day and flow_run.auto_scheduled:
        return day, folder
    ending = f"T{start:%H%M%S}-{flow_run.id.hex[-8:]}"
    if isinstance(folder, Url):
        return day, replace(folder, location=folder.location + ending)
    return day, folder.with_name(folder.name + ending)


def deployment_of(job: str, cron: str, timezone: str, name: str | None, options: dict[str, Any]) -> RunnerDeployment:
    """Checks all that can be checked before the first run. Raises `JobError`."""
    schedule = _cron_schedule(cron, timezone)
    for url in filter(None, map(Url.parse, [job, *options.values()])):
        if url.may_hold_credentials:
            raise JobError(f"Prefect would store the credentials in the URL of {url}: put them in the environment")
    if not has_server():
        raise JobError(
            "a schedule needs a Prefect server. Start one with `prefect server start --analytics-off`, "
            "then run this command with PREFECT_API_URL=http://127.0.0.1:4200/api"
        )
    parsed, today = Job.from_file(job), datetime.datetime.now(ZoneInfo(timezone)).date()
    stored = dict(options)
    output = stored.pop("output", None) or f"runs/{parsed.name}"
    locate(output, today)
    _check(parsed, Options.of(**options, date=today))
    # Another serving process may have another working folder.
    if "input" in stored:
        stored["input"] = _absolute(stored["input"])
    if "cache_dir" in stored:
        stored["cache_dir"] = _absolute(stored["cache_dir"])
    if "model" in stored and user_path(stored["model"]).is_dir():
        stored["model"] = _absolute(stored["model"])
    return RunnerDeployment.from_flow(
        scheduled_run,
        name=re.sub(r"[^\w-]+", "-", name or parsed.name),
        schedules=[schedule],
        concurrency_limit=1,
        parameters={
            "job": _absolute(job),
            "output": _absolute(output),
            "timezone": timezone,
            "once_a_day": bool(_ONE_TIME_OF_DAY.fullmatch(cron.strip())),
            "options": stored,
        },
        entrypoint_type=EntrypointType.MODULE_PATH,
    )


def serve(deployment: RunnerDeployment) -> None:
    """Serves until Ctrl-C or SIGTERM, stops the run in progress, and then lets the signal take its course."""
    try:
        runner = _Runner(deployment)
        logger.info("Serving the deployment %s. Ctrl-C stops.", deployment.full_name)
        with temporary_settings(set_defaults={PREFECT_CLIENT_MAX_RETRIES: _CLIENT_RETRIES}):  # Runs inherit it.
            runner.serve_until_signal()
    except (DeploymentApplyError, ExceptionGroup, RuntimeError, httpx.HTTPError) as error:
        server = Url.parse(get_current_settings().api.url)
        raise RunError(f"cannot serve through the Prefect server at {server} ({error}). Is it running?") from error


class _Runner(Runner):
    """Serves one deployment, and remembers the signal that stopped it."""

    def __init__(self, deployment: RunnerDeployment) -> None:
        # Pausing the schedule on the way out would also stop it for a second serving process.
        super().__init__(limit=1, pause_on_shutdown=False)
        self.served = DeploymentFilter.model_validate({"id": {"any_": [self.add_deployment(deployment)]}})
        self.stopped_by: int | None = None

    def serve_until_signal(self) -> None:
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            signal.signal(signal.SIGINT, self.handle_sigterm)
            asyncio.run(self.start())
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            if self.stopped_by:
                signal.raise_signal(self.stopped_by)

    def handle_sigterm(self, *args: Any, **kwargs: Any) -> None:
        self.stopped_by = args[0]
        super().handle_sigterm(*args, **kwargs)

    async def cancel_all(self) -> None:
        """Prefect calls the run in progress cancelled. An alert on failed runs must see it too."""
        async with get_client() as client:
            running: list[FlowRun] = []
            with suppress(httpx.HTTPError):  # An error here would keep the runner from stopping.
                running = await client.read_flow_runs(deployment_filter=self.served, flow_run_filter=_IN_PROGRESS)
            await super().cancel_all()
            with suppress(httpx.HTTPError, ObjectNotFound):
                for run in running:
                    state = (await client.read_flow_run(run.id)).state
                    # A run that goes on belongs to another serving process.
                    if state and state.type in (StateType.CANCELLING, StateType.CANCELLED, StateType.CRASHED):
                        await client.set_flow_run_state(run.id, Failed(message="The schedule was stopped."), force=True)


def _is_news(record: logging.LogRecord) -> bool:
    """Prefect logs a served flow's failed state a second time, as an unexpected exception with a traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], JobError | RunError))


def _cron_schedule(cron: str, timezone: str) -> CronSchedule:
    try:
        return CronSchedule(cron=cron, timezone=timezone or "none")
    except ValidationError as error:
        if error.errors()[0]["loc"] == ("cron",):
            raise JobError(
                f"--cron: '{cron}' is not a cron expression. It has a minute, hour, day, month and weekday, "
                "in quotes: '0 2 * * *' is every night at 2."
            ) from None
        raise JobError(f"--timezone: '{timezone}' is unknown. Give an IANA name, such as Europe/Berlin.") from None


def _check(job: Job, options: Options) -> None:
    """A file that is yet to be delivered is no fault."""
    try:
        _check_with_model(job, options)
    except MissingFileError as missing:
        try:
            _check_with_model(job, options.model_copy(update={"input": pa.table({})}))
        except MissingFileError:
            if not any(map(is_dated, job.file_names)):
                raise
        logger.warning("%s. It must be there when a run starts.", missing)


def _check_with_model(job: Job, options: Options) -> None:
    checked = check_job(job, options)
    checked.builders(models_of(checked.backends()))


def _absolute(name: str) -> str:
    # Joined as text, since `Path` would tidy the slashes and dots inside a template.
    return name if Url.parse(name) or name.startswith(("/", "~", "file://")) else f"{Path.cwd()}/{name}"
