"""A job checked against its input and its model. Whatever is wrong with it shows here, before any weights load."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import pyarrow as pa

from prefixflow.pipeline.answers.labels import LabelFitter
from prefixflow.pipeline.errors import JobError, RowError
from prefixflow.pipeline.fitting.window import Claim, Window
from prefixflow.pipeline.job.files import JobFiles
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.model import ModelInfo
from prefixflow.pipeline.options import Options
from prefixflow.pipeline.progress import counting
from prefixflow.pipeline.prompts.chat import ChatFormat
from prefixflow.pipeline.results.columns import results_schema
from prefixflow.pipeline.tables.rows import Row, read_rows
from prefixflow.pipeline.tables.table import Table
from prefixflow.pipeline.tasks.request_table import RequestTableTask
from prefixflow.pipeline.tasks.task import RowTask
from prefixflow.pipeline.tasks.templated import TemplatedTask


class Workload:
    def __init__(self, job: Job | str | Path, options: Options) -> None:
        if not isinstance(job, Job | str | Path):
            raise JobError(f"expected a Job or a path, not a {type(job).__name__}: a table goes in Job(input=...)")
        self.job = job = job if isinstance(job, Job) else Job.from_file(job)
        self.options = options
        if options.input is None and job.input is None:
            raise JobError("the job has no input: set the 'input' key or pass --input")
        self.table = Table(job.input, job.folder) if options.input is None else Table(options.input, Path.cwd())
        self.files = JobFiles(job.folder)
        self.tasks: list[RowTask] = [TemplatedTask(name, job, options, self.table, self.files) for name in job.tasks]
        self.tasks = self.tasks or [RequestTableTask(job, options, self.table)]

        self.kept = {job.id: self.table.require(job.id, "id")} if job.id else {}
        """The input columns in the results, by their names there."""
        for name, column in job.keep.items():
            if self.kept.setdefault(name, self.table.require(column, "keep")) != column:
                raise JobError(f"keep: '{name}' is already the name of the id column")
        read = [column for task in self.tasks for column in task.columns]
        self.prompt_columns = list(dict.fromkeys([*read, *filter(None, [job.id])]))
        expected = [task.expected for task in self.tasks if task.expected]
        self.columns = list(dict.fromkeys([*self.prompt_columns, *expected, *self.kept.values()]))
        self.input_schema = self.table.schema_of(self.columns)
        self.results_schema = results_schema(
            {name: self.input_schema.field(column).type for name, column in self.kept.items()},
            {task.name: task.output.fields for task in self.tasks},
        )

        self.model = _inspect_model(job, options)
        self.chat = ChatFormat(self.model.tokenizer, job.chat_template_options, options.raw)
        self.chat.date = options.date or self.chat.date
        self.window = Window(self.chat, _window_size(job, self.model), self._claims)
        self.batches: Callable[[], Iterator[pa.RecordBatch]] = partial(self.table.batches, self.columns, options.limit)
        """The input. A run replaces it with its own copy."""
        self.label_fitter = LabelFitter(self.chat.tokenizer)

    def rows(self) -> Iterator[Row]:
        return read_rows(self.batches(), self.prompt_columns)

    def _claims(self) -> Iterator[Claim]:
        for row in counting(self.rows(), "Measuring documents", "rows"):
            for task in self.tasks:
                with suppress(RowError):  # Planning reports it.
                    row.check()
                    yield from task.claims(row, self.window)


def _window_size(job: Job, model: ModelInfo) -> int | None:
    if job.max_context and model.window and job.max_context > model.window:
        raise JobError(f"max_context is {job.max_context:,}, but the model's window is {model.window:,}")
    size = job.max_context or model.window
    for name in job.tasks:
        if size and (tokens := job.fitting(name).note_tokens) and 4 * tokens > size:
            raise JobError(
                f"task '{name}': note_tokens is {tokens:,}, but it may be a quarter of the window of {size:,} at most, "
                "so that two notes and their summary fit in one request"
            )
    return size


def _inspect_model(job: Job, options: Options) -> ModelInfo:
    if options.model:
        revision = job.revision if options.model == job.model else None
        return ModelInfo.inspect(options.model, revision, Path.cwd(), options)
    if not job.model:
        raise JobError("the job has no model: pass --model with a hub name or a folder, or set the 'model' key")
    return ModelInfo.inspect(job.model, job.revision, job.folder, options)
