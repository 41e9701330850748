"""What publishing asks of the place that holds the table."""

import io
import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, Self

import polars as pl
import pyarrow as pa

from prefixflow.pipeline.errors import JobError

VERSION = 1
"""Of the published table and its state."""
VERSION_KEY = "prefixflow.published_version"


class State(NamedTuple):
    """What is remembered of a table, beside it. It changes in the same step."""

    rows: pl.DataFrame
    """Each `key`, `seen_on`, `answered_on`, a hash of its `input`, and one for each task's answer."""
    facts: dict[str, Any]
    """Of the last night."""

    def dump(self) -> bytes:
        file = io.BytesIO()
        self.rows.write_parquet(file, metadata={VERSION_KEY: str(VERSION), "facts": json.dumps(self.facts)})
        return file.getvalue()

    @classmethod
    def load(cls, stored: bytes, name: str) -> Self:
        """Raises `JobError`."""
        try:
            metadata = pl.read_parquet_metadata(io.BytesIO(stored))
            check_version(metadata[VERSION_KEY], name)
            return cls(pl.read_parquet(stored), json.loads(metadata["facts"]))
        except (pl.exceptions.PolarsError, OSError, KeyError) as error:
            raise JobError(
                f"publish: what is remembered of {name} is damaged ({error}). Publish to a new table."
            ) from None


class Update(NamedTuple):
    schema: pa.Schema
    """The id comes first."""
    rows: Callable[[], Iterator[pa.RecordBatch]]
    """They take the place of those with their ids."""
    keys: pl.Series
    """Those ids, as text."""
    is_whole: bool
    """No other row stays."""
    patches: dict[str, dict[str, Any]]
    """By id: new cells for a row that stays."""
    state: State


class Target(Protocol):
    name: str
    """Without credentials."""

    def locked(self) -> AbstractContextManager[None]:
        """No other run publishes meanwhile. Raises `JobError`, as the other methods do."""

    def read(self) -> State | None:
        """None if there is no table. One that prefixflow did not make is refused."""

    def peek(self) -> State | None:
        """`read`, without `locked`. It leaves no trace."""

    def write(self, update: Update) -> None:
        """In one step, while it is locked."""


def check_version(version: str, name: str) -> None:
    if int(version) > VERSION:
        raise JobError(f"publish: {name} has format version {version}: upgrade prefixflow to write to it")


def foreign(name: str) -> JobError:
    return JobError(
        f"publish: {name} exists, and prefixflow did not make it. Move it away, or publish under another name."
    )
