"""Stops a run in which nothing works, before it wastes the night."""

from collections import Counter
from collections.abc import Iterable

from prefixflow.pipeline.errors import RunError
from prefixflow.pipeline.options import Options
from prefixflow.pipeline.records import Entry

_PATIENCE = 200
"""Failed rows, with no success among them, that make the case."""


class EarlyStop:
    def __init__(self, options: Options, rows: int) -> None:
        self._options, self._rows = options, rows
        self._first_errors: dict[int, Entry] | None = {}
        """By row. None once a request has succeeded."""

    def check(self, entries: Iterable[Entry]) -> None:
        """Takes a stored shard's entries. Raises `RunError`."""
        if self._first_errors is None:
            return
        for entry in entries:
            if not entry.error_code:
                self._first_errors = None
                return
            if entry.prompt_tokens:  # A request refused before running wastes no time.
                self._first_errors.setdefault(entry.row, entry)
        failed = list(self._first_errors.values())
        if _PATIENCE <= len(failed) < self._rows and not self._options.tolerates(len(failed), self._rows):
            [(code, rows)] = Counter(entry.error_code for entry in failed).most_common(1)
            example = next(entry.error for entry in failed if entry.error_code == code)
            raise RunError(
                f"stopped early: the first {len(failed):,} rows all failed, {rows:,} of them with {code} ({example}). "
                "Fix the cause, or pass --max-failed 100% to go on."
            )
