"""A job's tasks as they run: once for each item, and each after those whose answers it uses."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from operator import attrgetter
from typing import Any, Self, TypeVar

from more_itertools import constrained_batches

from prefixflow.pipeline import limits
from prefixflow.pipeline.answers.validators import Validator
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.job.files import JobFiles
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.job.server import LOCAL, Server
from prefixflow.pipeline.job.spec import Job, Layout
from prefixflow.pipeline.job.task import ESCALATED
from prefixflow.pipeline.records import Answer
from prefixflow.pipeline.tables.names import template_name
from prefixflow.pipeline.tables.rows import HELD_BYTES, Row
from prefixflow.pipeline.tables.table import Table
from prefixflow.pipeline.tasks.batch_file.task import BatchFileTask, is_batch_file
from prefixflow.pipeline.tasks.calibrator import Calibrator
from prefixflow.pipeline.tasks.corrections import Corrections
from prefixflow.pipeline.tasks.fitting.questions import may_find_nothing
from prefixflow.pipeline.tasks.items import Item, ItemColumn, read_items
from prefixflow.pipeline.tasks.kinds import Kind, kind_of
from prefixflow.pipeline.tasks.outputs import Columns, CorrectedOutput, EscalatedOutput, LookupOutput, PlainColumns
from prefixflow.pipeline.tasks.references import Reference
from prefixflow.pipeline.tasks.request_table import RequestTableTask
from prefixflow.pipeline.tasks.sources import SourcedOutput
from prefixflow.pipeline.tasks.task import RowTask
from prefixflow.pipeline.tasks.templated import Surroundings, TemplatedTask
from prefixflow.pipeline.templates.template import Template

Member = tuple[str, int | None]
"""A task's name and, with `for_each`, one of its items."""
_Task = TypeVar("_Task", bound=RowTask)
_PREPARED_ROWS = 512


@dataclass(frozen=True)
class TaskGraph:
    in_order: Sequence[RowTask]
    columns: Mapping[str, Columns]
    """By task, in the job's order."""
    sourced: Sequence[str] = ()
    """The tasks with `sources`."""
    calibrators: Mapping[str, Calibrator] = field(default_factory=dict)
    corrections: Corrections = field(default_factory=Corrections)

    def __iter__(self) -> Iterator[RowTask]:
        return iter(self.in_order)

    @cached_property
    def needed(self) -> set[str]:
        """The tasks whose answers others read."""
        return {reference.task for task in self for reference in task.references.values()}

    @property
    def names(self) -> list[str]:
        """In the job's order, and then those under which tasks escalate."""
        return [*self.columns, *(task.name for task in self if task.escalates)]

    @property
    def known_rows(self) -> list[Row]:
        """They run behind the input's rows."""
        return [row for each in self.calibrators.values() for row, _ in each.known]

    def readers(self, task: str) -> set[str]:
        """The tasks that need its answer, directly or not."""
        return {
            name
            for name in self.columns
            if name != task and any(each.name == task for each in _leading_to(name, self.in_order))
        }

    def of_row(self, row: Row) -> Sequence[RowTask]:
        return self._for_calibration[row.calibrates] if row.calibrates else self.in_order

    def prepared(self, rows: Iterable[Row]) -> Iterator[Row]:
        if not any(isinstance(task, TemplatedTask) and task.pool for task in self):
            yield from rows
            return
        for some in constrained_batches(rows, HELD_BYTES, _PREPARED_ROWS, attrgetter("size"), strict=False):
            for task in self:
                task.prepare(some)
            yield from some

    def calibrated(self, answer: Answer, row: Row) -> Answer:
        """Its task's calibration, if it has one, must be fitted."""
        calibrator = self.calibrators.get(answer.task)
        return calibrator.calibrated(answer, row) if calibrator and answer.scores else answer

    @cached_property
    def _for_calibration(self) -> dict[str, list[RowTask]]:
        return {name: _leading_to(name, self.in_order) for name in self.calibrators}

    @property
    def uses_date(self) -> bool:
        return any(task.uses_date for task in self)

    def with_layout(self, layout: Layout) -> Self:
        return replace(self, in_order=[t.with_layout(layout) if isinstance(t, TemplatedTask) else t for t in self])

    def by_member(self, answers: Iterable[Answer]) -> dict[Member, list[Answer]]:
        """A batch file's line has items too, but is one task."""
        groups: dict[Member, list[Answer]] = {}
        for answer in answers:
            groups.setdefault((answer.task, answer.item if answer.task in self._looped else None), []).append(answer)
        return groups

    def validated(self, answers: list[Answer]) -> list[Answer]:
        """Stored answers as the pydantic classes of their tasks leave them."""
        if not self._validators:
            return answers
        return [own(each) if (own := self._validators.get((each.task, each.item))) else each for each in answers]

    @cached_property
    def _looped(self) -> set[str]:
        return {task.name for task in self if task.item is not None}

    @cached_property
    def _validators(self) -> dict[Member, Validator]:
        return {(t.name, t.item): t.validator for t in self if t.validator}


@dataclass(frozen=True)
class _Declared:
    """What is known of a task before its templates are read."""

    items: Sequence[Item]
    kinds: Sequence[Kind]
    """One for each item, or one in all."""
    columns: Columns
    sampling: Mapping[str, Any]


