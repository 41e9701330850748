"""A run's rows, each with its input, its answers and what was expected."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from prefixflow.pipeline.errors import JobError, RowError
from prefixflow.pipeline.looking.stored_run import StoredRun
from prefixflow.pipeline.looking.verdicts import judge
from prefixflow.pipeline.records import WITHHELD
from prefixflow.pipeline.store.fingerprint import is_of_input
from prefixflow.pipeline.tables.plain import plain_series
from prefixflow.pipeline.tables.reading import ReadingSettings
from prefixflow.pipeline.tables.sampling import Batches, only
from prefixflow.pipeline.tables.table import Table

logger = logging.getLogger(__name__)

ID, ROW = "\0id", "row"
_VERDICTS = pl.Schema({ROW: pl.Int64, "expected": pl.String, "is_right": pl.Boolean})


class Rows:
    def __init__(self, run: StoredRun) -> None:
        self.run, self.id = run, run.job.get("id")
        self.results = results = self._finished() if run.summary else run.so_far.results()
        if self.id and not run.summary:
            self.results = results.with_columns(self.inputs([self.id]).to_series(1).alias(ID))
        given = [
            name
            for name in results.columns
            if f"{name}_probability" in results.columns or isinstance(results[name].dtype, pl.List)
        ]
        self.tasks: list[str] = [
            task for task in run.job.get("tasks") or (["output"] if run.settings else given) if task in results.columns
        ]

    def task(self, name: str | None) -> list[str]:
        """That one, or all. Raises `JobError`."""
        if name is not None and name not in self.tasks:
            raise JobError(f"--task: the run has no answers of '{name}'. It has: {', '.join(self.tasks)}")
        return self.tasks if name is None else [name]

    def answer(self, task: str) -> pl.Expr:
        """As text, and with `for_each` without what stands beside each answer."""
        column, kind = pl.col(task), self.results[task].dtype
        if kind == pl.String:
            return column
        if self._keys(task).get("for_each") is not None:
            column = column.list.eval(pl.element().struct.field("answer"))
        return _as_json(column).alias(task)

    def is_json(self, task: str) -> bool:
        return any(self._keys(task).get(key) for key in ("schema", "multiple", "for_each"))

    def confidence(self, task: str) -> pl.Expr | None:
        """Of a label that has none, its probability, which is never more."""
        names = [name for name in (f"{task}_confidence", f"{task}_probability") if name in self.results.columns]
        return pl.col(names[0]) if names and self.results[names[0]].is_not_null().any() else None

    def expected_column(self, task: str) -> str | None:
        column: str | None = self._keys(task).get("expected") if "tasks" in self.run.job else "expected"
        return column

    def verdicts(self, task: str) -> pl.DataFrame:
        """For each row that expects anything: that, and whether all its answers are right, or null if not scored."""
        if self.run.summary and self.run.folder.verdicts.exists():
            own = pl.scan_parquet(self.run.folder.verdicts, glob=False).filter(task=task).drop("task")
            if self._keys(task).get("for_each") is not None:
                own = own.group_by(ROW).agg(pl.col("expected").str.join(", "), pl.col("is_right").min())
            return own.collect()
        if (column := self.expected_column(task)) not in self.input_columns:
            return pl.DataFrame(schema=_VERDICTS)
        assert column
        cells = self.inputs([column]).select(ROW, cell=pl.col(column).cast(pl.String))
        if self._keys(task).get("examples") or self._keys(task).get("calibration"):
            logger.warning("%s has stored no verdicts, so rows that served as examples are scored too.", self.run.place)
        asked = self.results.filter(pl.col(task).is_not_null() | (pl.col("status") != "ok"))
        pairs = asked.select(ROW, answer=self.answer(task)).join(cells, ROW)
        return judge(pairs, self._keys(task), self.run.settings.get("classes", {}).get(task, ()))

    @cached_property
    def input_columns(self) -> list[str]:
        return [name for name in self._input[0] if not name.startswith("\0")]

    def inputs(self, columns: Sequence[str]) -> pl.DataFrame:
        parts = list(self.input_parts(columns, self.results[ROW]))
        return pl.concat(parts) if parts else pl.DataFrame(schema={ROW: pl.Int64} | dict.fromkeys(columns, pl.String))

    def input_parts(self, columns: Sequence[str], rows: pl.Series) -> Iterator[pl.DataFrame]:
        """`rows` are in order. An input column that is named `row` becomes `row_`."""
        if not columns:
            yield rows.to_frame(ROW)
            return
        done = 0
        for batch in only(
            lambda: (each.select(list(columns)) for each in self._input[1]()), rows.to_numpy().astype(np.int64)
        ):
            cells = {name + "_" * (name == ROW): plain_series(batch[name]) for name in columns}
            yield pl.DataFrame({ROW: rows.slice(done, len(batch)), **cells})
            done += len(batch)

    def withheld(self, frame: pl.DataFrame, columns: Sequence[str]) -> pl.DataFrame:
        """With nothing of a sensitive row in those columns."""
        if (sensitive := self.run.sensitive_rows) is not None and sensitive.is_empty():
            return frame
        is_sensitive = pl.lit(True) if sensitive is None else pl.col(ROW).is_in(sensitive.implode())
        stand_ins = {name: pl.lit(WITHHELD if frame[name].dtype == pl.String else None) for name in columns}
        return frame.with_columns(
            pl.when(is_sensitive & pl.col(name).is_not_null()).then(stand_in).otherwise(pl.col(name)).alias(name)
            for name, stand_in in stand_ins.items()
        )

    def _keys(self, task: str) -> dict[str, Any]:
        keys: dict[str, Any] = self.run.job.get("tasks", {}).get(task, {})
        return keys

    def _finished(self) -> pl.DataFrame:
        with pq.ParquetFile(self.run.folder.results) as file:
            tasks = self.run.job.get("tasks", ["output"])
            wanted = [task + ending for task in tasks for ending in ("", "_confidence", "_probability")]
            names = [name for name in (ROW, *wanted, "status", "error") if name in file.schema_arrow.names]
            results = pl.DataFrame(file.read(list(dict.fromkeys(names))))
            ids = [plain_series(file.read([self.id]).column(0).combine_chunks()).alias(ID)] if self.id else []
        return results.with_columns(ids)

    @cached_property
    def _input(self) -> tuple[list[str], Batches]:
        """The run's own copy. Earlier releases kept none, so their input is read again if it is unchanged."""
        folder, settings = self.run.folder, self.run.settings
        if folder.input.exists():
            with folder.input.open("rb") as file:
                return pa.ipc.open_stream(file).schema.names, folder.input_batches
        given = self.run.job | settings.get("options", {})
        with suppress(JobError, RowError):
            reading = ReadingSettings(**{key: given[key] for key in ReadingSettings.model_fields if key in given})
            table = Table(settings.get("input", []), Path.cwd(), settings=reading)
            if is_of_input(self.run.manifest, table.digest([])) and not {"sample", "newest"} & given.keys():
                return table.names, partial(table.batches, table.names)
        if len(self.results):
            logger.warning("%s has no copy of its input, which has changed or is gone.", self.run.place)
        return [], lambda: iter(())


def answer_text(cell: "pa.Array[Any]") -> str | None:
    """What `Rows.answer` gives for one cell."""
    value = pl.Series("cell", cell)
    text: str | None = (value if value.dtype == pl.String else value.to_frame().select(_as_json(pl.col("cell")))).item()
    return text


def _as_json(column: pl.Expr) -> pl.Expr:
    text = pl.struct(a=column).struct.json_encode().str.strip_prefix('{"a":').str.strip_suffix("}")
    return pl.when(column.is_not_null()).then(text)
