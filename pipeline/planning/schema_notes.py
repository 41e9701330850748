"""What a user should know of the schemas that a round's requests have."""

from contextlib import suppress
from typing import Any

from prefixflow.pipeline.answers.grammar import relaxed
from prefixflow.pipeline.answers.slips import slips
from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.planning.drafts import Draft
from prefixflow.pipeline.tasks.prompt import Prompt
from prefixflow.pipeline.tasks.task import StandaloneTask

_MOST_SCHEMAS, _MOST_SLIPS = 1000, 20
"""Each row of a table may have its own."""


class SchemaNotes:
    def __init__(self) -> None:
        self._seen: set[tuple[str, int]] = set()
        self._gaps: dict[tuple[str, str, str], None] = {}
        self._slips: dict[str, None] = {}

    def add(self, draft: Draft) -> None:
        origin, task, row, prompt, *_ = draft
        if isinstance(prompt, RowError) or (origin.is_sensitive and isinstance(task, StandaloneTask)):
            return
        with suppress(RowError):
            decoding = prompt.decoding if isinstance(prompt, Prompt) and origin.is_final else task.decoding(row)
            if not (schema := decoding.json_schema) or decoding.is_label_list or len(self._seen) == _MOST_SCHEMAS:
                return
            if (key := (task.name, hash(decoding.stored))) not in self._seen:
                self._seen.add(key)
                self._gaps |= {(task.name, *gap): None for gap in relaxed(schema).gaps}
                self._slips |= {f"The schema of task '{task.name}', at {slip}": None for slip in slips(schema)}

    def only_validated(self) -> list[dict[str, Any]]:
        return [{"task": task, "at": at, "keyword": keyword} for task, at, keyword in self._gaps if keyword != "format"]

    def unknown_formats(self) -> list[dict[str, Any]]:
        return [{"task": task, "at": at} for task, at, keyword in self._gaps if keyword == "format"]

    def slips(self) -> list[str]:
        return list(self._slips)[:_MOST_SLIPS]
