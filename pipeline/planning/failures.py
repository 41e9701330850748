"""Counts failed rows by cause."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from prefixflow.pipeline.records import WITHHELD, Answer


class Failures:
    def __init__(self) -> None:
        self._rows: Counter[str] = Counter()
        self._examples: dict[str, str | None] = {}
        self._withheld: dict[str, str] = {}
        self._last_row = -1

    def add(self, answers: Iterable[Answer]) -> None:
        """Answers come in input order. A row counts once, under its first error."""
        for answer in answers:
            if answer.error_code and answer.fails_its_row and answer.row != self._last_row:
                self._last_row = answer.row
                self._rows[answer.error_code] += 1
                if answer.is_sensitive:
                    cause = f"{WITHHELD} The message is only in the results."
                    self._withheld.setdefault(answer.error_code, answer.blame(f"row {answer.row}", cause))
                else:
                    self._examples.setdefault(answer.error_code, answer.error)

    @property
    def rows(self) -> int:
        return self._rows.total()

    def commonest(self) -> list[dict[str, Any]]:
        examples = self._withheld | self._examples
        return [{"code": code, "rows": rows, "example": examples[code]} for code, rows in self._rows.most_common()]
