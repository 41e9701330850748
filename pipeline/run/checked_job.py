"""A job checked against its input. Whatever is wrong with the two shows here, before any model is looked at."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from prefixflow.pipeline.backends.backend import Backend
from prefixflow.pipeline.backends.choosing import Kept, choose_backends
from prefixflow.pipeline.caches.database import CacheSettings, cache_folder
from prefixflow.pipeline.caches.documents import DocumentCache
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.job.files import JobFiles
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.models.model import Model
from prefixflow.pipeline.planning.builder import RequestBuilder, request_builders
from prefixflow.pipeline.publishing.publisher import Publisher
from prefixflow.pipeline.results.columns import results_schema
from prefixflow.pipeline.store.fingerprint import FILES, INPUT, Fingerprint
from prefixflow.pipeline.tables.databases import may_be_database
from prefixflow.pipeline.tables.reading import ReadingSettings
from prefixflow.pipeline.tables.table import Table
from prefixflow.pipeline.tasks.batch_file.task import completed_job, is_batch_file
from prefixflow.pipeline.tasks.expected import check_expected
from prefixflow.pipeline.tasks.graph import TaskGraph, tasks_of
from prefixflow.pipeline.tasks.input import Input
from prefixflow.pipeline.tasks.privacy import Privacy


@dataclass(frozen=True)
class CheckedJob:
    """Only runs and commands have the whole. They hand each step its part."""

    job: Job
    options: Options
    date: datetime.date
    files: JobFiles
    tasks: TaskGraph
    privacy: Privacy
    input: Input
    has_own_model: bool
    """False if it has none, or only the one that a batch file's lines name."""

    @property
    def cache_settings(self) -> CacheSettings:
        return _cache_settings(self.job, self.options)

    @property
    def index(self) -> Any:
        """That of the rows which run, if the input is a pandas table."""
        given = self.job.input if self.options.input is None else self.options.input
        if not hasattr(given, "iloc"):
            return None
        return given.index[: self.options.limit] if self.input.places is None else given.index[self.input.places]

    @property
    def is_trial(self) -> bool:
        return self.options.limit is not None or bool(self.options.sample)

    def publisher(self) -> Publisher | None:
        """Raises `JobError`."""
        if self.job.publish is None:
            return None
        return Publisher(self.job, self.tasks, self.input, self.date, self.privacy.has_sensitive)

    def backends(self, kept: Kept | None = None) -> dict[str, Backend]:
        """By task. Raises `JobError`."""
        backends = choose_backends(self.job, self.options, self.tasks, self.date, kept, is_own_model=self.has_own_model)
        for name, calibrator in self.tasks.calibrators.items():
            calibrator.check(backends[name].model.lasting_name)
        return backends

    def builders(self, models: Mapping[str, Model]) -> list[RequestBuilder]:
        """For the models by task. Rounds take them in turn. Raises `JobError`."""
        dated = {model: replace(model, chat=model.chat.on(self.date)) for model in set(models.values())}
        by_task = {task: dated[model] for task, model in models.items()}
        return request_builders(self.job, self.tasks, self.input, self.privacy, by_task)

    def fingerprint(self, builders: Sequence[RequestBuilder]) -> Fingerprint:
        contents = {
            FILES: list(self.files.digests.values()),
            INPUT: self.input.table.digest(self.input.columns),
        }
        return Fingerprint(self.job, self.options, [each.model for each in builders], contents, self.tasks.uses_date)


def check_job(job: Job | str | Path, options: Options) -> CheckedJob:
    """Raises `JobError`."""
    if not isinstance(job, Job | str | Path):
        raise JobError(f"expected a Job or a path, not a {type(job).__name__}: a table goes in Job(input=...)")
    job = job if isinstance(job, Job) else Job.from_file(job)
    if options.input is None and job.input is None:
        raise JobError("the job has no input: set the 'input' key or pass --input")
    date = options.date or datetime.date.today()
    has_own_model = bool(options.model or job.model or any(task.model for task in job.tasks.values()))
    given, folder = (job.input, job.folder) if options.input is None else (options.input, Path.cwd())
    keys, reading = job, ReadingSettings(**job.reading_given() | options.reading_given())
    if options.input is not None and not (options.query or may_be_database(options.input)):
        reading = reading.model_copy(update={"query": None})  # It belongs to the input that is replaced.
    store = DocumentCache(_cache_settings(job, options), lambda: Privacy(keys, table, table.names))
    table: Table = Table(given, folder, date, reading, store if options.cache == "all" else None)
    files = JobFiles(job.folder, date)
    job = completed_job(job, options, table) if is_batch_file(job, table) else job
    tasks = tasks_of(job, options, table, files)
    privacy = Privacy(
        job, table, [name for task in tasks for name in (*task.columns, *task.references)], tasks.known_rows
    )
    input = Input.of(job, table, tasks, privacy, options)
    check_expected(table, tasks.in_order)
    results_schema(input, tasks)
    return CheckedJob(job, options, date, files, tasks, privacy, input, has_own_model)


def _cache_settings(job: Job, options: Options) -> CacheSettings:
    return CacheSettings(cache_folder(options.cache_dir), options.cache_size, job.cache_ttl)


def models_of(backends: Mapping[str, Backend]) -> dict[str, Model]:
    return {task: backend.model for task, backend in backends.items()}
