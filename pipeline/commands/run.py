"""Runs a job from start to end."""

from functools import partial
from pathlib import Path
from typing import Any

from prefixflow.pipeline.backends.choosing import Kept
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.results.result import RunResult
from prefixflow.pipeline.retries import retrying
from prefixflow.pipeline.run.steps import open_run


def run_job(job: Job | str | Path, output: str | Path | None = None, **options: Any) -> RunResult:
    """Run a job without Prefect. The same call again resumes it.

    Args:
        job: A `Job`, or the path of a job file or a request table.
        output: The run folder, or its URL. By default `runs/<job name>-<fingerprint>`.
        options: The options of the command, with underscores: `model`, `cache`, `kv_memory` and so on.

    Returns:
        The finished run. Failed rows raise nothing: see `RunResult.ok`.

    Raises:
        JobError: The job, its input or an option is wrong.
        RunError: The run could not finish.
    """
    return run_to_end(job, Options.of(output=output, **options))


def run_to_end(job: Job | str | Path, options: Options, kept: Kept | None = None) -> RunResult:
    with open_run(job, options, kept=kept) as run:
        for round_index, shard in run.shards():
            retrying(partial(run.answer, round_index, shard))
        return run.finish()
