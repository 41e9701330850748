"""One table out of whatever `input` names."""

import datetime
import hashlib
import json
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from lzma import LZMAError
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
import pyarrow as pa

from prefixflow.pipeline.documents.converting import Store
from prefixflow.pipeline.documents.document import DOCUMENT_ENDINGS, Reading
from prefixflow.pipeline.errors import JobError, suggestion
from prefixflow.pipeline.tables.arrow import MemorySource, python_rows, python_values
from prefixflow.pipeline.tables.databases import read_query
from prefixflow.pipeline.tables.documents import PLACES, DocumentSource
from prefixflow.pipeline.tables.finding import fetch_files, find_files
from prefixflow.pipeline.tables.formats import READERS, TEXT_ENDINGS, ending, unknown_ending
from prefixflow.pipeline.tables.mixed import common_field, kept_type
from prefixflow.pipeline.tables.names import by_template_name, template_name
from prefixflow.pipeline.tables.partitions import PartitionSource, partition_values
from prefixflow.pipeline.tables.reading import ReadingSettings
from prefixflow.pipeline.tables.records import Record, RecordSource, json_array
from prefixflow.pipeline.tables.source import FAULT, LINE, ORIGIN, Source
from prefixflow.pipeline.tables.streams import undecodable
from prefixflow.pipeline.tables.texts import read_texts
from prefixflow.pipeline.templates.paths import locate, with_date
from prefixflow.pipeline.urls import Url

FILE = "\0file"
_PLACES: dict[str, pa.DataType] = {FILE: pa.string(), LINE: pa.int64(), FAULT: pa.string()}


class _Part(NamedTuple):
    file: str
    source: Source
    columns: dict[str, str]
    """Its own spelling of each template name."""


