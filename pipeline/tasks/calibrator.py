"""A task's `calibration`: its known rows, and its correction once that is fitted or read."""

import hashlib
import heapq
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from more_itertools import chunked
from pydantic import ValidationError

from prefixflow.pipeline.answers.calibration import Correction, Floats, Trial, centered_logs, fit
from prefixflow.pipeline.errors import JobError, RowError
from prefixflow.pipeline.job.files import JobFiles
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.job.task import BALANCED, Task
from prefixflow.pipeline.records import Answer, Scores
from prefixflow.pipeline.tables.rows import Row, read_rows
from prefixflow.pipeline.tasks.expected import plain_text, read_expected
from prefixflow.pipeline.tasks.privacy import MARK
from prefixflow.pipeline.tasks.templated import TemplatedTask
from prefixflow.pipeline.templates.template import to_json
from prefixflow.pipeline.validation import Settings, explain

logger = logging.getLogger(__name__)

VERSION = 1
"""Of `calibration.json`, which other jobs read."""
LEAST_ROWS = 10


class Calibration(Settings):
    """One task's part of `calibration.json`."""

    labels: tuple[str, ...]
    model: str
    prompt: str
    """A hash of the task's own text."""
    rows: int
    correction: Correction
    trials: list[Trial] = []  # noqa: RUF012
    known: list[str] = []  # noqa: RUF012
    """A short hash of each known row that is not sensitive, so that it is never scored."""


