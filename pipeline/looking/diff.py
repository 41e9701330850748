"""How two runs differ: in their jobs, and row by row."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import polars as pl

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.looking.rows import ID, ROW, Rows
from prefixflow.pipeline.looking.showing import shown_columns
from prefixflow.pipeline.looking.stored_run import StoredRun
from prefixflow.pipeline.prompts.messages import without_nulls
from prefixflow.pipeline.store.fingerprint import FILES, INPUT
from prefixflow.pipeline.tables.reading import ReadingSettings

BEFORE = "\0before"
_PICKS_ROWS = re.compile("|".join([INPUT, "--sample", "newest", *ReadingSettings.model_fields]))
_SETTINGS = ("model", "revision", "adapter", "adapter_revision", "model_options", "dtype")


class TaskChange(NamedTuple):
    task: str
    changed: int
    scored: int
    """Rows that both runs scored."""
    accuracy_before: float | None
    accuracy_after: float | None
    fixed: int
    broken: int
    p_value: float | None
    """Of McNemar's exact test: how often chance alone would part the fixed from the broken rows this unevenly."""


@dataclass(frozen=True)
class Diff:
    job: list[dict[str, Any]]
    """Each `key` that differs, with its value `before` and `after`."""
    tasks: list[TaskChange]
    paired: int
    only_before: int
    only_after: int
    rows: pl.DataFrame
    """For each task in which a row differs: the later run's `row`, its `name`, both answers and its `verdict`."""

    def to_dict(self) -> dict[str, Any]:
        def names(*conditions: pl.Expr) -> list[Any]:
            return self.rows.filter(*conditions).unique(ROW).sort(ROW)["name"].to_list()

        lists = {"changed": names(pl.col("is_changed"))} | {
            kind: names(pl.col("verdict") == kind) for kind in ("fixed", "broken")
        }
        counts = {name: getattr(self, name) for name in ("paired", "only_before", "only_after")}
        return {"job": self.job, "tasks": [task._asdict() for task in self.tasks], **counts, **lists}


def diff(before: Rows, after: Rows) -> Diff:
    """Raises `JobError`."""
    pairs, tasks, parts = _pairs(before, after), [], []
    if not (names := [task for task in after.tasks if task in before.tasks]):
        raise JobError(f"the runs have no answered task in common: {before.tasks} against {after.tasks}")
    for task in names:
        old = _side(before, task).rename({ROW: BEFORE, "answer": "before", "is_right": "was_right"})
        both = pairs.join(old, BEFORE).join(_side(after, task).rename({"answer": "after"}), ROW)
        if before.is_json(task) and not (before.run.summary and after.run.summary):
            both = both.with_columns(pl.col("before", "after").map_elements(_respelled, pl.String))
        was, is_right = pl.col("was_right"), pl.col("is_right")
        verdict = pl.when(~was & is_right).then(pl.lit("fixed")).when(was & ~is_right).then(pl.lit("broken"))
        both = both.with_columns(
            task=pl.lit(task), is_changed=pl.col("before").ne_missing(pl.col("after")), verdict=verdict
        )
        tasks.append(_change(task, both))
        parts.append(both.filter(pl.col("is_changed") | pl.col("verdict").is_not_null()))
    rows = after.withheld(
        pl.concat(parts).sort(ROW, maintain_order=True), ["before", "after", *["name"] * bool(after.id)]
    )
    rows = (
        before.withheld(rows.rename({ROW: "\0after", BEFORE: ROW}), ["before", "after", *["name"] * bool(after.id)])
        .drop(ROW)
        .rename({"\0after": ROW})
    )
    left = (len(side.results) - len(pairs) for side in (before, after))
    return Diff(job_changes(before.run, after.run), tasks, len(pairs), next(left), next(left), rows)


def job_changes(before: StoredRun, after: StoredRun) -> list[dict[str, Any]]:
    old, new = (run.manifest["fingerprint"] for run in (before, after))
    keys = [FILES, INPUT] if before.settings and after.settings else list(old | new)
    changes = [{"key": key, "before": None, "after": None} for key in keys if old.get(key) != new.get(key)]
    return [*(setting_changes(before.settings, after.settings) if before.settings and after.settings else ()), *changes]


def setting_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    old, new = (dict(_flat(own["job"] | {key: own.get(key) for key in _SETTINGS})) for own in (before, after))
    for flat, own in ((old, before), (new, after)):
        flat |= {f"--{name.replace('_', '-')}": str(value) for name, value in own.get("options", {}).items()}
    return (
        {"key": key, "before": old.get(key), "after": new.get(key)} for key in old | new if old.get(key) != new.get(key)
    )


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _flat(inner, f"{key}.{name}" if key else name)
    else:
        yield key, value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)


def _respelled(text: str) -> str:
    """An unfinished run has JSON as the model wrote it, and each item's as text."""

    def parsed(value: Any) -> Any:
        with suppress(ValueError):
            return json.loads(value) if isinstance(value, str) else value
        return value

    value = parsed(text)
    return json.dumps(
        without_nulls(list(map(parsed, value)) if isinstance(value, list) else value),
        sort_keys=True,
        ensure_ascii=False,
    )


def _side(rows: Rows, task: str) -> pl.DataFrame:
    return rows.results.select(ROW, answer=rows.answer(task)).join(rows.verdicts(task).drop("expected"), ROW, "left")


def _change(task: str, both: pl.DataFrame) -> TaskChange:
    from scipy.special import bdtr

    scored = both.drop_nulls(["was_right", "is_right"])
    fixed, broken = (len(both.filter(verdict=kind)) for kind in ("fixed", "broken"))
    accuracies = scored.select(pl.mean("was_right", "is_right")).row(0)
    chance = min(1.0, 2 * float(bdtr(min(fixed, broken), fixed + broken, 0.5))) if len(scored) else None
    return TaskChange(
        task, int(both["is_changed"].sum()), len(scored), accuracies[0], accuracies[1], fixed, broken, chance
    )


def _pairs(before: Rows, after: Rows) -> pl.DataFrame:
    """By id. Without one, by position if the runs had the same rows, and otherwise by their input."""
    old, new = (side.run.manifest["fingerprint"] for side in (before, after))
    name = pl.col(ID) if after.id else pl.col(ROW)
    if before.id and after.id:
        keys = [side.results.select(ROW, key=pl.col(ID).cast(pl.String)) for side in (before, after)]
    elif all(old.get(part) == new.get(part) for part in old | new if _PICKS_ROWS.search(part)):
        keys = [side.results.select(ROW, key=ROW) for side in (before, after)]
    elif columns := [column for column in shown_columns(after) if column in before.input_columns]:
        keys = [_hashed(side, columns) for side in (before, after)]
    else:
        raise JobError("the runs have other inputs and no 'id', so their rows cannot be paired")
    first, second = (
        own.with_columns(
            turn=pl.lit(0, pl.Int64) if own["key"].n_unique() == len(own) else pl.int_range(pl.len()).over("key")
        )
        for own in keys
    )
    pairs = first.rename({ROW: BEFORE}).join(second, ["key", "turn"]).select(BEFORE, ROW)
    return pairs.join(after.results.select(ROW, name=name), ROW)


def _hashed(rows: Rows, columns: list[str]) -> pl.DataFrame:
    key = pl.struct(pl.exclude(ROW).cast(pl.String)).hash()
    parts = [part.select(ROW, key=key) for part in rows.input_parts(columns, rows.results[ROW])]
    return pl.concat([pl.DataFrame(schema={ROW: pl.Int64, "key": pl.UInt64}), *parts])
