"""People's values, which stand in place of the model's."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

import polars as pl

from prefixflow.pipeline.errors import JobError, RowError, suggestion
from prefixflow.pipeline.job.files import JobFiles
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.records import Answer
from prefixflow.pipeline.tables.ids import id_text
from prefixflow.pipeline.tables.names import template_name
from prefixflow.pipeline.tables.rows import Row, read_rows
from prefixflow.pipeline.tables.table import Table
from prefixflow.pipeline.tasks.examples import speller
from prefixflow.pipeline.tasks.expected import read_expected
from prefixflow.pipeline.tasks.kinds import Kind
from prefixflow.pipeline.tasks.outputs import CORRECTED

logger = logging.getLogger(__name__)

_NAMED = 10


@dataclass
class Corrections:
    id: str = ""
    texts: dict[str, dict[str, str]] = field(default_factory=dict)
    """By id and task: the value as the model would have written it."""
    places: dict[str, str] = field(default_factory=dict)
    """By id: what a message calls it."""
    absent: list[str] = field(default_factory=list)
    """The ids that tonight's input lacks."""

    @classmethod
    def read(cls, job: Job, kinds: Mapping[str, Kind], input: Table, files: JobFiles) -> Self:
        """`kinds` has the tasks that can be corrected. Raises `JobError`."""
        if not (job.corrections and job.id):
            return cls()
        table, name = files.open(job.corrections, "corrections")
        tasks, found = [task for task in job.tasks if task in table], cls(job.id)
        if table.names and not (job.id in table and tasks):
            raise JobError(
                f"corrections: {name} needs the column '{job.id}' and a task's; it has: {', '.join(table.names)}"
            )
        for task in (task for task in tasks if task not in kinds):
            raise JobError(f"corrections: task '{task}' has 'for_each', and a list of answers cannot be corrected")
        known = set(map(template_name, tasks))
        for column in (column for column in table.names if template_name(column) not in known and column not in input):
            logger.warning(
                "corrections: the column '%s' is no task, and is not used.%s", column, suggestion(column, kinds)
            )
        files.remember(table, "corrections", columns := [job.id, *tasks])
        is_private = bool(job.sensitive) or "sensitive" in input
        for row in read_rows(table.batches(columns), columns):
            try:
                found._add(row, {task: kinds[task] for task in tasks}, is_private)
            except (RowError, ValueError) as error:
                raise JobError(f"corrections: {row.place} of {name}: {error}") from None
        return found

    def of(self, task: str, row: Row) -> Answer | None:
        return corrected_answer(task, own[task]) if self.texts and task in (own := self.texts_of(row)) else None

    def texts_of(self, row: Row) -> dict[str, str]:
        return self.texts.get(id_text(row.cells[self.id]) or "", {}) if self.texts and not row.calibrates else {}

    def note_absent(self, ids: pl.Series, *, are_unknown: bool) -> None:
        own = pl.Series(list(self.texts), dtype=pl.String)
        absent = own.filter(~own.is_in(ids.drop_nulls().implode())).to_list()
        self.absent = [] if are_unknown else absent
        self.warn_of_unknown(absent if are_unknown else [])

    def warn_of_unknown(self, ids: Iterable[str]) -> None:
        if named := [self.places[id] for id in ids]:
            more = f" and {len(named) - _NAMED:,} more" if len(named) > _NAMED else ""
            logger.warning("corrections: no row has the id of %s%s", ", ".join(named[:_NAMED]), more)

    def _add(self, row: Row, kinds: Mapping[str, Kind], is_private: bool) -> None:
        row.check()
        for task, kind in kinds.items():
            if (cell := row[task]) is None or not str(cell).strip():
                continue
            if (id := id_text(row[self.id])) is None:
                raise ValueError(f"it has no '{self.id}'")
            self.places.setdefault(id, row.place if is_private else f"{row.place}, '{id}'")
            is_text = not kind.labels and kind.decoding.json_schema is None
            found = None if is_text else read_expected(cell, kind.decoding)
            try:
                text = speller(kind)(found.answer if found else cell if isinstance(cell, str) else id_text(cell))
            except ValueError as error:
                raise ValueError(
                    f"its '{task}' is no valid answer" if is_private else f"task '{task}' of {id!r}: {error}"
                ) from None
            if self.texts.setdefault(id, {}).setdefault(task, text) != text:
                raise ValueError(f"its '{task}' contradicts {self.places[id]}")


def corrected_answer(task: str, text: str) -> Answer:
    return Answer(order=-1, row=-1, task=task, stage=CORRECTED, text=text)
