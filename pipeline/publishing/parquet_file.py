"""The table as a Parquet file, here or in an object store.

Its state lies in a hidden folder beside it. That is written first, under a new name which the new file then gives, so
the one step that puts the file in place changes both.
"""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.publishing.target import VERSION, VERSION_KEY, State, Update, check_version, foreign
from prefixflow.pipeline.store import lease
from prefixflow.pipeline.store.durable import durable
from prefixflow.pipeline.tables.ids import id_texts
from prefixflow.pipeline.urls import Url

_STATE_KEY, _STATE = "prefixflow.state", ".state"
_GROUP_ROWS, _GROUP_BYTES = 1 << 17, 64 << 20


class ParquetFile:
    def __init__(self, file: Path | Url, is_private: bool) -> None:
        self._file = file = file if isinstance(file, Url) else file.resolve()
        self._is_private, self.name, self._beside = is_private, str(file), file.parent / f".{file.name}.prefixflow"

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._reaching():
            if isinstance(self._beside, Path):
                self._beside.mkdir(0o700 if self._is_private else 0o777, parents=True, exist_ok=True)
                with FileLock(self._beside / "lock"):
                    yield
            else:
                with (
                    TemporaryDirectory(prefix=lease.SCRATCH) as scratch,
                    lease.Lease(self._beside, Path(scratch)).held(),
                ):
                    yield

    def peek(self) -> State | None:
        return self.read()

    def read(self) -> State | None:
        with self._reaching():
            if not (self._file.is_file() if isinstance(self._file, Url) else self._file.exists()):
                return None
            try:
                with self._old() as file:
                    metadata = file.schema_arrow.metadata or {}
                version, state = (metadata[key.encode()].decode() for key in (VERSION_KEY, _STATE_KEY))
            except (pa.ArrowInvalid, KeyError):
                raise foreign(self.name) from None
            check_version(version, self.name)
            if not (stored := self._beside / Path(state).name).is_file():
                raise JobError(
                    f"publish: {self.name} has lost its state in {self._beside}. Restore it, or move the table."
                )
            return State.load(stored.read_bytes(), self.name)

    def write(self, update: Update) -> None:
        state, target, beside = f"{uuid.uuid4().hex}{_STATE}", self._file, self._beside
        if isinstance(target, Path):
            assert isinstance(beside, Path)
            with durable(beside / state) as file:
                file.write(update.state.dump())
            with durable(target) as file:
                if target.exists():
                    shutil.copymode(target, file.name)
                elif self._is_private:
                    Path(file.name).chmod(0o600)
                self._write_table(file, update, state)
            for old in (old for old in beside.glob(f"*{_STATE}") if old.name != state):
                old.unlink()
            return
        assert isinstance(beside, Url)
        with TemporaryDirectory(prefix="prefixflow-") as scratch:
            with Path(scratch, "table").open("wb") as file:
                self._write_table(file, update, state)
            (beside / state).write_bytes(update.state.dump())
            # An upload that is interrupted leaves the part that was sent.
            (beside / "next").upload(Path(scratch, "table"))
        (beside / "next").move_to(target)
        for name in (name for name in beside.names() if name.endswith(_STATE) and name != state):
            with suppress(OSError):
                (beside / name).delete()

    def _write_table(self, file: BinaryIO, update: Update, state: str) -> None:
        schema = update.schema
        if not update.is_whole:
            with self._old() as old:
                schema = _joined(old.schema_arrow, schema, self.name)
        schema = schema.with_metadata({VERSION_KEY: str(VERSION), _STATE_KEY: state})
        with pq.ParquetWriter(file, schema, compression="zstd") as writer:
            group: list[pa.RecordBatch] = []
            for batch in chain(() if update.is_whole else self._staying(update, schema), update.rows()):
                group.append(_conformed(batch, schema))
                if sum(map(len, group)) >= _GROUP_ROWS or sum(each.nbytes for each in group) >= _GROUP_BYTES:
                    writer.write_table(pa.Table.from_batches(group))
                    group = []
            writer.write_table(pa.Table.from_batches(group, schema))

    def _staying(self, update: Update, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        patched = pl.Series(list(update.patches), dtype=pl.String).implode()
        with self._old() as old:
            for batch in old.iter_batches(use_threads=False):
                keys = id_texts(batch.column(0))
                is_patched = keys.is_in(patched)
                yield batch.filter((~keys.is_in(update.keys.implode()) & ~is_patched).to_arrow())
                own = _conformed(batch.filter(is_patched.to_arrow()), schema)
                rows = zip(keys.filter(is_patched), own.to_pylist(), strict=True)
                yield pa.RecordBatch.from_pylist([row | update.patches[key] for key, row in rows], schema)

    @contextmanager
    def _old(self) -> Iterator[pq.ParquetFile]:
        with self._file.open() if isinstance(self._file, Url) else self._file.open("rb") as file:
            yield pq.ParquetFile(file)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            cause = self._file.cause(error) if isinstance(self._file, Url) else error
            raise JobError(f"cannot publish to {self.name}: {cause}") from None


def _joined(old: pa.Schema, new: pa.Schema, name: str) -> pa.Schema:
    """Every column of both. Where the types differ, one that holds both."""
    fields = {field.name: field for field in new}
    for field in old:
        own = fields.setdefault(field.name, field)
        try:
            fields[field.name] = pa.unify_schemas(
                [pa.schema([field]), pa.schema([own])], promote_options="permissive"
            ).field(0)
        except pa.ArrowException:
            if pa.types.is_nested(field.type) or pa.types.is_nested(own.type):
                raise JobError(
                    f"publish: '{field.name}' is {field.type} in {name}, but {own.type} now. "
                    "Run all rows once with mode: replace."
                ) from None
            fields[field.name] = field.with_type(pa.large_string())
    return pa.schema(fields.values())


def _conformed(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    columns = [
        batch[f.name].cast(f.type) if f.name in batch.schema.names else pa.nulls(len(batch), f.type) for f in schema
    ]
    if pa.types.is_floating(batch.column(0).type) and columns[0].type == pa.large_string():
        columns[0] = id_texts(batch.column(0)).to_arrow()  # Arrow would spell a long one with an exponent.
    return pa.record_batch(columns, schema=schema)
