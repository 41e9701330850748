"""The table in SQLite or PostgreSQL. One transaction changes its rows in place, so its views, grants and indexes stay.

The name of its primary key says that prefixflow made it. Its state is a row of the table `prefixflow_published`.
"""

import hashlib
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
from more_itertools import duplicates_everseen

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.publishing.target import State, Update, foreign
from prefixflow.pipeline.tables.databases import postgres
from prefixflow.pipeline.tables.ids import id_texts
from prefixflow.pipeline.tables.plain import plain_series
from prefixflow.pipeline.urls import Url

_STATES, _STAGE = "prefixflow_published", "prefixflow_stage"
_BUSY_SECONDS, _LONGEST_NAME = 120, 63


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class _DatabaseTable(ABC):
    _BLOB: str
    _PARAMETERS: tuple[str, str]

    def __init__(self, place: Path | Url, table: str) -> None:
        self.name, self._table, self._quoted = f"the table '{table}' of {place}", table, _quoted(table)
        self._mark = f"prefixflow_{hashlib.sha256(table.encode()).hexdigest()[:16]}"
        self._cursor: Any = None

    @abstractmethod
    def locked(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def _columns(self, table: str) -> dict[str, str]:
        """Each with its type. Empty if there is no such table."""

    @abstractmethod
    def _is_marked(self) -> bool: ...

    @abstractmethod
    def _type(self, kind: pa.DataType) -> str: ...

    @abstractmethod
    def _load(self, frame: pl.DataFrame) -> None:
        """Into the staging table."""

    @abstractmethod
    def _retype(self, column: str, kind: str, is_empty: bool) -> None: ...

    def peek(self) -> State | None:
        with self.locked():
            return self.read()

    def read(self) -> State | None:
        if not self._columns(self._table):
            return None
        if not self._is_marked():
            raise foreign(self.name)
        query = f"SELECT state FROM {_STATES} WHERE name = {self._PARAMETERS[0]}"
        if not (found := self._columns(_STATES) and self._ask(query, self._table)):
            raise JobError(f"publish: {self.name} has lost its row in {_STATES}. Bring that back, or rename the table.")
        return State.load(found[0][0], self.name)

    def write(self, update: Update) -> None:
        id, table, run = update.schema.names[0], self._quoted, self._cursor.execute
        if update.is_whole and self._columns(self._table):
            run(f"DELETE FROM {table}")
        types = self._shape(update)
        is_listed = f"{_quoted(id)} IN (SELECT {self._cast('c0', types[id])} FROM {_STAGE})"
        for batch in update.rows():
            with self._staged([id_texts(batch.column(0)), *map(plain_series, batch.columns[1:])]):
                if not update.is_whole:
                    run(f"DELETE FROM {table} WHERE {is_listed}")
                cells = (self._cast(f"c{at}", types[name]) for at, name in enumerate(batch.schema.names))
                names = ", ".join(map(_quoted, batch.schema.names))
                run(f"INSERT INTO {table} ({names}) SELECT {', '.join(cells)} FROM {_STAGE}")
        for key, patch in update.patches.items():
            values = (plain_series(pa.array([value], update.schema.field(name).type)) for name, value in patch.items())
            with self._staged([pl.Series([key]), *values]):
                sets = (
                    f"{_quoted(name)} = (SELECT {self._cast(f'c{at}', types[name])} FROM {_STAGE})"
                    for at, name in enumerate(patch, 1)
                )
                run(f"UPDATE {table} SET {', '.join(sets)} WHERE {is_listed}")
        run(f"CREATE TABLE IF NOT EXISTS {_STATES} (name text PRIMARY KEY, state {self._BLOB} NOT NULL)")
        upsert = "ON CONFLICT (name) DO UPDATE SET state = excluded.state"
        run(
            f"INSERT INTO {_STATES} VALUES ({', '.join(self._PARAMETERS)}) {upsert}", (self._table, update.state.dump())
        )
        self._cursor.connection.commit()

    def _cast(self, column: str, kind: str) -> str:
        return f"CAST({column} AS {kind})"

    def _ask(self, query: str, *parameters: object) -> list[Any]:
        self._cursor.execute(query, parameters)
        return list(self._cursor.fetchall())

    def _create(self, types: dict[str, str], id: str) -> None:
        columns = ", ".join(f"{_quoted(name)} {kind}" for name, kind in types.items())
        key = f"CONSTRAINT {self._mark} PRIMARY KEY ({_quoted(id)})"
        self._cursor.execute(f"CREATE TABLE {self._quoted} ({columns}, {key})")

    def _shape(self, update: Update) -> dict[str, str]:
        """Gives the table tonight's columns, and returns their types."""
        wanted, table = {field.name: self._type(field.type) for field in update.schema}, self._quoted
        if pa.types.is_floating(
            update.schema.field(0).type
        ):  # pandas makes such ids, which have one spelling only as text.
            wanted[update.schema.names[0]] = "text"
        if not (present := self._columns(self._table)):
            self._create(wanted, update.schema.names[0])
            return wanted
        for name, kind in wanted.items():
            if name not in present:
                self._cursor.execute(f"ALTER TABLE {table} ADD COLUMN {_quoted(name)} {kind}")
            elif present[name] != kind and update.schema.field(name).type != pa.null():
                is_widened = {present[name], kind} == {"bigint", "double precision"}
                joint = kind if update.is_whole else "double precision" if is_widened else "text"
                if joint != present[name]:
                    self._retype(name, joint, update.is_whole)
        for name in (name for name in present if name not in wanted and update.is_whole):
            self._cursor.execute(f"ALTER TABLE {table} DROP COLUMN {_quoted(name)}")
        return self._columns(self._table)

    @contextmanager
    def _staged(self, columns: Sequence[pl.Series]) -> Iterator[None]:
        self._load(pl.DataFrame({f"c{at}": column for at, column in enumerate(columns)}))
        yield
        self._cursor.execute(f"DROP TABLE {_STAGE}")


class SqliteTable(_DatabaseTable):
    _BLOB, _PARAMETERS = "blob", ("?", "?")

    def __init__(self, file: Path, table: str, columns: Sequence[str], is_private: bool) -> None:
        super().__init__(file, table)
        self._file, self._is_private = file, is_private
        for name in duplicates_everseen(columns, str.lower):
            raise JobError(
                f"publish: SQLite cannot tell the column '{name}' from another in other letter case; rename it"
            )

    def peek(self) -> State | None:
        return super().peek() if self._file.exists() else None

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            if not self._file.exists():
                self._file.parent.mkdir(parents=True, exist_ok=True)
                self._file.touch(0o600 if self._is_private else 0o666)
            with closing(sqlite3.connect(self._file, _BUSY_SECONDS, isolation_level=None)) as connection:
                self._cursor = connection.execute("BEGIN IMMEDIATE")
                yield
        except (sqlite3.Error, OSError, OverflowError) as error:
            raise JobError(f"cannot publish to {self.name}: {error}") from None

    def _columns(self, table: str) -> dict[str, str]:
        return dict(self._ask("SELECT name, lower(type) FROM pragma_table_info(?)", table))

    def _is_marked(self) -> bool:
        return bool(self._ask("SELECT 1 FROM sqlite_master WHERE name = ? AND instr(sql, ?)", self._table, self._mark))

    def _type(self, kind: pa.DataType) -> str:
        if (pa.types.is_integer(kind) and kind != pa.uint64()) or kind == pa.bool_():
            return "bigint"
        return "double precision" if pa.types.is_floating(kind) else "text"

    def _cast(self, column: str, kind: str) -> str:
        """A column converts what it can, and keeps the rest as it is."""
        return column

    def _load(self, frame: pl.DataFrame) -> None:
        self._cursor.execute(f"CREATE TEMP TABLE {_STAGE} ({', '.join(frame.columns)})")
        self._cursor.executemany(
            f"INSERT INTO {_STAGE} VALUES ({', '.join('?' * frame.width)})",
            frame.cast({pl.UInt64: pl.String}).iter_rows(),
        )

    def _retype(self, column: str, kind: str, is_empty: bool) -> None:
        """SQLite changes a type only by making the table again."""
        run, table = self._cursor.execute, self._quoted
        definitions = self._ask(
            "SELECT sql FROM sqlite_master WHERE tbl_name = ? AND sql NOT NULL AND type != 'table'", self._table
        )
        [(id,)] = self._ask("SELECT name FROM pragma_table_info(?) WHERE pk", self._table)
        types = self._columns(self._table) | {column: kind}
        run(f"CREATE TEMP TABLE {_STAGE} AS SELECT * FROM {table}")
        run(f"DROP TABLE {table}")
        self._create(types, id)
        for statement in (f"INSERT INTO {table} SELECT * FROM {_STAGE}", f"DROP TABLE {_STAGE}", *chain(*definitions)):
            run(statement)


class PostgresTable(_DatabaseTable):
    _BLOB, _PARAMETERS = "bytea", ("$1", "$2")

    def __init__(self, url: Url, table: str, columns: Iterable[str]) -> None:
        super().__init__(url, table)
        self._url = url
        for name in (name for name in (table, *columns) if len(name.encode()) > _LONGEST_NAME):
            raise JobError(f"publish: PostgreSQL would cut the name '{name}' at {_LONGEST_NAME} bytes; shorten it")

    @contextmanager
    def locked(self) -> Iterator[None]:
        with postgres(self._url, "publish to") as self._cursor:
            self._ask("SELECT 1 FROM pg_advisory_xact_lock(hashtext($1))", _STATES)
            yield

    def _columns(self, table: str) -> dict[str, str]:
        query = "SELECT attname::text, format_type(atttypid, NULL) FROM pg_attribute WHERE attrelid = to_regclass($1)"
        return dict(self._ask(f"{query} AND attnum > 0 AND NOT attisdropped", _quoted(table)))

    def _is_marked(self) -> bool:
        query = "SELECT 1 FROM pg_constraint WHERE conrelid = to_regclass($1) AND conname = $2"
        return bool(self._ask(query, self._quoted, self._mark))

    def _type(self, kind: pa.DataType) -> str:
        if isinstance(kind, pa.TimestampType):
            return f"timestamp {'with' if kind.tz else 'without'} time zone"
        kinds = {
            "numeric": pa.types.is_decimal(kind) or kind == pa.uint64(),
            "bigint": pa.types.is_integer(kind),
            "double precision": pa.types.is_floating(kind),
            "boolean": kind == pa.bool_(),
            "date": pa.types.is_date(kind),
        }
        return next(filter(kinds.get, kinds), "text")

    def _load(self, frame: pl.DataFrame) -> None:
        """PostgreSQL's text cannot hold a NUL."""
        texts = frame.select(pl.all().cast(pl.String).str.replace_all("\0", "\ufffd", literal=True))
        self._cursor.adbc_ingest(_STAGE, texts.to_arrow(), temporary=True)

    def _retype(self, column: str, kind: str, is_empty: bool) -> None:
        value = "NULL" if is_empty else f"CAST({_quoted(column)} AS {kind})"
        self._cursor.execute(f"ALTER TABLE {self._quoted} ALTER COLUMN {_quoted(column)} TYPE {kind} USING {value}")
