"""Brings a job's table up to date from a finished run."""

import datetime
import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.looking.rows import Rows, answer_text
from prefixflow.pipeline.looking.stored_run import StoredRun
from prefixflow.pipeline.publishing.checks import failed_checks
from prefixflow.pipeline.publishing.database_table import PostgresTable, SqliteTable
from prefixflow.pipeline.publishing.night import Night, answer_column, compare, hashes
from prefixflow.pipeline.publishing.parquet_file import ParquetFile
from prefixflow.pipeline.publishing.target import State, Target, Update
from prefixflow.pipeline.results.columns import OWN_COLUMNS, results_schema
from prefixflow.pipeline.store.durable import TABLE_METADATA, durable
from prefixflow.pipeline.tables.ids import id_texts
from prefixflow.pipeline.tables.plain import plain_series
from prefixflow.pipeline.tables.sampling import only, without_views
from prefixflow.pipeline.tasks.corrections import corrected_answer
from prefixflow.pipeline.tasks.graph import TaskGraph
from prefixflow.pipeline.tasks.input import Input
from prefixflow.pipeline.templates.paths import locate
from prefixflow.pipeline.urls import Url

logger = logging.getLogger(__name__)

ANSWERED_ON = "answered_on"
_FAILED = "\0failed"
_SETTINGS = (
    "job",
    "model",
    "revision",
    "adapter",
    "adapter_revision",
    "model_options",
    "dtype",
    "options",
    "device",
    "workers",
)


