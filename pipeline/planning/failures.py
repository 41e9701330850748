"""Counts failed rows by cause."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from prefixflow.pipeline.records import WITHHELD, Entry


class Failures:
    def __init__(self) -> None:
        self._rows: Counter[str] = Counter()
        self._examples: dict[str, str | None] = {}
        self._withheld: dict[str, str] = {}
        self._last_row = -1

    def add(self, entries: Iterable[Entry]) -> None:
        """Entries come in input order. A row counts once, under its first error."""
        for entry in entries:
            if entry.error_code and entry.row != self._last_row:
                self._last_row = entry.row
                self._rows[entry.error_code] += 1
                if entry.is_sensitive:
                    cause = f"{WITHHELD} The message is only in the results."
                    self._withheld.setdefault(entry.error_code, entry.blame(f"row {entry.row}", cause))
                else:
                    self._examples.setdefault(entry.error_code, entry.error)

    @property
    def rows(self) -> int:
        return self._rows.total()

    def commonest(self) -> list[dict[str, Any]]:
        examples = self._withheld | self._examples
        return [{"code": code, "rows": rows, "example": examples[code]} for code, rows in self._rows.most_common()]
