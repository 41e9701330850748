"""What a job reads of its table."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.tables.ids import one_for_each_id, read_ids
from prefixflow.pipeline.tables.names import template_name
from prefixflow.pipeline.tables.rows import Row, read_rows
from prefixflow.pipeline.tables.sampling import Indices, only, sample_of
from prefixflow.pipeline.tables.table import Table
from prefixflow.pipeline.tasks.graph import TaskGraph
from prefixflow.pipeline.tasks.privacy import Privacy


@dataclass(frozen=True)
class Input:
    table: Table
    columns: Sequence[str]
    prompt_columns: Sequence[str]
    """Those of them that requests are made from."""
    kept: Mapping[str, str]
    """Those that go into the results, by their names there."""
    batches: Callable[[], Iterator[pa.RecordBatch]]
    known: Sequence[Row] = ()
    """Those of calibrations."""
    places: Indices | None = None
    """Each row's in the table, if not all of them run."""

    @classmethod
    def of(cls, job: Job, table: Table, tasks: TaskGraph, privacy: Privacy, options: Options) -> Self:
        """Raises `JobError`."""
        kept = {job.id: table.require(job.id, "id")} if job.id else {}
        for name, column in job.keep.items():
            if kept.setdefault(name, table.require(column, "keep")) != column:
                raise JobError(f"keep: '{name}' is already the name of the id column")
        for column in job.cache_ignore:
            table.require(column, "cache_ignore")
        read = [column for task in tasks for column in task.columns]
        prompt_columns = list(dict.fromkeys([*read, *privacy.columns, *filter(None, [job.id])]))
        expected = [task.expected for task in tasks if task.expected]
        newest = [table.require(job.newest, "newest")] if job.newest else []
        columns = list(dict.fromkeys([*prompt_columns, *expected, *kept.values(), *newest]))
        table.require_in_each_file(columns)
        whole, places = partial(table.batches, columns), None
        if job.id and (job.publish or job.newest or job.corrections):
            ids = read_ids(whole, job.id)
            tasks.corrections.note_absent(ids["key"], are_unknown=not job.publish or job.publish.mode != "merge")
            places = one_for_each_id(ids, whole, job.newest) if job.publish or job.newest else None
        if options.sample:
            places = np.arange(sum(map(len, whole()))) if places is None else places
            places = places[sample_of(len(places), options.sample)]
        places = None if places is None else places[: options.limit]
        batches = partial(whole, options.limit) if places is None else partial(only, whole, places)
        return cls(table, columns, prompt_columns, kept, batches, tasks.known_rows, places)

    @property
    def schema(self) -> pa.Schema:
        return self.table.schema_of(self.columns)

    def rows(self) -> Iterator[Row]:
        return read_rows(self.batches(), self.prompt_columns)

    def with_known(self) -> Iterator[Row]:
        """The rows, and behind them the known ones, numbered on."""
        index = -1
        for row in self.rows():
            index = row.index
            yield row
        if index >= 0:
            yield from (replace(row, index=index) for index, row in enumerate(self.known, index + 1))

    def select(self, rows: Collection[int]) -> pa.Table:
        """Some rows, as a table to run."""
        batches = only(self.batches, np.array(sorted(rows), np.int64))
        once = {template_name(column): column for column in self.columns}
        return pa.Table.from_batches(batches, self.schema).select(list(once.values()))
