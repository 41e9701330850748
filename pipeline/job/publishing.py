"""The keys that keep one table current."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, model_validator

from prefixflow.pipeline.urls import Url
from prefixflow.pipeline.validation import PathText, Settings


def _share(value: Any) -> Any:
    return float(value.strip()[:-1]) / 100 if isinstance(value, str) and value.strip().endswith("%") else value


Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_share)]


class Publish(Settings):
    to: PathText = Field(repr=False)
    """A Parquet file or its URL, a SQLite file, or a `postgresql://` URL."""
    table: Annotated[str, Field(min_length=1)] | None = None
    """The table's name, in a database."""
    mode: Literal["replace", "merge"] = "replace"
    """`replace` takes the input for the whole table. `merge` keeps the ids that it lacks."""

    @model_validator(mode="before")
    @classmethod
    def _place_alone(cls, data: Any) -> Any:
        return data if isinstance(data, dict | cls) else {"to": data}

    @model_validator(mode="after")
    def _is_a_file_or_a_table(self) -> Self:
        url = Url.parse(self.to)
        is_parquet = not (url and url.is_database) and str(url or self.to).lower().endswith((".parquet", ".pq"))
        if is_parquet == bool(self.table):
            raise ValueError("give a .parquet file alone, or a database with the name of its 'table'")
        if url and self.table and not url.is_database:
            raise ValueError("a SQLite file must be on this machine")
        return self


class Checks(Settings):
    min_rows: NonNegativeInt | None = None
    """By default 1, if the job publishes."""
    min_accuracy: Share | None = None
    """For each task with `expected`."""
    max_changed: Share | None = None
    """Of the rows whose input is as it was, the share whose answer may differ."""


class PublishingSettings(Settings):
    newest: str | None = None
    """A column of times or versions. Of rows with one id, only the latest runs."""
    corrections: PathText | None = None
    """A table of people's values, which win over the model's: the id, and a column for each corrected task."""
    publish: Publish | None = None
    """The one table that each good run brings up to date."""
    checks: Checks = Checks()
    """What a good run must meet."""