class Publisher:
    def __init__(self, job: Job, tasks: TaskGraph, input: Input, date: datetime.date, is_private: bool) -> None:
        """`date` is the command's, even if the run began on another day. Raises `JobError`."""
        assert job.publish and job.id
        self._job, self._id, self._tasks, self._date, self._merges = (
            job,
            job.id,
            tasks,
            date,
            job.publish.mode == "merge",
        )
        self._columns = [
            name for name in results_schema(input, tasks).names if name == "status" or name not in OWN_COLUMNS
        ]
        if ANSWERED_ON in self._columns:
            raise JobError(
                f"publish: the table has a column '{ANSWERED_ON}' of its own; rename the task or kept column"
            )
        place = locate(job.publish.to, date)
        self.place = place = place if isinstance(place, Url) else job.folder / place
        self.target: Target
        if not (table := job.publish.table):
            if place in input.table.paths or (isinstance(place, Path) and _is_among(place, input.table.paths)):
                raise JobError(f"publish: {place} is also read as input; publish outside of the input's folder")
            self.target = ParquetFile(place, is_private)
        elif isinstance(place, Url):
            self.target = PostgresTable(place, table, self._columns)
        else:
            self.target = SqliteTable(place, table, [*self._columns, ANSWERED_ON], is_private)

    def check(self) -> None:
        """Raises `JobError` for a table that cannot or may not be written to."""
        with self.target.locked():
            self._read()

    def publish(self, run: StoredRun, input: Input, is_good: bool, record: Callable[[dict[str, Any]], None]) -> None:
        """Whatever it finds goes to `record`, as keys of the summary. Raises `JobError`."""
        assert run.summary
        tonight, this = self._tonight(run, input), self._identity(run)
        with self.target.locked():
            state = self._read()
            facts = state.facts if state else {}
            if facts.get("night") == this and "changes" in run.summary:
                return record(self._outcome(None))
            is_backfill = str(self._date) < facts.get("whole_on" if self._merges else "date", "")
            is_whole = not self._merges and not is_backfill and not tonight.is_empty()
            texts, cells = ({}, {}) if is_backfill else self._patches(state)
            night = compare(
                tonight.clear() if is_backfill else tonight, state.rows if state else None, self._date, is_whole, texts
            )
            failed = list(failed_checks(self._job, run.summary, night, is_trial=False))
            if (unread := run.summary["rows"] - len(tonight)) and night.counts["removed"]:
                failed.append(f"id: {unread:,} rows cannot be read, and may be among those that would be removed")
            self._write_changes(night, run)
            reasons = {
                "too many rows failed": not is_good,
                "a check failed": bool(failed),
                "the table has a later night": is_backfill,
                "the input has no rows": tonight.is_empty() and not cells,
            }
            reason = next(filter(reasons.get, reasons), None)
            record({"changes": night.counts} | self._outcome(reason or "it was interrupted", failed))
            if reason:
                return
            facts = facts | self._facts(run, facts) | {"night": this}
            schema = pa.schema(
                [*map(pq.read_schema(run.folder.results).field, self._columns), pa.field(ANSWERED_ON, pa.date32())]
            )
            schema = without_views(schema)
            rows = partial(_rows, run.folder.results, schema, night.rows)
            self.target.write(
                Update(
                    schema, rows, night.rows["key"], is_whole or state is None, cells, State(night.remembered, facts)
                )
            )
        record(self._outcome(None))

    def _read(self) -> State | None:
        if (state := self.target.read()) and state.facts["id"] != self._id:
            raise JobError(
                f"publish: the id of {self.target.name} is '{state.facts['id']}', not '{self._id}'. Another job's?"
            )
        return state

    def _outcome(self, reason: str | None, failed: list[str] | None = None) -> dict[str, Any]:
        return {
            "failed_checks": failed or [],
            "publish": {"to": self.target.name, "published": not reason, "reason": reason},
        }

    def _identity(self, run: StoredRun) -> str:
        """Of what a night would write."""
        with run.folder.results.open("rb") as file:
            return f"{hashlib.file_digest(file, 'sha256').hexdigest()} {self._date} {self._merges}"

    def _facts(self, run: StoredRun, before: dict[str, Any]) -> dict[str, Any]:
        date, summary = str(self._date), run.settings
        facts = {"id": self._id, "date": max(date, before.get("date", "")), "fingerprint": run.manifest["fingerprint"]}
        facts |= {key: summary.get(key) for key in _SETTINGS} | ({} if self._merges else {"whole_on": date})
        return facts | (
            {key: summary[key] for key in ("computed_tokens", "seconds")} if summary["computed_tokens"] else {}
        )

    def _tonight(self, run: StoredRun, input: Input) -> pl.DataFrame:
        """A row that cannot be read may have no id, and then no place in the table."""
        rows, read = Rows(run), sorted({column for task in self._tasks for column in task.columns})
        parts = [pl.DataFrame(schema={"key": pl.String, "input": pl.UInt64, "newest": pl.String})]
        for batch in input.batches():
            cells = pl.DataFrame(
                {str(at): plain_series(batch[name]).cast(pl.String) for at, name in enumerate([self._id, *read])}
            )
            contents = cells.with_columns(pl.lit("").alias("0")).to_struct().struct.json_encode()
            newest = plain_series(batch[self._job.newest]) if self._job.newest else pl.lit(None)
            part = pl.DataFrame({"key": id_texts(batch[self._id]), "input": hashes(contents)})
            parts.append(part.with_columns(newest=newest.cast(pl.String)))
        answers = {}
        for task in rows.tasks:
            failed = pl.when(pl.col("status") != "ok").then(pl.lit(_FAILED))
            answers[answer_column(task)] = hashes(rows.results.select(rows.answer(task).fill_null(failed)).to_series())
        return pl.concat(parts).with_columns(**answers).with_row_index("row").drop_nulls("key")

    def _patches(self, state: State | None) -> tuple[dict[str, dict[str, str | None]], dict[str, dict[str, Any]]]:
        """The corrections of rows that only the table has. By id: the answers that change, and the new cells."""
        corrections, texts, cells = self._tasks.corrections, defaultdict[str, Any](dict), defaultdict[str, Any](dict)
        rows = state.rows.filter(pl.col("key").is_in(corrections.absent)).to_dicts() if state else []
        corrections.warn_of_unknown(sorted(set(corrections.absent) - {row["key"] for row in rows}))
        for row in (row for row in rows if row["seen_on"] <= self._date):
            for task, text in corrections.texts[key := row["key"]].items():
                columns = self._tasks.columns[task]
                cells[key] |= zip(
                    columns.fields, columns.cells({None: corrected_answer(task, text)}, None), strict=True
                )
                shown = answer_text(pa.array([cells[key][task]], columns.fields[task]))
                if hashes([shown])[0] != row.get(answer_column(task)):
                    readers = self._tasks.readers(task) - corrections.texts[key].keys()
                    texts[key] |= {task: shown} | dict.fromkeys(readers)
                    cells[key] |= {name: None for reader in readers for name in self._tasks.columns[reader].fields}
                    cells[key][ANSWERED_ON] = self._date
        if emptied := sum(None in own.values() for own in texts.values()):
            logger.warning(
                "corrections: %d rows are not in the input, so their dependent answers are emptied.", emptied
            )
        return texts, cells

    def _write_changes(self, night: Night, run: StoredRun) -> None:
        """Each id has the type that it has in the results, if the removed ones can have it too."""
        ids = pl.Series(night.changes["key"]).to_arrow()
        with suppress(pa.ArrowException):
            typed = ids.cast(pq.read_schema(run.folder.results).field(self._id).type)
            ids = typed if id_texts(typed).equals(night.changes["key"]) else ids
        with durable(run.folder.changes) as file:
            pq.write_table(
                pa.table([ids, night.changes["change"].to_arrow()], [self._id, "change"], metadata=TABLE_METADATA), file
            )


def _rows(results: Path, schema: pa.Schema, rows: pl.DataFrame) -> Iterator[pa.RecordBatch]:
    with pq.ParquetFile(results) as file:
        done = 0
        for batch in only(
            partial(file.iter_batches, columns=schema.names[:-1]), rows["row"].to_numpy().astype(np.int64)
        ):
            yield batch.append_column(ANSWERED_ON, rows[ANSWERED_ON].slice(done, len(batch)).to_arrow()).cast(schema)
            done += len(batch)


def _is_among(file: Path, paths: list[Path | Url]) -> bool:
    return file.resolve() in {path.resolve() for path in paths if isinstance(path, Path)}
