"""The keys that say what may be reused, by whom and for how long."""

import re
from typing import Annotated, Any, Literal

import regex
from pydantic import BeforeValidator, Field, PositiveFloat, field_validator, model_validator

from prefixflow.pipeline.job.sampling import as_list
from prefixflow.pipeline.job.semantic import SemanticSettings
from prefixflow.pipeline.validation import Settings

Normalization = Literal["spacing", "unicode", "case"]
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
DURATION = re.compile(r"(\d+(?:\.\d+)?) ?(s|m|h|d|w|(?:second|minute|hour|day|week)s?)?")


def duration_seconds(value: Any) -> Any:
    """`30d` or `12 hours` as seconds; pydantic's `timedelta` refuses `12h` and `90m`. Raises `ValueError`."""
    if not isinstance(value, str):
        return value
    if not (found := DURATION.fullmatch(value.strip())):
        raise ValueError(f"expected a time such as 30d, 12h or 90m, not {value!r}")
    return float(found[1]) * _UNIT_SECONDS[(found[2] or "s")[0]]


def _all_or_some(value: Any) -> Any:
    return (["spacing", "unicode", "case"] if value else []) if isinstance(value, bool) else as_list(value)


def _defaults_or_none(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


class Sensitive(Settings):
    column: str | None = None
    """A column that marks rows."""
    patterns: Annotated[list[str], BeforeValidator(as_list)] = Field(default_factory=list)
    """`email`, `phone`, `card` or regular expressions."""

    @model_validator(mode="before")
    @classmethod
    def _column_or_patterns_alone(cls, data: Any) -> Any:
        return {"column": data} if isinstance(data, str) else {"patterns": data} if isinstance(data, list) else data

    @field_validator("patterns")
    @classmethod
    def _compile(cls, patterns: list[str]) -> list[str]:
        for pattern in patterns:
            try:
                re.compile(pattern)  # It is the stricter of the two.
                regex.compile(pattern)
            except (re.error, regex.error, OverflowError, RecursionError) as error:
                raise ValueError(f"'{pattern}' is not a regular expression: {error}") from None
        return patterns


class CachingSettings(Settings):
    tenant: str | None = None
    """A column. Rows with different values share nothing but the job's own fixed text."""
    sensitive: Sensitive | None = None
    """Rows that are never stored in the cache: a column that marks them, a list of patterns, or both."""
    cache_ttl: Annotated[PositiveFloat | None, BeforeValidator(duration_seconds)] = None
    """How long a stored result or prefix may be used, such as `30d`."""
    normalize: Annotated[list[Normalization], BeforeValidator(_all_or_some)] = Field(default_factory=list)
    """Differences that do not make a request another one: `true`, or some of `spacing`, `unicode` and `case`."""
    cache_ignore: Annotated[list[str], BeforeValidator(as_list)] = Field(default_factory=list)
    """Columns that the templates use, but that do not make a request another one."""
    semantic_cache: Annotated[SemanticSettings | None, BeforeValidator(_defaults_or_none)] = None
    """Lets a row take the answer of one that means the same, which can be wrong: `true`, or its settings."""
