"""The rows of a query, from SQLite or PostgreSQL. They are read once, into a file, so that every pass sees the same."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from prefixflow.pipeline.errors import JobError, MissingFileError
from prefixflow.pipeline.progress import counting
from prefixflow.pipeline.tables.arrow import IpcSource
from prefixflow.pipeline.tables.formats import READERS, ending
from prefixflow.pipeline.tables.names import by_template_name
from prefixflow.pipeline.tables.records import Record, RecordSource
from prefixflow.pipeline.tables.source import Source
from prefixflow.pipeline.templates.untyped import untyped_field
from prefixflow.pipeline.urls import Url

_MISREAD = {b"money": "numeric", b"interval": "text"}
"""Types whose Arrow form would not print as their value, and what to cast them to."""


def may_be_database(input: object) -> bool:
    if url := Url.parse(input):
        return url.is_database
    return isinstance(input, str | Path) and ending(Path(input)) not in READERS


def read_query(database: Path | Url, query: str, copy: Path) -> Source:
    """Raises `JobError`."""
    if isinstance(database, Path):
        return _from_sqlite(database, query, copy)
    if not database.is_database:
        raise JobError(f"'query' reads a local SQLite file or a postgresql:// URL, not {database}")
    with postgres(database, "query") as cursor:
        cursor.execute("SET TRANSACTION READ ONLY")
        cursor.execute(query.strip().removesuffix(";") + "\n")  # The driver wraps it, even behind a last comment.
        reader = cursor.fetch_record_batch()
        schema = pa.schema(map(_plain_field, reader.schema))
        with pa.ipc.new_stream(str(copy), schema) as writer:
            for batch in counting(reader, "Querying", "batches"):
                writer.write_batch(batch.cast(schema))
    return IpcSource(copy)


@contextmanager
def postgres(url: Url, verb: str) -> Iterator[Any]:
    """A cursor in a transaction, which is rolled back unless it is committed. Raises `JobError`."""
    try:
        from adbc_driver_postgresql import dbapi
    except ImportError:
        raise JobError("PostgreSQL needs an extra: pip install 'prefixflow[postgres]'") from None
    try:
        with dbapi.connect(url.in_full) as connection, connection.cursor() as cursor:
            yield cursor
    except (dbapi.Error, OSError, pa.ArrowException) as error:
        cause = " ".join(url.cause(error).partition("Query was:")[0].split())
        raise JobError(f"cannot {verb} {url}: {cause}") from None


def _plain_field(field: "pa.Field[Any]") -> "pa.Field[Any]":
    """A decimal comes as text, since each row may have its own scale."""
    kind = (field.metadata or {}).get(b"POSTGRESQL:type", b"")
    if kind == b"numeric":
        return untyped_field(field.name)
    if kind in _MISREAD or "arrow.opaque" in str(field.type):
        cast = f"{field.name}::{_MISREAD.get(kind, 'text')}"
        raise JobError(f"query: the column '{field.name}' is of type {kind.decode()}; select it as {cast}")
    return pa.field(field.name, field.type)


def _from_sqlite(file: Path, query: str, copy: Path) -> Source:
    """Any cell may have any type, as in JSON."""
    if not file.is_file():
        raise MissingFileError(f"cannot query {file}: it is no file")
    try:
        with closing(sqlite3.connect(f"{file.absolute().as_uri()}?mode=ro", uri=True)) as connection:
            connection.text_factory = _as_text
            if not (cursor := connection.execute(query)).description:
                raise JobError("query: it must give rows, as SELECT does")
            names = list(by_template_name([column[0] for column in cursor.description], "the query").values())
            with copy.open("w") as lines:
                lines.writelines(
                    json.dumps(row, default=_as_text) + "\n" for row in counting(cursor, "Querying", "rows")
                )
    except sqlite3.Error as error:
        raise JobError(f"cannot query {file}: {error}") from None

    def records() -> Iterator[Record]:
        with copy.open() as lines:
            yield from (Record(None, len(line), dict(zip(names, json.loads(line), strict=True))) for line in lines)

    return RecordSource(records, None if copy.stat().st_size else pa.schema(dict.fromkeys(names, pa.null())))


def _as_text(cell: bytes) -> str:
    """Bytes that are no text fail their row, if it reads them."""
    return cell.decode(errors="surrogateescape")
