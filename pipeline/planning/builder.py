"""The way from a job's rows to one model's requests."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from prefixflow.pipeline.answers.thoughts import check_can_think
from prefixflow.pipeline.errors import JobError, RowError
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.models.model import Model
from prefixflow.pipeline.planning.drafts import Draft, Drafter
from prefixflow.pipeline.planning.requests import Encoder
from prefixflow.pipeline.progress import counting
from prefixflow.pipeline.records import Answer
from prefixflow.pipeline.tasks.fitting.window import Claim, Window
from prefixflow.pipeline.tasks.graph import TaskGraph
from prefixflow.pipeline.tasks.input import Input
from prefixflow.pipeline.tasks.privacy import Privacy
from prefixflow.pipeline.tasks.seeds import RowSeeds
from prefixflow.pipeline.tasks.task import RowTask


@dataclass(frozen=True)
class RequestBuilder:
    model: Model
    input: Input
    drafter: Drafter
    encoder: Encoder

    def drafts(self, history: Sequence[Iterable[Answer]] = ()) -> Iterator[Draft]:
        return self.drafter.drafts(self.input.rows(), history)


def request_builders(
    job: Job, tasks: TaskGraph, input: Input, privacy: Privacy, models: Mapping[str, Model]
) -> list[RequestBuilder]:
    """One for each of the tasks' `models`, in the order in which they are first needed. Raises `JobError`."""
    by_model: dict[Model, list[RowTask]] = {}
    for task in tasks:
        by_model.setdefault(models[task.name], []).append(task)
    windows: dict[str, Window] = {}
    builders, seeds = [], RowSeeds(input.rows, job.id, job.seed)
    for model, own in by_model.items():
        names = list(dict.fromkeys(task.name for task in own))
        if any(map(job.thinks, names)):
            check_can_think(model.chat)
        window = Window(model.chat, _window_size(job, names, model.window), partial(_claims, input, own))
        windows |= dict.fromkeys(names, window)
        encoder = Encoder(window, own, seeds, model, fences=privacy.is_needed)
        builders.append(RequestBuilder(model, input, Drafter(tasks, privacy, windows, window, model.holds_kv), encoder))
    return builders


def _claims(input: Input, tasks: Sequence[RowTask], window: Window) -> Iterator[Claim]:
    for row in counting(input.rows(), "Measuring documents", "rows"):
        for task in tasks:
            with suppress(RowError):  # Planning reports it.
                row.check()
                yield from task.claims(row, window)


def _window_size(job: Job, tasks: Sequence[str], window: int | None) -> int | None:
    if job.max_context and window and job.max_context > window:
        raise JobError(f"max_context is {job.max_context:,}, but the model's window is {window:,}")
    size = job.max_context or window
    for name in tasks if job.tasks else ():
        if size and (tokens := job.fitting(name).note_tokens) and 4 * tokens > size:
            raise JobError(
                f"task '{name}': note_tokens is {tokens:,}, but it may be a quarter of the window of {size:,} at most, "
                "so that two notes and their summary fit in one request"
            )
    return size
