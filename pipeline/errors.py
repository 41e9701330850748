"""The ways to fail, from the whole job down to one row."""

from collections.abc import Iterable
from difflib import get_close_matches


class JobError(ValueError):
    """The job, its input or an option is wrong."""


class MissingFileError(JobError):
    """A file that the job names is not there."""


class RunError(Exception):
    """The run could not finish. What it had finished is kept."""


class CostError(RunError):
    """The next request could pass `max_cost`. The same run with a higher cap goes on from here."""


class TransientError(RunError):
    """A failure that may pass, such as a lost worker or connection. The step that raised it can be called again."""


class RowError(Exception):
    """One row cannot be answered. The others go on."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class NullError(RowError):
    """A template cannot do without the variable `name`."""

    def __init__(self, message: str, name: str) -> None:
        super().__init__("null_value", message)
        self.name = name


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence, with a space before it, that offers the nearest known word. Empty if none is near."""
    by_folded = {name.casefold(): name for name in known}
    nearest = get_close_matches(word.casefold(), by_folded, n=1, cutoff=0.5)
    return f" Did you mean '{by_folded[nearest[0]]}'?" if nearest else ""
