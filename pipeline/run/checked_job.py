"""A job checked against its input and its model. Whatever is wrong with it shows here, before any weights load."""

import datetime
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from copy import copy
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from prefixflow.pipeline.answers.labels import LabelFitter
from prefixflow.pipeline.answers.thoughts import check_can_think
from prefixflow.pipeline.caches.database import CacheSettings, cache_folder
from prefixflow.pipeline.tasks.privacy import Privacy
from prefixflow.pipeline.errors import JobError, RowError
from prefixflow.pipeline.tasks.fitting.window import Claim, Window
from prefixflow.pipeline.job.files import JobFiles
from prefixflow.pipeline.tables.reading import ReadingSettings
from prefixflow.pipeline.job.spec import Job, Layout
from prefixflow.pipeline.backends.engine.checkpoint import ModelInfo, name_or_folder
from prefixflow.pipeline.tasks.batch_file.task import BatchFileTask, completed_job, is_batch_file
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.templates.paths import with_date
from prefixflow.pipeline.progress import counting
from prefixflow.pipeline.prompts.chat import ChatFormat, ModelChat
from prefixflow.pipeline.records import Entry
from prefixflow.pipeline.results.columns import results_schema
from prefixflow.pipeline.tables.mixed import kept_type
from prefixflow.pipeline.tables.names import template_name
from prefixflow.pipeline.tables.rows import Row, read_rows
from prefixflow.pipeline.tables.table import Table
from prefixflow.pipeline.tasks.expected import check_expected
from prefixflow.pipeline.tasks.graph import Tasks, tasks_of
from prefixflow.pipeline.tasks.request_table import RequestTableTask
from prefixflow.pipeline.tasks.seeds import RowSeeds
from prefixflow.pipeline.tasks.templated import TemplatedTask

_TEMPLATE_DATE = datetime.date(2026, 1, 1)
"""What a chat template prints as today, so that results carry over from night to night. It is in their keys."""