class Table:
    """Files or a table in memory, under one schema. A column that a file lacks is null there.

    A column may be asked for in any spelling that has its template name, and comes back in that spelling.
    """

    def __init__(
        self,
        given: Any,
        folder: Path,
        day: datetime.date | None = None,
        settings: ReadingSettings | None = None,
        store: Store | None = None,
    ) -> None:
        """Paths are relative to `folder`, and `day` is their `{{ date }}`. `store` keeps converted documents."""
        self.origins: dict[Path, Path | Url] = {}
        """Each file that is read, and where the user has it. An object store's files are read from local copies."""
        self._settings, self._store, day = settings or ReadingSettings(), store, day or datetime.date.today()
        self._database: Path | Url | None = None
        self._parts: list[_Part] = []
        self._from_paths: dict[Path, object] = {}
        """The values that a file's rows take from its path."""
        if isinstance(given, str | Path | Url) and self._settings.query:
            self._query(locate(given, day), folder, with_date(self._settings.query, day))
        elif isinstance(given, str | Path | Url | list | tuple) and not _is_records(given):
            if self._settings.query:
                raise JobError("'query' reads one database, but the input is a list")
            if not (names := given if isinstance(given, list | tuple) else [given]):
                raise JobError("the list of tables is empty")
            for name in names:
                self._open(self._find(name, folder, day), is_listed=len(names) > 1)
        else:
            self._add("", MemorySource(to_arrow(given)))
        self._columns: dict[str, str] = {}
        for part in self._parts:
            self._columns |= part.columns | self._columns
        self.names = list(self._columns.values())
        """As the first file that has each spells it."""
        self.has_documents = any(isinstance(part.source, DocumentSource) for part in self._parts)
        self._places = _PLACES | (PLACES if self.has_documents else {})

    def __contains__(self, column: str) -> bool:
        return template_name(column) in self._columns

    @property
    def paths(self) -> list[Path | Url]:
        return [self._database] if self._database else list(self.origins.values())

    @property
    def header_hint(self) -> str:
        """A sentence, with a space before it, on where the column names were found. Empty if there was no choice."""
        origin = (self._parts[0].source.schema.metadata or {}).get(ORIGIN)
        return f" {origin.decode()}" if origin else ""

    def require(self, column: str, named_by: str) -> str:
        """Returns `column`. Raises `JobError` if there is no such column."""
        # A file of no lines has no columns to check against.
        if self.names and column not in self:
            raise JobError(
                f"{named_by} names the column '{column}', which the input does not have."
                f"{suggestion(column, self._columns)} Its columns are: {', '.join(self.names)}.{self.header_hint}"
            )
        return column

    def require_in_each_file(self, columns: Sequence[str]) -> None:
        """Raises `JobError` for a file that has none of them in its header, which may then be a row of data."""
        for file, source, own in self._parts:
            origin = (source.schema.metadata or {}).get(ORIGIN)
            if origin and columns and own.keys().isdisjoint(map(template_name, columns)):
                raise JobError(f"{file} has none of the job's columns: {', '.join(columns)}. {origin.decode()}")

    def class_names(self, column: str) -> tuple[str, ...]:
        """What its integers stand for, where the datasets library wrote it as a `ClassLabel`."""
        name = template_name(column)
        found = {_class_names(source.schema, own[name]) for _, source, own in self._parts if name in own} - {()}
        if len(found) > 1:
            raise JobError(f"the files number the classes of the column '{column}' in different ways; run each alone")
        return next(iter(found), ())

    def schema_of(self, columns: Sequence[str]) -> pa.Schema:
        """The schema of `batches(columns)`."""
        return pa.schema([*map(self._field, columns), *pa.schema(self._places)])

    def batches(self, columns: Sequence[str], limit: int | None = None) -> Iterator[pa.RecordBatch]:
        schema, names = self.schema_of(columns), list(map(template_name, columns))
        left = limit
        for file, source, own in self._parts:
            spelled = [*map(own.get, names), *self._places]
            with self._reading(file):
                for batch in source.batches([own[name] for name in dict.fromkeys(names) if name in own]):
                    if left == 0:
                        return
                    batch = batch.slice(0, left)
                    left = None if left is None else left - len(batch)
                    batch = batch.append_column(FILE, pa.repeat(pa.scalar(file), len(batch)))
                    arrays = [_conform(batch, name, field) for name, field in zip(spelled, schema, strict=True)]
                    yield pa.record_batch(arrays, schema=schema)

    def digest(self, columns: Sequence[str]) -> str:
        """A hash of the contents."""
        digest = hashlib.sha256()
        for path, origin in self.origins.items():
            # A document that cannot be opened is an error row.
            is_row = self.has_documents and ending(path) in DOCUMENT_ENDINGS
            with suppress(OSError) if is_row else self._reading(str(origin)), path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
            if path in self._from_paths:
                digest.update(ascii(self._from_paths[path]).encode())
        if not self.origins:
            digest.update(ascii(columns).encode())
            # By value: equal tables can be cut into chunks and buffers in different ways.
            for batch in self.batches(columns):
                for row in python_rows(batch):
                    digest.update(ascii(row).encode())
        return digest.hexdigest()

    def _find(self, name: object, folder: Path, day: datetime.date) -> dict[Path, Path]:
        """The files that no earlier name gave, as `find_files` has them."""
        if not isinstance(name, str | Path | Url):
            raise JobError(f"expected the paths of tables, but one item is a {type(name).__name__}")
        found: Mapping[Path, tuple[Path, Path | Url]]
        if isinstance(located := locate(name, day), Path):
            found = {file: (inside, file) for file, inside in find_files(located, folder, folder / located).items()}
        elif located.is_database:
            raise JobError(f"{located} is a database, so the job needs a 'query', such as SELECT * FROM tickets")
        else:
            found = fetch_files(located, self._scratch())
        known = set(self.paths)
        self.origins |= {file: origin for file, (_, origin) in found.items() if origin not in known}
        return {file: inside for file, (inside, origin) in found.items() if origin not in known}

    def _scratch(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="prefixflow-input-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder

    def _query(self, database: Path | Url, folder: Path, query: str) -> None:
        self._database = database if isinstance(database, Url) else folder / database
        self._add("", read_query(self._database, query, self._scratch() / "rows"))

    def _open(self, files: dict[Path, Path], is_listed: bool) -> None:
        first = next(iter(files), None)
        if first and any(ending(file) in DOCUMENT_ENDINGS for file in files):
            files = {file: inside if inside.name else Path(file.name) for file, inside in files.items()}
            self._from_paths |= {file: inside.as_posix() for file, inside in files.items()}
            reading = Reading(self._settings.ocr, self._settings.encoding)
            self._add(first.parent.name, DocumentSource(files, reading, self._store))
            return
        is_delimited = self._settings.separator and not is_listed
        if first and files[first].name and not is_delimited and any(ending(file) in TEXT_ENDINGS for file in files):
            self._from_paths |= {file: inside.as_posix() for file, inside in files.items()}
            self._add(first.parent.name, read_texts(files, self._settings.encoding))
            return
        for file, inside in files.items():
            with self._reading(str(self.origins[file])):
                if not (reader := READERS.get(ending(file), self._settings.separator and READERS[".csv"])):
                    raise JobError(unknown_ending(file))
                source = reader(file, self._settings)
            name = inside.as_posix() if inside.name else file.name
            if (inside.name or is_listed) and not source.schema.names and not any(map(len, source.batches([]))):
                source = RecordSource(partial(list, [Record(None, 0, {}, f"{name}: it is empty")]))
            if values := partition_values(inside):
                self._from_paths[file] = values
                source = PartitionSource(source, values)
            self._add(name, source)

    def _add(self, file: str, source: Source) -> None:
        self._parts.append(_Part(file, source, by_template_name(source.schema.names, file or "the table")))

    def _field(self, column: str) -> "pa.Field[Any]":
        name = template_name(column)
        fields = [(file, source.schema.field(own[name])) for file, source, own in self._parts if name in own]
        return common_field(column, fields)

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except UnicodeError:
            raise JobError(f"cannot read {name}: {undecodable(self._settings.encoding)}") from None
        except (JobError, OSError, EOFError, LZMAError, pa.ArrowException) as error:
            raise JobError(f"cannot read {name}: {error}") from None


def to_arrow(given: Any) -> pa.Table:
    if isinstance(given, pl.LazyFrame | pl.DataFrame):
        return given.lazy().collect().to_arrow()
    if hasattr(given, "with_format"):  # Of Hugging Face's datasets.
        if isinstance(given, Mapping):
            raise JobError(f"the data set has the splits {', '.join(given)}: give one of them")
        if not hasattr(given, "__len__"):
            raise JobError("a streamed data set cannot be read twice: give list(...) of its rows, or its files")
        given = given.with_format("arrow")[:]
    try:
        if _is_records(given):
            return pa.table({key: [row.get(key) for row in given] for key in dict.fromkeys(chain(*given))})
        return pa.table(given)
    except (TypeError, ValueError, pa.ArrowException) as error:
        kind = type(given).__name__
        raise JobError(
            f"expected a path, a list of dicts, or a Polars, Arrow or pandas table, got a {kind}: {error}"
        ) from None


def _is_records(given: Any) -> bool:
    return isinstance(given, list | tuple) and bool(given) and all(isinstance(row, Mapping) for row in given)


def _class_names(schema: pa.Schema, column: str) -> tuple[str, ...]:
    try:
        feature = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return tuple(map(str, feature["names"])) if feature["_type"] == "ClassLabel" else ()
    except (LookupError, TypeError, ValueError, AttributeError):
        return ()


def _conform(batch: pa.RecordBatch, name: str | None, field: "pa.Field[Any]") -> Any:
    if name is None or name not in batch.schema.names:
        return pa.nulls(len(batch), field.type)
    if field.type != pa.json_() or batch[name].type == pa.json_():
        return batch[name].cast(field.type)
    if kept_type(field) == pa.float64():
        batch[name].cast(pa.float64())  # It raises for an integer that would lose digits in the results.
    return json_array(python_values(batch[name]))
