"""Which back end answers each task."""

import datetime
from pathlib import Path

from prefixflow.pipeline.backends.backend import Backend
from prefixflow.pipeline.backends.engine.backend import EngineBackend
from prefixflow.pipeline.backends.engine.checkpoint import Checkpoint
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.tasks.graph import TaskGraph
from prefixflow.pipeline.templates.paths import with_date

_TEMPLATE_DATE = datetime.date(2026, 1, 1)
"""What a chat template prints as today, so that results carry over from night to night. It is in their keys."""


def choose_backends(
    job: Job, options: Options, tasks: TaskGraph, date: datetime.date, *, is_own_model: bool
) -> dict[str, Backend]:
    """By task. Tasks with one model get one object. Unless `is_own_model`, a batch file's lines named the model."""
    asked = job.template_date or ("run" if tasks.uses_date else _TEMPLATE_DATE)
    if not (name := options.model or job.model):
        raise JobError("the job has no model: pass --model with a hub name or a folder, or set the 'model' key")
    folder = job.folder if is_own_model and not options.model else Path.cwd()
    name = with_date(name, date) if is_own_model else name
    try:
        checkpoint = Checkpoint.read(name, folder, job, options, date, today=None if asked == "run" else asked)
    except JobError as error:
        if is_own_model:
            raise
        raise JobError(f"the lines name the model {job.model}; to run another, pass --model. {error}") from None
    return dict.fromkeys(tasks.columns, EngineBackend(checkpoint, options))
