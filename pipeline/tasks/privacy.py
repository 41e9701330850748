"""Whose a row is, and whether it may be stored or shown."""

import logging
from collections.abc import Iterable, Sequence
from typing import Self

import regex

from prefixflow.pipeline import limits
from prefixflow.pipeline.answers.labels import label_text
from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.job.caching import Sensitive
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.records import Answer
from prefixflow.pipeline.tables.rows import Row
from prefixflow.pipeline.tables.table import Table

logger = logging.getLogger(__name__)

_READY_PATTERNS = {
    "email": r"[\w.+-]@[\w-]+\.\w",
    "phone": r"\d(?:[ ()./-]{0,2}\d){8}|\b\d{3}[.-]\d{4}\b",
    "card": r"\d(?:[ -]?\d){12}",
}
"""They err on the side of matching, which only costs a row its place in the cache and the report."""
MARK = "sensitive"
_UNMARKED = {"", "0", "0.0", "false", "f", "no", "n"}


class Privacy:
    def __init__(self, job: Job, table: Table, in_prompts: Iterable[str], known: Iterable[Row] = ()) -> None:
        """A column named `sensitive` needs no key, and in a request table neither does `tenant`."""
        sensitive = job.sensitive or Sensitive()
        self._tenant = _column(table, job.tenant, "tenant", by_name=not job.tasks)
        self._mark = _column(table, sensitive.column, MARK, by_name=True)
        self._patterns = [regex.compile(_READY_PATTERNS.get(pattern, pattern)) for pattern in sensitive.patterns]
        self._has_given_up = False
        self.columns = [column for column in (self._tenant, self._mark) if column]
        self._mark = self._mark or next((MARK for row in known if MARK in row.cells), None)
        self._searched = {*in_prompts, *filter(None, [self._tenant])}
        """The tenant's name is stored with each answer. The id is not, and often looks like a phone number."""
        self.has_sensitive = bool(self._mark or self._patterns)
        """Whether any row can be sensitive."""
        self.is_needed = bool(self._tenant) or self.has_sensitive
        self._last: tuple[Row | None, bool] = None, False

    @classmethod
    def of_examples(cls, sensitive: Sensitive | None, table: Table, columns: Sequence[str]) -> Self:
        """Their table need not have the column of marks."""
        if sensitive and sensitive.column and sensitive.column not in table:
            sensitive = sensitive.model_copy(update={"column": None})
        return cls(Job(sensitive=sensitive), table, columns)

    def tenant(self, row: Row) -> str | None:
        """Raises `RowError`."""
        if self._tenant is None:
            return None
        if (value := row[self._tenant]) is None:
            raise RowError("null_value", f"column '{self._tenant}' is null, and every row needs a tenant")
        return label_text(value)

    def is_sensitive(self, row: Row) -> bool:
        """So is a row that cannot be read, since its mark cannot."""
        if self.has_sensitive and row is not self._last[0]:  # Each of a row's tasks asks.
            mark = row.cells.get(self._mark) if self._mark else None
            is_marked = bool(row.fault) or (mark is not None and str(mark).strip().lower() not in _UNMARKED)
            self._last = row, is_marked or self.matches([row.cells.get(column) for column in self._searched])
        return self._last[1]

    def withholds(self, answer: Answer) -> bool:
        return answer.is_sensitive or self.matches([answer.text, answer.reasoning, answer.error])

    def matches(self, value: object) -> bool:
        if not self._patterns or value is None:
            return False
        if isinstance(value, dict | list):
            return any(map(self.matches, [*value, *value.values()] if isinstance(value, dict) else value))
        text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        return self._has_given_up or any(self._is_in(pattern, text) for pattern in self._patterns)

    def _is_in(self, pattern: regex.Pattern[str], text: str) -> bool:
        """What cannot be searched may hold a match. Trying again would cost each row the whole limit."""
        seconds = limits.PATTERN_SECONDS * (1 + len(text) / 1e6)
        try:
            return bool(pattern.search(text, timeout=seconds))
        except TimeoutError:
            self._has_given_up = True
            logger.warning(
                "sensitive: the pattern '%s' took over the limit of %.0f s on one text, so every row from here on "
                "counts as sensitive. Rewrite it without a repeat or a choice inside a repeat.",
                *(pattern.pattern, seconds),
            )
            return True


def _column(table: Table, given: str | None, key: str, by_name: bool) -> str | None:
    name = given or (key if by_name and key in table else None)
    return name and table.require(name, key)
