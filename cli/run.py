"""`prefixflow run`."""

import logging
import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from prefixflow.cli import options
from prefixflow.cli.exits import Status, exit_on_error, exit_on_signal

if TYPE_CHECKING:
    from prefixflow.pipeline import RunResult

logger = logging.getLogger(__name__)


def run(
    job: options.JobPath,
    output: options.Output = None,
    overwrite: options.Overwrite = False,
    model: options.Model = None,
    server: options.Server = None,
    max_cost: options.MaxCost = None,
    input: options.Input = None,
    encoding: options.Encoding = None,
    separator: options.Separator = None,
    sheet: options.Sheet = None,
    limit: options.Limit = None,
    sample: options.Sample = None,
    max_tokens: options.MaxTokens = None,
    raw: options.Raw = False,
    date: options.Date = None,
    cache: options.Cache = None,
    cache_dir: options.CacheDir = None,
    cache_size: options.CacheSize = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    attention: options.Attention = None,
    kv_memory: options.KvMemory = None,
    shard_rows: options.ShardRows = None,
    isolate: options.Isolate = None,
    workers: options.Workers = None,
    ray_address: options.RayAddress = None,
    max_failed: options.MaxFailed = None,
    retry_failed: options.RetryFailed = False,
    export: options.Export = None,
    flat: options.Flat = False,
    no_prefect: Annotated[bool, typer.Option("--no-prefect", help="Run without a Prefect flow or server.")] = False,
) -> None:
    """Run a job as a Prefect flow. The same command again resumes it."""
    given = options.given(
        output=output,
        overwrite=overwrite,
        model=model,
        server=server,
        max_cost=max_cost,
        input=input,
        encoding=encoding,
        separator=separator,
        sheet=sheet,
        limit=limit,
        sample=sample,
        max_tokens=max_tokens,
        raw=raw,
        date=date,
        cache=cache,
        cache_dir=cache_dir,
        cache_size=cache_size,
        device=device,
        dtype=dtype,
        attention=attention,
        kv_memory=kv_memory,
        shard_rows=shard_rows,
        isolate=isolate,
        workers=workers,
        ray_address=ray_address,
        max_failed=max_failed,
        retry_failed=retry_failed,
        export=export,
        flat=flat,
    )
    again = "the same command without --overwrite" if overwrite else "the same command again"
    with exit_on_signal(f"Answers so far are kept: run {again} to resume."), exit_on_error():
        from prefixflow.cli.outcome import print_outcome
        from prefixflow.pipeline import run_job

        result = run_job(job, **given) if no_prefect else _run_flow(job, given)
        print_outcome(result)
    if not result.ok:
        rows = "{failed_rows:,} of {rows:,} rows failed, more than --max-failed.".format(**result.summary)
        logger.error("%s", "; ".join(result.summary.get("failed_checks", ())) or rows)
        raise typer.Exit(Status.TOO_MANY_FAILED_ROWS)


def _run_flow(job: str, given: dict[str, Any]) -> "RunResult":
    # Prefect's line for each state would break up the progress bar. Its server still gets them.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    from prefixflow.flows import FailedRowsError, batch_flow

    try:
        result: RunResult = batch_flow(job, **given)
    except FailedRowsError as error:
        result = error.result
    return result