def tasks_of(job: Job, options: Options, table: Table, files: JobFiles) -> TaskGraph:
    """Raises `JobError`."""
    if not job.tasks:
        only = (BatchFileTask if is_batch_file(job, table) else RequestTableTask)(job, options, table)
        return TaskGraph([only], {only.name: PlainColumns(only.output)})
    if len(job.tasks) > limits.TASKS:
        raise JobError(f"there are {len(job.tasks):,} tasks, but the limit is {limits.TASKS:,}; use 'for_each'")
    declared = {name: _declare(name, job, options, table, files) for name in job.tasks}
    results = {template_name(each.column): each for name, own in declared.items() for each in _results(name, own)}
    members = {name: _members(name, own, Surroundings(job, table, files, results)) for name, own in declared.items()}
    needs = {name: [each.task for each in own[0].references.values()] for name, own in members.items()}
    in_order = [member for name in _ordered(needs) for member in members[name]]
    calibrators = {}
    for name, task in job.tasks.items():
        if task.calibration is not None:
            calibrators[name] = Calibrator(_leading_to(name, in_order), job, files, options.raw)
    sourced = [name for name, task in job.tasks.items() if task.sources]
    corrections = Corrections.read(
        job, {name: own.kinds[0] for name, own in declared.items() if not own.items}, table, files
    )
    return TaskGraph(in_order, {name: own.columns for name, own in declared.items()}, sourced, calibrators, corrections)


def _declare(name: str, job: Job, options: Options, table: Table, files: JobFiles) -> _Declared:
    task, fitting, place = job.tasks[name], job.fitting(name), f"tasks.{name}"
    sampling = job.given() | task.given() | options.sampling_overrides
    items = [] if task.for_each is None else read_items(task.for_each, f"{place}.for_each", files)
    thinking = job.thinking if task.thinking is None else task.thinking
    known: dict[str, Kind] = {}
    kinds = []
    for index, item in enumerate(items or [Item(None)]):
        if (key := repr((item.labels, item.schema))) not in known:
            own = item.applied_to(task)
            kind = kind_of(name, own, sampling, files, place if own is task else f"{place}.for_each.{index}")
            known[key] = replace(kind, decoding=kind.decoding.with_thinking(thinking, sampling))
        kinds.append(known[key])
    if (task.scores or task.multiple or task.examples_per_label) and not any(kind.labels for kind in kinds):
        raise JobError(f"{place}: 'scores', 'multiple' and 'examples_per_label' need 'labels', here or in an item")
    is_lookup = any(may_find_nothing(fitting, task.prompt, kind.decoding) for kind in known.values())
    outputs = [LookupOutput(name, kind.output) if is_lookup else kind.output for kind in kinds]
    if task.escalate:
        outputs = [EscalatedOutput(name, outputs[0], task.model or options.model or job.model, task.escalate.model)]
    if task.sources:
        text, pairs = _sourced_column(name, job, table), zip(outputs, kinds, strict=True)
        outputs = [own if kind.labels else SourcedOutput(name, own, kind.decoding, text) for own, kind in pairs]
    if job.corrections and not items:
        outputs = [CorrectedOutput(name, outputs[0], kinds[0].output)]
    return _Declared(items, kinds, ItemColumn(name, items, outputs) if items else PlainColumns(outputs[0]), sampling)


def _leading_to(name: str, in_order: Sequence[_Task]) -> list[_Task]:
    """The task, without its escalation, and those whose answers it needs."""
    needed, found = {name}, list[_Task]()
    for task in reversed(in_order):
        if task.name in needed:
            found.insert(0, task)
            needed |= {each.task + ending for each in task.references.values() for ending in ("", ESCALATED)}
    return found


def _sourced_column(name: str, job: Job, table: Table) -> str:
    placed = [each for each in Template(job.tasks[name].prompt, f"tasks.{name}.prompt").names if each in table]
    if not job.document and len(placed) != 1:
        raise JobError(f"tasks.{name}: 'sources' needs 'document', the column in which to find the values")
    return job.document or placed[0]


def _results(name: str, declared: _Declared) -> Iterator[Reference]:
    labels = () if declared.items else declared.kinds[0].decoding.labels or ()
    for column, kind in declared.columns.fields.items():
        yield Reference(name, column, kind, labels if column == name else ())


def _members(name: str, declared: _Declared, around: Surroundings) -> list[TemplatedTask]:
    distinct = {id(kind): kind for kind in declared.kinds}
    tasks = {key: TemplatedTask(name, kind, declared.sampling, around) for key, kind in distinct.items()}
    if not declared.items:
        [task], second = tasks.values(), around.job.tasks[name].escalate
        return [task, task.escalated(second.below, second.server in (None, Server(url=(LOCAL,))))] if second else [task]
    is_repeated = len(distinct) < len(declared.items) and not declared.sampling.get("temperature")
    if is_repeated and not any(task.uses_item for task in tasks.values()):
        raise JobError(
            f"task '{name}' has 'for_each', but its prompt does not use the item, so the items would get the same "
            "answer. Place {{ item }}, or one of its columns as in {{ item.question }}."
        )
    pairs = zip(declared.kinds, declared.items, strict=True)
    return [tasks[id(kind)].for_item(index, item.value) for index, (kind, item) in enumerate(pairs)]


def _ordered(needs: Mapping[str, Sequence[str]]) -> list[str]:
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        chain = ", which needs ".join(f"'{name}'" for name in reversed(error.args[1]))
        raise JobError(f"the tasks use each other's answers in a circle, so none can start: {chain}") from None
    lengths: dict[str, int] = {}
    for name in order:
        lengths[name] = 1 + max((lengths[other] for other in needs[name]), default=0)
        if lengths[name] > limits.CHAIN:
            raise JobError(
                f"task '{name}' ends a chain of more than the limit of {limits.CHAIN} tasks, each reading the one "
                "before; run the rest as a second job, on the results of the first"
            )
    return order
