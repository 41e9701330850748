"""Stops a run in which nothing works, before it wastes the night."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from prefixflow.pipeline.tasks.privacy import Privacy
from prefixflow.pipeline.errors import RunError
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.records import Entry

_PATIENCE = 200
"""Failed rows, with no success among them, that make the case."""


class EarlyStop:
    def __init__(self, options: Options, privacy: Privacy, rows: int) -> None:
        self._options, self._privacy, self._rows = options, privacy, rows
        self._first_errors: defaultdict[str, dict[int, Entry]] = defaultdict(dict)
        """By task and row. One task that always fails is enough to fail every row."""
        self._working: set[str] = set()

    def check(self, entries: Iterable[Entry]) -> None:
        """Takes a stored shard's entries. Raises `RunError`."""
        for entry in entries:
            if not entry.error_code:
                self._working.add(entry.task)
            elif entry.prompt_tokens and entry.task not in self._working:  # A refused request wastes no time.
                self._first_errors[entry.task].setdefault(entry.row, entry)
        for task in self._first_errors.keys() - self._working:
            self._judge(list(self._first_errors[task].values()))

    def _judge(self, failed: list[Entry]) -> None:
        if _PATIENCE <= len(failed) < self._rows and not self._options.tolerates(len(failed), self._rows):
            [(code, rows)] = Counter(entry.error_code for entry in failed).most_common(1)
            shown = (entry.error for entry in failed if entry.error_code == code and not self._privacy.withholds(entry))
            example = next(shown, "the rows are sensitive")
            raise RunError(
                f"stopped early: the first {len(failed):,} rows all failed, {rows:,} of them with {code} ({example}). "
                "Fix the cause, or pass --max-failed 100% to go on."
            )