class Workload:
    def __init__(
        self,
        job: Job | str | Path,
        options: Options,
        stand_in: ChatFormat | None = None,
        before_model: Callable[[], None] = lambda: None,
    ) -> None:
        """`stand_in` counts the tokens of a job that names no model.

        `before_model` is called once the job and its input have passed, ahead of the seconds that the model takes.
        """
        if not isinstance(job, Job | str | Path):
            raise JobError(f"expected a Job or a path, not a {type(job).__name__}: a table goes in Job(input=...)")
        self.job = job = job if isinstance(job, Job) else Job.from_file(job)
        self.options = options
        if options.input is None and job.input is None:
            raise JobError("the job has no input: set the 'input' key or pass --input")
        self._day = options.date or datetime.date.today()
        given, folder = (job.input, job.folder) if options.input is None else (options.input, Path.cwd())
        reading = ReadingSettings(**job.reading_given() | options.reading_given())
        self.table = Table(given, folder, self._day, reading)
        self.files = JobFiles(job.folder, self._day)
        self._has_own_model = bool(options.model or job.model)
        if is_batch_file(job, self.table):
            self.job = job = completed_job(job, options, self.table)
            self.tasks, self.task_columns = Tasks.only(BatchFileTask(job, options, self.table))
        elif job.tasks:
            self.tasks, self.task_columns = tasks_of(job, options, self.table, self.files)
        else:
            self.tasks, self.task_columns = Tasks.only(RequestTableTask(job, options, self.table))
        self.needed = {reference.task for task in self.tasks for reference in task.references.values()}
        """The tasks whose answers others read."""
        self._looped = {task.name for task in self.tasks if task.item is not None}
        templated = [task for task in self.tasks if isinstance(task, TemplatedTask)]
        self._validators = {(task.name, task.item): task.validator for task in templated if task.validator}

        self.kept = {job.id: self.table.require(job.id, "id")} if job.id else {}
        """The input columns in the results, by their names there."""
        for name, column in job.keep.items():
            if self.kept.setdefault(name, self.table.require(column, "keep")) != column:
                raise JobError(f"keep: '{name}' is already the name of the id column")
        read = [column for task in self.tasks for column in task.columns]
        self.privacy = Privacy(job, self.table, [*read, *(name for task in self.tasks for name in task.references)])
        for column in job.cache_ignore:
            self.table.require(column, "cache_ignore")
        self.cache_settings = CacheSettings(cache_folder(options.cache_dir), options.cache_size, job.cache_ttl)
        self.prompt_columns = list(dict.fromkeys([*read, *self.privacy.columns, *filter(None, [job.id])]))
        expected = [task.expected for task in self.tasks if task.expected]
        self.columns = list(dict.fromkeys([*self.prompt_columns, *expected, *self.kept.values()]))
        self.table.require_in_each_file(self.columns)
        check_expected(self.table, self.tasks)
        self.input_schema = self.table.schema_of(self.columns)
        self.results_schema = results_schema(
            {name: kept_type(self.input_schema.field(column)) for name, column in self.kept.items()},
            {task: columns.fields for task, columns in self.task_columns.items()},
        )

        self.batches: Callable[[], Iterator[pa.RecordBatch]] = partial(self.table.batches, self.columns, options.limit)
        """The input. A run replaces it with its own copy."""
        self.seeds = RowSeeds(self.rows, job.id)
        before_model()
        # A batch file may name a provider's model, which unlike a hub's has no owner in its name.
        if stand_in and not (self._has_own_model or "/" in (job.model or "")):
            self._use(stand_in, _window_size(job, None))
        else:
            self._use(self.model_chat, _window_size(job, self.model.window))

    @cached_property
    def model(self) -> ModelInfo:
        job, options = self.job, self.options
        adapter = job.adapter and name_or_folder(with_date(job.adapter, self._day), job.folder, "adapter")
        inspect = partial(ModelInfo.inspect, options=options, adapter=adapter, model_options=job.model_options)
        inspect = partial(inspect, template_options=job.chat_template_options, cache=self.cache_settings.folder)
        if options.model:
            revision = job.revision if options.model == job.model else None
            return inspect(with_date(options.model, self._day), revision, Path.cwd())
        if not job.model:
            raise JobError("the job has no model: pass --model with a hub name or a folder, or set the 'model' key")
        if self._has_own_model:
            return inspect(with_date(job.model, self._day), job.revision, job.folder)
        try:
            return inspect(job.model, job.revision, Path.cwd())
        except JobError as error:
            raise JobError(f"the lines name the model {job.model}; to run another, pass --model. {error}") from None

    @cached_property
    def model_chat(self) -> ModelChat:
        asked = self.job.template_date or ("run" if any(task.uses_date for task in self.tasks) else _TEMPLATE_DATE)
        today = None if asked == "run" else asked
        return ModelChat(self.model.tokenizer, self.job.chat_template_options, self.options.raw, today)

    @property
    def shows_date(self) -> bool:
        """Whether the run's date can change an answer."""
        return self.chat.uses_date or any(task.uses_date for task in self.tasks)

    def with_chat(self, chat: ChatFormat, window: int | None) -> Self:
        """The same job, as another tokenizer counts it, or in another window."""
        other = copy(self)
        other._use(chat, window)
        return other

    def with_layout(self, layout: Layout) -> Self:
        other = copy(self)
        other.tasks = [task.with_layout(layout) if isinstance(task, TemplatedTask) else task for task in self.tasks]
        return other

    def select(self, rows: Collection[int]) -> pa.Table:
        """Some rows of the input, with the columns in use."""
        wanted, batches, first = np.fromiter(rows, np.int64), [], 0
        for batch in self.batches():
            batches.append(batch.filter(pa.array(np.isin(np.arange(first, first + len(batch)), wanted))))
            if (first := first + len(batch)) > wanted.max(initial=0):
                break
        once = {template_name(column): column for column in self.columns}
        return pa.Table.from_batches(batches, self.input_schema).select(list(once.values()))

    def by_member(self, entries: Iterable[Entry]) -> dict[tuple[str, int | None], list[Entry]]:
        """By the `name` and `item` of one of `tasks`. A batch file's line has items too, but is one task."""
        groups: dict[tuple[str, int | None], list[Entry]] = {}
        for entry in entries:
            groups.setdefault((entry.task, entry.item if entry.task in self._looped else None), []).append(entry)
        return groups

    def validated(self, entries: list[Entry]) -> list[Entry]:
        """Stored entries as the pydantic classes of their tasks leave them."""
        if not self._validators:
            return entries
        return [own(e) if (own := self._validators.get((e.task, e.item))) else e for e in entries]

    def rows(self) -> Iterator[Row]:
        return read_rows(self.batches(), self.prompt_columns)

    def _use(self, chat: ChatFormat, window: int | None) -> None:
        if self.job.thinks:
            check_can_think(chat)
        chat.date = self._day
        self.chat = chat
        self.window = Window(chat, window, self._claims)
        self.label_fitter = LabelFitter(chat.tokenizer)

    def _claims(self) -> Iterator[Claim]:
        for row in counting(self.rows(), "Measuring documents", "rows"):
            for task in self.tasks:
                with suppress(RowError):  # Planning reports it.
                    row.check()
                    yield from task.claims(row, self.window)


def _window_size(job: Job, window: int | None) -> int | None:
    if job.max_context and window and job.max_context > window:
        raise JobError(f"max_context is {job.max_context:,}, but the model's window is {window:,}")
    size = job.max_context or window
    for name in job.tasks:
        if size and (tokens := job.fitting(name).note_tokens) and 4 * tokens > size:
            raise JobError(
                f"task '{name}': note_tokens is {tokens:,}, but it may be a quarter of the window of {size:,} at most, "
                "so that two notes and their summary fit in one request"
            )
    return size
