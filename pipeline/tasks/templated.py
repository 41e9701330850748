"""A task of a job file: the job's parts and the task's own, filled in from a row."""

from collections.abc import Sequence
from typing import Any

from prefixflow.pipeline.decoding import Decoding
from prefixflow.pipeline.job.files import JobFiles
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.options import Options
from prefixflow.pipeline.prompts.chat import ChatFormat
from prefixflow.pipeline.prompts.layout import Parts, lay_out, paragraphs
from prefixflow.pipeline.prompts.messages import canonical_tools, check_messages
from prefixflow.pipeline.prompts.template import Template
from prefixflow.pipeline.tables.rows import Row
from prefixflow.pipeline.tables.table import Table
from prefixflow.pipeline.tasks.outputs import TextOutput
from prefixflow.pipeline.tasks.task import Ask


class TemplatedTask:
    def __init__(self, name: str, job: Job, options: Options, table: Table, files: JobFiles) -> None:
        task = job.tasks[name]
        self.name = name
        self.output = TextOutput(name)
        self._job = job
        self._examples = task.examples
        self._tools = canonical_tools(job.tools)
        self._context = files.text(job.context, "context") if job.context else None
        self._system = None if job.system is None else Template(job.system, "system")
        self._prompt = Template(task.prompt, f"tasks.{name}.prompt")
        overrides = {"max_tokens": options.max_tokens} if options.max_tokens else {}
        self._decoding = Decoding.model_validate(job.given() | task.given() | overrides)

        # A column wins over a built-in name.
        self._template_columns = [
            table.require(variable, template.place)
            for template in filter(None, (self._system, self._prompt))
            for variable in template.names
            if variable != "date" or variable in table.names
        ]
        whole = [table.require(column, key) for key in ("document", "messages") if (column := getattr(job, key))]
        self.columns = self._template_columns + whole

    def asks(self, row: Row, chat: ChatFormat) -> Sequence[Ask]:
        job = self._job

        def safe(value: Any) -> Any:
            # A raw job's own text may spell control tokens. Its rows' text never does.
            return chat.tokenizer.escape(value) if chat.raw else value

        values = {"date": chat.date} | {column: safe(row[column]) for column in self._template_columns}
        system = self._system.render(values) if self._system else None
        parts = Parts(
            system=paragraphs(system, self._context) if self._context else system,
            examples=self._examples,
            document=safe(row.text(job.document)) if job.document else None,
            earlier=safe(check_messages(row.nested(job.messages), job.messages)) if job.messages else (),
            prompt=self._prompt.render(values),
        )
        return [Ask(chat.render(lay_out(parts, job.chosen_layout), self._tools), self._decoding)]
