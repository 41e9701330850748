"""What a round can tell while it runs: its first answers, its failures, and how many answers are right."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import pyarrow as pa

from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.progress import glimpse
from prefixflow.pipeline.records import Answer
from prefixflow.pipeline.results.metrics import verdict
from prefixflow.pipeline.store.rounds import Round
from prefixflow.pipeline.tables.rows import cell_values
from prefixflow.pipeline.tasks.expected import expected_of
from prefixflow.pipeline.tasks.graph import TaskGraph
from prefixflow.pipeline.tasks.input import Input
from prefixflow.pipeline.tasks.privacy import Privacy
from prefixflow.pipeline.tasks.templated import TemplatedTask

_FIRST_ANSWERS, _MOST_JUDGED = 3, 20_000


class Watch:
    def __init__(self, tasks: TaskGraph, input: Input, privacy: Privacy, round_: Round) -> None:
        self._rows, self._to_show = round_.plan.rows, 0 if privacy.has_sensitive or round_.index else _FIRST_ANSWERS
        self._failed: dict[int, str] = round_.refused()
        self._causes, self._verdicts = Counter(self._failed.values()), Counter[bool | None]()
        judged = [task for task in tasks if task.expected and isinstance(task, TemplatedTask)]
        self._judged = {task.item: task for task in judged if task.name == judged[0].name}
        """The members of the first task that has `expected`."""
        self._remark = " uncalibrated" if judged and judged[0].name in tasks.calibrators else ""
        if column := judged and judged[0].expected:
            self._expected = pa.chunked_array([batch[column] for batch in input.batches()])
            self._classes = input.table.class_names(column)

    @property
    def news(self) -> str:
        """For the progress bar. Rows run in the order of their prompts, so the first are no random sample."""
        news = "".join(f"{len(self._failed):,} failed ({code}), " for code, _ in self._causes.most_common(1))
        if judged := self._verdicts.total():
            news += f"{self._verdicts[True] / judged:.0%} right so far{self._remark}, "
        return news

    def add(self, answers: Sequence[Answer]) -> None:
        for answer in answers:
            if answer.row >= self._rows or answer.is_retried:
                continue
            if answer.error_code and answer.row not in self._failed:
                self._failed[answer.row] = answer.error_code
                self._causes[answer.error_code] += 1
            if self._to_show and answer.is_final and not answer.error_code:
                self._to_show -= 1
                glimpse(f"row {answer.row}, {answer.task}{self._remark}: {(answer.text or '')[:160]}")
            task = self._judged.get(answer.item)
            if task and task.name == answer.task and answer.is_final and self._is_judged(answer):
                self._judge(task, answer)

    def _is_judged(self, answer: Answer) -> bool:
        """A spread of the rows says as much as all."""
        return answer.row % (1 + self._rows // _MOST_JUDGED) == 0

    def _judge(self, task: TemplatedTask, answer: Answer) -> None:
        [cell] = cell_values(self._expected.slice(answer.row, 1).combine_chunks())
        with suppress(RowError, ValueError):  # A note's or a cut answer's text need not be JSON.
            text = None if answer.error_code else answer.text
            if found := verdict(task.own_decoding, text, expected_of(cell, task.item), self._classes):
                self._verdicts[found.is_right] += 1
