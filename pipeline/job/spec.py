"""A job: the keys of a job file, and the same in Python."""

import datetime
import json
import logging
import re
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveInt,
    PrivateAttr,
    ValidationError,
    field_serializer,
    field_validator,
    model_validator,
)

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.job.caching import CachingSettings
from prefixflow.pipeline.job.fitting import FittingSettings
from prefixflow.pipeline.job.publishing import PublishingSettings
from prefixflow.pipeline.job.sampling import SamplingSettings, as_list
from prefixflow.pipeline.job.server import Server
from prefixflow.pipeline.job.task import ESCALATED, FILE_KEYS, Task, stored_name
from prefixflow.pipeline.job.thinking import TEMPLATE_SWITCHES, ThinkingSettings
from prefixflow.pipeline.job.yaml_file import read_yaml
from prefixflow.pipeline.tables.names import template_name, template_names
from prefixflow.pipeline.tables.reading import ReadingSettings
from prefixflow.pipeline.urls import Url
from prefixflow.pipeline.validation import PathText, explain, user_path

logger = logging.getLogger(__name__)

Layout = Literal["task_first", "document_first"]
_NOT_TEMPLATE_VARIABLES = {"conversation", "messages", "tokenize", "tools"}


def _new_names(keep: Any) -> Any:
    """`[a, {b: c}]` as `{a: a, b: c}`."""
    if not isinstance(keep := as_list(keep), list):
        return keep
    pairs = [pair for item in keep for pair in (item.items() if isinstance(item, dict) else [(str(item), item)])]
    if len(dict(pairs)) < len(pairs):
        raise ValueError("two columns would get the same name")
    return dict(pairs)


