"""Fits each calibration once its task's scores are all stored. It then holds for the rest of the run."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pyarrow.compute as pc

from prefixflow.pipeline.models.model import Model
from prefixflow.pipeline.records import Answer, from_batches
from prefixflow.pipeline.store.answer_files import answer_batches
from prefixflow.pipeline.store.durable import durable, read_json
from prefixflow.pipeline.store.rounds import Round
from prefixflow.pipeline.tasks.calibrator import VERSION, Calibration
from prefixflow.pipeline.tasks.graph import TaskGraph


def fit_calibrations(tasks: TaskGraph, models: Mapping[str, Model], rounds: Sequence[Round], file: Path) -> None:
    """After each complete round. `file` keeps them, so that rows which are tried again change no other row's label."""
    first, stored = rounds[0].plan.rows, (read_json(file) or {}).get("tasks", {}) if tasks.calibrators else {}
    for name, calibrator in tasks.calibrators.items():
        first, start = first + len(calibrator.known), first
        if calibrator.calibration or not rounds[0].plan.rows:
            continue
        if name in stored:
            calibrator.adopt(Calibration.model_validate(stored[name]))
        elif all(answer.is_final and not answer.is_waiting for answer in _answers(name, rounds[-1:])):
            final, model = (each for each in _answers(name, rounds) if each.is_final), models[name].lasting_name
            if calibrator.known:
                own = {each.row - start: each for each in final if start <= each.row < first and not each.is_waiting}
                calibrator.adopt(calibrator.fit_known(own, model))
            else:
                scores = (each.scores for each in final if each.scores and each.row < rounds[0].plan.rows)
                calibrator.adopt(calibrator.fit_balanced(scores, model))
            write_calibrations(tasks, file)


def write_calibrations(tasks: TaskGraph, file: Path) -> None:
    if own := {name: each.calibration.model_dump() for name, each in tasks.calibrators.items() if each.calibration}:
        with durable(file) as written:
            written.write(json.dumps({"format_version": VERSION, "tasks": own}, indent=1).encode())


def _answers(task: str, rounds: Sequence[Round]) -> Iterator[Answer]:
    batches = (batch for round_ in rounds for file in round_.answer_files for batch in answer_batches(file))
    return from_batches(Answer, (batch.filter(pc.field("task") == task) for batch in batches))
