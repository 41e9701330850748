"""A pydantic class as a task's `schema`."""

import hashlib
import inspect
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel


class ClassSchema(dict[str, Any]):
    """The class's JSON Schema, which remembers the class."""

    def __init__(self, of: type[BaseModel]) -> None:
        super().__init__(of.model_json_schema())
        self.of = of

    def stored(self) -> dict[str, Any]:
        """With a digest of the user's functions in the class, so that a run under other validators is another run."""
        sources = sorted(set(map(_source, _functions(self.of.__pydantic_core_schema__))))
        return self | ({"x-validators": hashlib.sha256("".join(sources).encode()).hexdigest()[:16]} if sources else {})


def _functions(part: Any) -> Iterator[Any]:
    if isinstance(part, dict | list | tuple):
        for inner in part.values() if isinstance(part, dict) else part:
            yield from _functions(inner)
    elif inspect.isroutine(part) and not (getattr(part, "__module__", None) or "").startswith("pydantic"):
        yield part


def _source(function: Any) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):  # It is built in, or was typed at a prompt.
        return str(function.__qualname__)
