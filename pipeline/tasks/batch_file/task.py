"""The one task of a batch file."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.errors import JobError, RowError
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.job.sampling import hashed_seed
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.progress import counting
from prefixflow.pipeline.tables.rows import Row, read_rows
from prefixflow.pipeline.tables.table import Table
from prefixflow.pipeline.tasks.batch_file.completions import BODY_FIELDS
from prefixflow.pipeline.tasks.batch_file.lines import body_of, read_request
from prefixflow.pipeline.tasks.batch_file.request import BatchRequest, JobSettings, unsupported
from prefixflow.pipeline.tasks.fitting.conversations import fit_conversation
from prefixflow.pipeline.tasks.fitting.window import Window
from prefixflow.pipeline.tasks.outputs import TextOutput
from prefixflow.pipeline.tasks.prompt import Program, Prompt, prompt_for
from prefixflow.pipeline.tasks.task import StandaloneTask

ID = "custom_id"
_SHOWN_MODELS = 5


def is_batch_file(job: Job, table: Table) -> bool:
    is_anthropic = ID in table and "params" in table and not any(name in table for name in ("prompt", "messages"))
    return not job.tasks and (is_anthropic or ("body" in table and (ID in table or "url" in table)))


def _body_key(table: Table) -> str:
    return "body" if "body" in table else "params"


def completed_job(job: Job, options: Options, table: Table) -> Job:
    """The job with its id and, unless it is given, the lines' model. Raises `JobError` for a repeated id."""
    if options.raw or job.tools or job.thinking:
        raise JobError(
            "a batch file's lines say what they want, so --raw, 'tools' and 'thinking' cannot be used with it"
        )
    key, has_model = _body_key(table), bool(options.model or job.model)
    columns, first_rows, models = [table.require(ID, "a batch file"), key], dict[str, int](), set[str]()
    for row in counting(read_rows(table.batches(columns, options.limit), columns), "Checking ids", "lines"):
        if (name := row.cells[ID]) is not None and (first := first_rows.setdefault(str(name), row.index)) != row.index:
            raise JobError(f"{row.place} repeats the custom_id {name!r} of row {first}; each line needs its own")
        with suppress(RowError):  # Planning reports it.
            if not (has_model or len(models) > _SHOWN_MODELS) and (model := body_of(row, key).get("model")):
                models.add(str(model))
    if len(models) > 1:
        raise JobError(f"the lines name several models ({', '.join(sorted(models))}): split the file, or pass --model")
    return job.model_copy(update={"id": job.id or ID, "model": job.model or next(iter(models), None)})


class BatchFileTask(StandaloneTask):
    def __init__(self, job: Job, options: Options, table: Table) -> None:
        super().__init__(job, options)
        self._key = _body_key(table)
        self._settings = JobSettings(self._defaults, self._overrides, job.chat_template_options)
        self.is_anthropic = self._key == "params"
        self.columns = [name for name in (ID, "method", "url", self._key, *sorted(BODY_FIELDS)) if name in table]
        self.output = TextOutput(self.name, "finish_reason")

    def request(self, row: Row) -> BatchRequest:
        return read_request(row, self._key, self._settings)

    def program(self, row: Row, window: Window) -> Program:
        request = self.request(row)
        if request.decoding.thinking and window.chat.thought_marks is None:
            raise unsupported("the line asks for thinking, but this model's chat template marks no thought")
        prompts = [Prompt(text, request.decoding, item=item, is_raw=True) for item, text in enumerate(request.prompts)]
        if not prompts:
            prompt_with = partial(prompt_for, tools=request.tools, decoding=request.decoding, chat=window.chat)
            policy = self._long_conversations
            fitted = yield from fit_conversation(request.messages, prompt_with, policy, window, keep_last=True)
            prompts = [fitted.mark(prompt_with(fitted.messages))]
        yield partial(_choices, prompts, request.choices, row.cells[ID])

    def decoding(self, row: Row) -> Decoding:
        return self.request(row).decoding


def _choices(prompts: list[Prompt], count: int, custom_id: object) -> Iterator[Prompt]:
    """A choice draws with its seed XOR its number, so seeds that are close would share samples unless spread out."""
    repeats = Counter[str]()
    for prompt in prompts:
        # The line's own seed would give the same sample again.
        if prompt.decoding.seed is None and repeats[prompt.text]:
            prompt = _reseeded(prompt, custom_id, repeats[prompt.text])
        repeats[prompt.text] += 1
        yield prompt
        if count > 1:
            later = prompt if prompt.decoding.seed is None else _reseeded(prompt, prompt.decoding.seed)
            yield from (replace(later, choice=choice) for choice in range(1, count))


def _reseeded(prompt: Prompt, *source: object) -> Prompt:
    return replace(prompt, decoding=prompt.decoding.model_copy(update={"seed": hashed_seed(source)}))
