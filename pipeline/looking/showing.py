"""Picks a run's rows, and puts beside each what a reader needs."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.looking.rows import ID, ROW, Rows
from prefixflow.pipeline.store.prompts import PROMPTS, read_prompts

logger = logging.getLogger(__name__)

INPUT = "\0input"


def pick_rows(
    rows: Rows,
    task: str | None,
    *,
    wrong: bool = False,
    failed: bool = False,
    below: float | None = None,
    row: int | None = None,
) -> pl.DataFrame:
    """Those that meet every condition, in any of the tasks. Raises `JobError`."""
    tasks, frame = rows.task(task), rows.results
    columns, is_wrong, is_unsure = [pl.col(ROW), *([pl.col(ID)] if rows.id else [])], [], []
    for name in tasks:
        columns.append(pl.col(name))
        if (confidence := rows.confidence(name)) is not None:
            columns.append(confidence)
            is_unsure.append(confidence < (below or 0))
        if len(verdicts := rows.verdicts(name)):
            names = {"expected": f"{name} expected", "is_right": f"{name} is right"}
            frame = frame.join(verdicts.rename(names), ROW, "left", maintain_order="left")
            columns += map(pl.col, names.values())
            is_wrong.append(~pl.col(names["is_right"]))
    if wrong and not is_wrong and len(frame):
        raise JobError("--wrong needs a task with 'expected', and an input that has that column")
    if below is not None and not (is_unsure and 0 <= below <= 1) and len(frame):
        raise JobError("--below takes a confidence from 0 to 1, and needs a task with 'labels'")
    if row is not None and row not in frame[ROW]:
        raise JobError(f"--row: the run has no answered row {row}; it has {len(frame):,}, counted from 0")
    conditions = [
        (wrong, pl.any_horizontal(False, *is_wrong)),
        (failed, pl.col("status") != "ok"),
        (below is not None, pl.any_horizontal(False, *is_unsure)),
        (row is not None, pl.col(ROW) == (row or 0)),
    ]
    return frame.filter(True, *(condition for is_asked, condition in conditions if is_asked)).select(
        *columns, "status", "error"
    )


def with_inputs(rows: Rows, picked: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """In parts. The input is one struct, and nothing of a sensitive row is left."""
    columns, done = shown_columns(rows), 0
    for part in rows.input_parts(columns, picked[ROW]) if len(picked) else ():
        own, done = picked.slice(done, len(part)), done + len(part)
        own = rows.withheld(
            own, [name for name in own.columns if name not in (ROW, "status") and own[name].dtype != pl.Boolean]
        )
        cells = rows.withheld(part, part.columns[1:]).drop(ROW)
        yield own.insert_column(1 + bool(rows.id), cells.to_struct(INPUT)) if columns else own


def shown_columns(rows: Rows) -> Sequence[str]:
    beside = {rows.id, *map(rows.expected_column, rows.tasks)}
    return [column for column in rows.input_columns if column not in beside]


def prompts_of(rows: Rows, row: int, task: str | None) -> list[dict[str, Any]]:
    if (sensitive := rows.run.sensitive_rows) is None or row in sensitive:
        return []
    if not any(rows.run.folder.work.glob(f"*/{PROMPTS}")):
        logger.warning("The run has not kept its prompts. `prefixflow plan JOB --show %d` makes them again.", row)
    return [each for each in read_prompts(rows.run.folder.work, row) if task in (None, each["task"])]
