"""Tries the semantic cache on a sample of a job's rows, and proposes a threshold that is shown to be safe."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl
from scipy.stats import beta

from prefixflow.pipeline.answers.labels import label_text
from prefixflow.pipeline.caches.semantic.embedder import Embedder
from prefixflow.pipeline.caches.semantic.matcher import Matcher
from prefixflow.pipeline.caches.semantic.own_model import choose_verifier
from prefixflow.pipeline.caches.semantic.subjects import Subject, Subjects
from prefixflow.pipeline.caches.semantic.trial import Example, look_back
from prefixflow.pipeline.commands.run import run_job
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.job.semantic import SemanticSettings
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.planning.builder import RequestBuilder
from prefixflow.pipeline.run.checked_job import CheckedJob, check_job, models_of
from prefixflow.pipeline.tasks.expected import expected_of

CONFIDENCE = 0.95
_Place = tuple[str, int | None, int]
"""A task, an item and a row."""
_DEFAULTS = SemanticSettings()
_THRESHOLDS = (0.8, 0.85, 0.9, 0.93, 0.96, 0.98)


@dataclass(frozen=True)
class Trial:
    threshold: float
    hits: int
    wrong: int
    bound: float
    """The share of wrong hits is at most this. The bounds of all trials hold together, at `CONFIDENCE`."""


@dataclass(frozen=True)
class TaskTrials:
    task: str
    labelled_by: str
    """`expected` or `model`."""
    rows: int
    """The distinct rows that the cache could deal with, and that have an answer."""
    trials: list[Trial]


@dataclass(frozen=True)
class Calibration:
    target: float
    tasks: list[TaskTrials]
    proposal: dict[str, Any] | None
    """The value for `semantic_cache` with the lowest threshold that meets the target in every task, if any does."""


def calibrate(
    job: Job | str | Path, target: float = 0.02, lowest: float = _DEFAULTS.threshold, **options: Any
) -> Calibration:
    """Each row is looked up among the rows before it. `options` are those of `run_job`. Raises `JobError`."""
    if not 0 < target < 1:
        raise JobError(f"--target: expected a share between 0 and 1, such as 0.02, not {target}")
    if not 0 < lowest <= 1:
        raise JobError(f"--lowest: expected a similarity above 0 and at most 1, not {lowest}")
    checked = check_job(job, Options.of(**options))
    if not checked.job.tasks:
        raise JobError("the semantic cache needs 'tasks': a finished prompt mixes a row's values with the rest")
    settings = checked.job.semantic_cache or _DEFAULTS
    backends = checked.backends()
    builder, backend = checked.builders(models_of(backends))[0], backends[checked.tasks.in_order[0].name]
    possible = Subjects(checked.tasks, builder.model, settings.embedder, checked.job.cache_ignore)
    subjects = _distinct_subjects(builder, possible)
    if not subjects:
        raise JobError("no row can use the semantic cache: it skips sampled, sensitive, failing and overlong rows")
    matcher = Matcher(Embedder(settings.embedder), choose_verifier(settings.verifier, builder, backend.answer_alone))
    answers = dict(_answers(checked, subjects, options))
    thresholds = [lowest, *(threshold for threshold in _THRESHOLDS if threshold > lowest)]
    choices = [settings.model_copy(update={"threshold": threshold}) for threshold in thresholds]
    tasks = [
        TaskTrials(task.name, "expected" if task.expected else "model", *_try(matcher, own, answers, choices))
        for task in {task.name: task for task in checked.tasks}.values()
        if (own := [subject for subject in subjects if subject.request.task == task.name])
    ]
    safe = (t for at, t in enumerate(thresholds) if all(task.trials[at].bound <= target for task in tasks))
    best = next(safe, None)
    proposal = None if best is None else settings.model_dump(exclude_defaults=True) | {"threshold": best}
    return Calibration(target, tasks, proposal)


def upper_bound(wrong: int, hits: int, risk: float) -> float:
    """Clopper and Pearson's, on one side."""
    return 1.0 if wrong == hits else float(beta.ppf(1 - risk, wrong + 1, hits - wrong))


def _distinct_subjects(builder: RequestBuilder, subjects: Subjects) -> list[Subject]:
    """A repeated row is left out: the exact cache answers it, and it would count as a right hit."""
    drafts = {draft.origin.order: draft for draft in builder.drafts()}
    distinct: dict[object, Subject] = {}
    for subject in subjects.among(builder.encoder.requests(drafts.values()), drafts):
        subject.request.prompt = b""  # Many copies of a long prefix would fill the memory.
        distinct.setdefault((subject.request.task, subject.scope, subject.cells), subject)
    return list(distinct.values())


def _answers(checked: CheckedJob, subjects: list[Subject], options: Mapping[str, Any]) -> Iterator[tuple[_Place, str]]:
    expected = {task.name for task in checked.tasks if task.expected}
    rows = sorted({subject.request.row for subject in subjects})
    table = checked.input.select(rows)
    for task in (task for task in checked.tasks if task.expected):
        for row, cell in zip(rows, table[task.expected or ""].to_pylist(), strict=True):
            if (value := expected_of(cell, task.item)) is not None:
                yield (task.name, task.item, row), label_text(value)
    if any(subject.request.task not in expected for subject in subjects):
        with TemporaryDirectory(prefix="prefixflow-") as folder:
            ledger = run_job(checked.job.model_copy(update={"semantic_cache": None}), folder, **options).ledger
        good = ledger.filter(pl.col("error_code").is_null(), stage="answer")
        for task, item, row, text in good.select("task", "item", "row", "text").rows():
            if task not in expected:
                yield (task, item, row), text


def _try(
    matcher: Matcher, subjects: list[Subject], answers: Mapping[_Place, str], choices: list[SemanticSettings]
) -> tuple[int, list[Trial]]:
    scopes: defaultdict[str, list[Example]] = defaultdict(list)
    for request, scope, cells, _ in subjects:
        if (answer := answers.get((request.task, request.item, request.row))) is not None:
            scopes[scope].append(Example(cells, answer))
    count, are_labels = choices[0].neighbors, subjects[0].has_labels
    queries = [query for rows in scopes.values() for query in look_back(rows, matcher.embedder, count, are_labels)]
    asked = [(row, rows) for rows in scopes.values() for row in rows]
    trials = []
    for settings in choices:
        matches = zip(matcher.matches(queries, settings), asked, strict=True)
        wrong = [rows[match.number].answer != row.answer for match, (row, rows) in matches if match]
        bound = upper_bound(sum(wrong), len(wrong), (1 - CONFIDENCE) / len(choices))
        trials.append(Trial(settings.threshold, len(wrong), sum(wrong), bound))
    return len(asked), trials
