"""Stops a run in which nothing works, before it wastes the night."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from prefixflow.pipeline.errors import RunError
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.records import Answer
from prefixflow.pipeline.tasks.privacy import Privacy

_PATIENCE = 200
"""Failed rows, with no success among them, that make the case."""


class EarlyStop:
    def __init__(self, options: Options, privacy: Privacy, rows: int) -> None:
        self._options, self._privacy, self._rows = options, privacy, rows
        self._first_errors: defaultdict[str, dict[int, Answer]] = defaultdict(dict)
        """By task and row. One task that always fails is enough to fail every row."""
        self._working: set[str] = set()

    def check(self, answers: Iterable[Answer]) -> None:
        """Takes a stored shard's answers. Raises `RunError`."""
        for answer in answers:
            if answer.is_retried:
                continue
            if not answer.error_code:
                self._working.add(answer.task)
            elif answer.prompt_tokens and answer.task not in self._working:  # A refused request wastes no time.
                self._first_errors[answer.task].setdefault(answer.row, answer)
        for task in self._first_errors.keys() - self._working:
            self._judge(list(self._first_errors[task].values()))

    def _judge(self, failed: list[Answer]) -> None:
        if _PATIENCE <= len(failed) < self._rows and not self._options.tolerates(len(failed), self._rows):
            [(code, rows)] = Counter(answer.error_code for answer in failed).most_common(1)
            shown = (each.error for each in failed if each.error_code == code and not self._privacy.withholds(each))
            example = next(shown, "the rows are sensitive")
            raise RunError(
                f"stopped early: the first {len(failed):,} rows all failed, {rows:,} of them with {code} ({example}). "
                "Fix the cause, or pass --max-failed 100% to go on."
            )