class Job(SamplingSettings, ThinkingSettings, FittingSettings, CachingSettings, ReadingSettings, PublishingSettings):
    """Tasks to apply to each row of a table. Without `tasks`, the input is a request table.

    The keywords are the keys of a job file. `input` may also be a Polars, Arrow or pandas table. Raises `JobError`.
    """

    format_version: Literal[1] = 1
    model: PathText | None = None
    """A hub name or a folder, or the name that the server knows."""
    server: Server | None = None
    """Where the model runs, if not here."""
    revision: str | None = None
    adapter: Annotated[PathText, Field(min_length=1)] | None = None
    """A LoRA adapter for the model: a folder, `owner/name` or `owner/name@revision`."""
    model_options: dict[str, Any] = Field(default_factory=dict, repr=False)
    """For transformers: keys of the model's config, `quantization_config`, `trust_remote_code`."""
    input: Any = Field(None, repr=False)
    """A file, a folder, a glob or a list of them, or a database."""
    id: str | None = None
    """The column that names a row. It is copied to the results."""
    keep: Annotated[dict[str, str], BeforeValidator(_new_names)] = Field(default_factory=dict)
    """More columns for the results. `{new_name: column}` renames one."""
    system: str | None = None
    """The system turn, a Jinja template."""
    context: PathText | None = None
    """A file, or a folder of .txt and .md files, of fixed knowledge that ends the system turn."""
    tools: list[dict[str, Any]] = Field(default_factory=list)
    """Tool definitions, in the OpenAI format."""
    document: str | None = None
    """The column with the long text."""
    messages: str | None = None
    """A column of earlier turns."""
    long_conversations: Literal["error", "recent", "summarize"] = "error"
    layout: Layout | None = None
    max_context: PositiveInt | None = None
    """A window smaller than the model's."""
    chat_template_options: dict[str, Any] = Field(default_factory=dict)
    """Variables for the model's chat template."""
    template_date: datetime.date | Literal["run"] | None = None
    """What the chat template prints as today. By default a fixed day, unless a task uses the run's date."""
    tasks: dict[Annotated[str, Field(min_length=1)], Task] = Field(default_factory=dict)

    _file: Path | None = PrivateAttr(None)
    _store_files = field_serializer("context", mode="wrap", when_used="json")(stored_name)

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**keys)
        except ValidationError as error:
            raise JobError(explain(error)) from None

    @classmethod
    def from_file(cls, path: str | Path) -> Self:
        """A YAML job file, or the job of running a request table."""
        url = Url.parse(path)
        path = Path(url.name) if url else user_path(path)
        if path.suffix.lower() not in (".yaml", ".yml"):
            job = cls(input=url.in_full if url else str(path.absolute()))
        elif url:
            raise JobError(f"{url}: a job file must be on this machine, though the paths in it may be URLs")
        else:
            keys = read_yaml(path)
            try:
                job = cls(**keys)
            except JobError as error:
                raise JobError(f"{path}: {error}") from None
        job._file = path.absolute()
        return job

    @property
    def name(self) -> str:
        if self._file is None:
            return "job"
        if self._file.stem == "job":
            return self._file.parent.name
        return re.sub(r"\*|[-_]?\{\{.*?(\}\}|$)|^[^{]*\}\}", "", self._file.stem).lstrip("-_") or "job"

    @property
    def file_names(self) -> list[str]:
        """The files that it names, beside its input."""
        named = [name for task in self.tasks.values() for name in attrgetter(*FILE_KEYS)(task)]
        named += [each.table for task in self.tasks.values() for each in task.example_tables]
        return [name for name in (self.context, self.corrections, *named) if isinstance(name, str)]

    @property
    def folder(self) -> Path:
        """What the job's paths are relative to."""
        return self._file.parent if self._file else Path.cwd()

    def task(self, name: str) -> Task:
        """Also under the name of its escalation."""
        task = self.tasks[name.removesuffix(ESCALATED)]
        if name.endswith(ESCALATED) and task.escalate:
            return task.model_copy(update={"model": task.escalate.model, "server": task.escalate.server})
        return task

    def thinks(self, task: str) -> bool:
        own = self.task(task).thinking if self.tasks else None
        return bool(self.thinking if own is None else own)

    @property
    def chosen_layout(self) -> Layout:
        return self.layout or ("document_first" if self.shares_document else "task_first")

    @property
    def shares_document(self) -> bool:
        """Whether a row asks more than one thing of its document."""
        return bool(self.document) and (len(self.tasks) > 1 or any(task.for_each for task in self.tasks.values()))

    @property
    def plans_with_models(self) -> bool:
        """Whether planning runs an embedder or a verifier."""
        embeds = (self.fitting(name).embedder or task.nearest_examples for name, task in self.tasks.items())
        return bool(self.semantic_cache) or any(embeds)

    def fitting(self, task: str) -> FittingSettings:
        return FittingSettings(**self.fitting_given() | self.task(task).fitting_given())

    @field_validator("chat_template_options")
    @classmethod
    def _only_variables(cls, options: dict[str, Any]) -> dict[str, Any]:
        if taken := sorted(options.keys() & _NOT_TEMPLATE_VARIABLES):
            raise ValueError(f"'{taken[0]}' is set by the job itself, and cannot be given here")
        return options

    @model_validator(mode="after")
    def _thinking_is_set_once(self) -> Self:
        is_set = self.thinking is not None or any(task.thinking is not None for task in self.tasks.values())
        for name in TEMPLATE_SWITCHES:
            if is_set and name in self.chat_template_options:
                raise ValueError(f"the key 'thinking' sets '{name}', so leave that out of 'chat_template_options'")
        return self

    @model_validator(mode="after")
    def _text_is_valid(self) -> Self:
        for key, value in self.model_dump(exclude={"input", "model", "adapter", "context", "corrections"}).items():
            try:
                json.dumps(value, ensure_ascii=False, default=str).encode()
            except UnicodeEncodeError:
                raise ValueError(f"{key}: the text has a surrogate escape; write the character itself") from None
        return self

    @model_validator(mode="after")
    def _fitting_keys_fit_together(self) -> Self:
        if self.long_conversations != "error" and self.tasks and not self.messages:
            raise ValueError("'long_conversations' needs 'messages', the column of earlier turns")
        for settings in map(self.fitting, self.tasks) if self.tasks else [self]:
            choice = settings.long_documents
            if choice != "error" and not self.document and not (choice == "retrieve" and self.context):
                raise ValueError(f"'long_documents: {choice}' needs 'document', the column with the long text")
            if settings.reduce == "best" and choice == "error":
                raise ValueError("'reduce: best' needs 'long_documents: map_reduce'")
            if settings.chunk_tokens and settings.chunk_overlap * 2 > settings.chunk_tokens:
                raise ValueError("'chunk_overlap' may be at most half of 'chunk_tokens'")
        choices = {name: self.fitting(name).long_documents for name in self.tasks}
        idle = [f"tasks.{name}.{key}" for name, task in self.tasks.items() for key in task.idle_keys([choices[name]])]
        embeds = any(
            task.nearest_examples or (task.examples and task.calibration is not None) for task in self.tasks.values()
        )
        for key in self.idle_keys(choices.values()) + idle:
            if not (embeds and key.endswith("embedder")):
                logger.warning("'%s' does nothing under this choice of 'long_documents'.", key)
        return self

    @model_validator(mode="after")
    def _prompt_keys_need_tasks(self) -> Self:
        for name in (name for name in self.tasks if name.endswith(ESCALATED)):
            raise ValueError(f"the name of task '{name}' is kept for 'escalate'")
        for key in (
            "system",
            "context",
            "document",
            "messages",
            "layout",
            "cache_ignore",
            "semantic_cache",
            "corrections",
        ):
            if not self.tasks and getattr(self, key):
                raise ValueError(f"'{key}' needs 'tasks': without them the input is a table of finished prompts")
        return self

    @model_validator(mode="after")
    def _rows_have_names(self) -> Self:
        for key in ("newest", "corrections", "publish"):
            if getattr(self, key) and not self.id:
                raise ValueError(f"'{key}' needs 'id', the column that names a row")
        if self.checks.max_changed is not None and not self.publish:
            raise ValueError("checks.max_changed needs 'publish', the table to compare with")
        if self.checks.min_accuracy is not None and self.tasks and not any(t.expected for t in self.tasks.values()):
            raise ValueError("checks.min_accuracy needs a task with 'expected'")
        return self

    @model_validator(mode="after")
    def _cache_ignore_is_safe(self) -> Self:
        for key in ("document", "messages", "tenant"):
            if getattr(self, key) and template_name(getattr(self, key)) in template_names(self.cache_ignore):
                raise ValueError(f"'cache_ignore' cannot hold the {key} column, '{getattr(self, key)}'")
        return self