class Calibrator:
    def __init__(self, chain: Sequence[TemplatedTask], job: Job, files: JobFiles, is_raw: bool) -> None:
        """`chain` ends with the task, behind those whose answers it needs. Raises `JobError`."""
        task, texts = chain[-1], to_json([each.own_text(is_raw) for each in chain])
        self._wording = hashlib.sha256(texts.encode()).hexdigest()[:16]
        columns = list(dict.fromkeys(column for each in chain for column in each.columns))
        self._task, self._labels, self._place = task, task.own_decoding.labels or (), f"tasks.{task.name}.calibration"
        self._columns, keys = columns, job.task(task.name)
        self.known: list[tuple[Row, int]] = []
        """The rows to fit on, each with the number of its label."""
        self.calibration: Calibration | None = None
        self._hashes: set[str] = set()
        if keys.has_known_rows:
            self._read_known(keys, job, files)
        elif keys.calibration != BALANCED:
            self.adopt(self._own_part(files.data(str(keys.calibration), self._place)))

    def adopt(self, calibration: Calibration) -> None:
        self.calibration = calibration
        self._hashes.update(calibration.known)

    def check(self, model: str) -> None:
        """Raises `JobError` if a calibration that was read is of other scores than this job's."""
        if saved := self.calibration:
            same = {"labels": saved.labels == self._labels, "prompt or examples": saved.prompt == self._wording}
            for name in (name for name, is_same in (same | {"model": saved.model == model}).items() if not is_same):
                raise JobError(f"{self._place}: it was fitted before the {name} changed. Fit it again, on known rows.")

    def is_known(self, row: Row) -> bool:
        return bool(self._hashes) and self._hash(row) in self._hashes

    def fit_known(self, answers: Mapping[int, Answer], model: str) -> Calibration:
        """`answers` are by place among the `known` rows. Raises `JobError` if too few have scores."""
        scored = {at: answer for at, answer in sorted(answers.items()) if answer.scores}
        if lost := len(self.known) - len(scored):
            cause = next((a.error for a in answers.values() if a.error and not a.is_sensitive), "the task did not run")
            fault = f"{self._place}: {lost:,} of the {len(self.known):,} known rows got no label ({cause})"
            if len(scored) < LEAST_ROWS:
                raise JobError(fault)
            logger.warning("%s", fault)
        rows, right = zip(*(self.known[at] for at in scored), strict=True)
        logs = self._logs([answer.scores or [] for answer in scored.values()])
        correction, trials = fit(logs, self._task.votes(rows), np.array(right))
        known = [self._hash(row) for row, answer in zip(rows, scored.values(), strict=True) if not answer.is_sensitive]
        return self._made(model, len(rows), correction, trials=trials, known=sorted(set(known)))

    def fit_balanced(self, scores: Iterable[Scores], model: str) -> Calibration:
        total, rows = np.zeros(len(self._labels)), 0
        for some in chunked(scores, 1024):
            total, rows = total + self._logs(some).sum(axis=0), rows + len(some)
        if rows < LEAST_ROWS:
            logger.warning("%s: 'balanced' needs %d rows, so these labels are not corrected.", self._place, LEAST_ROWS)
        return self._made(model, rows, Correction.balanced(total / rows) if rows >= LEAST_ROWS else Correction())

    def calibrated(self, answer: Answer, row: Row) -> Answer:
        """`probability` stays the model's own, for the label that is now chosen."""
        assert self.calibration and answer.scores
        correction, raw = self.calibration.correction, dict(answer.scores)
        votes = self._task.votes([row]) if correction.vote else None
        [shares] = correction.shares(self._logs([answer.scores]), votes).tolist()
        scores = sorted(zip(self._labels, shares, strict=True), key=lambda pair: -pair[1])
        probability = (answer.probability or 0) * raw[scores[0][0]] / answer.scores[0][1]
        return replace(answer, text=scores[0][0], scores=scores, probability=probability)

    def _made(self, model: str, rows: int, correction: Correction, **more: Any) -> Calibration:
        wording = self._wording
        return Calibration(labels=self._labels, model=model, prompt=wording, rows=rows, correction=correction, **more)

    def _logs(self, rows: Sequence[Scores]) -> Floats:
        return centered_logs(np.array([[own[label] for label in self._labels] for own in map(dict, rows)]))

    def _hash(self, row: Row) -> str:
        cells = [plain_text(str(row.cells.get(column))) for column in self._columns]
        return hashlib.sha256(ascii(cells).encode()).hexdigest()[:12]

    def _own_part(self, stored: Any) -> Calibration:
        if not (isinstance(stored, dict) and isinstance(tasks := stored.get("tasks"), dict) and tasks):
            raise JobError(f"{self._place}: it is not the calibration.json of a run; name a table .jsonl")
        if stored.get("format_version") != VERSION:
            raise JobError(f"{self._place}: it has format version {stored.get('format_version')}: upgrade prefixflow")
        if self._task.name not in tasks and len(tasks) > 1:
            raise JobError(f"{self._place}: it has no task '{self._task.name}', only: {', '.join(tasks)}")
        try:
            return Calibration.model_validate(tasks.get(self._task.name) or next(iter(tasks.values())))
        except ValidationError as error:
            raise JobError(f"{self._place}: it is damaged: {explain(error)}") from None

    def _read_known(self, keys: Task, job: Job, files: JobFiles) -> None:
        """A row that the fixed examples show is left out, since the model copies its label."""
        expected, task = keys.expected or "", self._task
        needed = [*self._columns, expected, *filter(None, [job.tenant])]
        table, name = files.table(keys.calibration, self._place, needed)
        mark = (job.sensitive and job.sensitive.column) or MARK
        columns = list(dict.fromkeys([*needed, mark] if mark in table else needed))
        for row in read_rows(table.batches(columns), columns):
            try:
                row.check()
                right = read_expected(row[expected], task.own_decoding, table.class_names(expected))
            except RowError as error:
                raise JobError(f"{self._place}: {row.place} of {name}: {error}") from None
            if right and not right.is_reachable:
                raise JobError(f"{self._place}: {row.place} of {name}: its '{expected}' is none of the labels")
            with suppress(RowError):
                if right and (task.picks_examples or not task.is_example(row)):
                    own = replace(row, place=f"{row.place} of {name}", calibrates=task.name)
                    self.known.append((own, self._labels.index(right.value)))
        if keys.calibration_rows:
            self.known = heapq.nsmallest(keys.calibration_rows, self.known, key=lambda known: self._hash(known[0]))
        self._hashes.update(self._hash(row) for row, _ in self.known)
        if len(self.known) < LEAST_ROWS:
            has = f"{len(self.known)} rows with a label that are not among the examples"
            raise JobError(f"{self._place}: {name} has {has}; it needs {LEAST_ROWS}, and does well with 100")
        seen = {self._labels[number] for _, number in self.known}
        if len(seen) == 1:
            raise JobError(
                f"{self._place}: every row of {name} has the label '{seen.pop()}', so there is nothing to fit"
            )
        if missing := ", ".join(label for label in self._labels if label not in seen):
            logger.warning("%s: no known row has these labels, so they may hardly be given: %s", self._place, missing)
