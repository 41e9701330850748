"""The files that a job names, beside its input."""

import datetime
import hashlib
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prefixflow.pipeline import limits
from prefixflow.pipeline.errors import JobError, MissingFileError, RowError
from prefixflow.pipeline.job.yaml_file import parse_yaml
from prefixflow.pipeline.tables.formats import READERS, TEXT_ENDINGS, ending
from prefixflow.pipeline.tables.rows import read_rows
from prefixflow.pipeline.tables.table import Table
from prefixflow.pipeline.templates.paths import locate
from prefixflow.pipeline.templates.untyped import as_untyped, is_untyped
from prefixflow.pipeline.urls import Url

_OTHER_TEXT = re.compile(r"(?i)\.(pdf|docx?|odt|rtf|pptx?|xls|html?|eml|rst|mdx|markdown|tex)")
_INPUT_ONLY = "That key is for the input alone, so save this table as UTF-8 CSV with commas, or as a single sheet."


class JobFiles:
    """Reads them relative to the job, and remembers their contents for the fingerprint. `key` is what names one."""

    def __init__(self, folder: Path, day: datetime.date) -> None:
        self._folder, self.day = folder, day
        self.digests: dict[Path | Url, str] = {}

    def text(self, name: str, key: str) -> str:
        return self._read(self._locate(name), key)

    def texts(self, name: str, key: str) -> str:
        """A file, or a folder's .txt and .md files, each under its path."""
        folder = self._locate(name)
        if isinstance(folder, Url):
            with folder.reaching("read"):
                inside = [] if folder.is_file() else [Path(each) for each in folder.names(recursive=True)]
            is_folder = bool(inside)
        else:
            inside, is_folder = [path.relative_to(folder) for path in folder.rglob("*")], folder.is_dir()
        if not is_folder:
            return self._read(folder, key)
        inside = sorted(path for path in inside if not any(part.startswith(".") for part in path.parts))
        names = [path.as_posix() for path in inside if path.suffix.lower() in TEXT_ENDINGS]
        if not names:
            raise JobError(f"{key}: {folder} holds no .txt or .md file")
        for other in (path for path in inside if _OTHER_TEXT.fullmatch(path.suffix) or ending(path) in READERS):
            raise JobError(f"{key}: only .txt and .md files are read, but {folder} holds {other}; convert or move it")
        text = "\n\n".join(f"# {each}\n{self._read(folder / each, key).strip()}" for each in names)
        self.digests[folder] = hashlib.sha256(text.encode()).hexdigest()
        return text

    def data(self, name: str, key: str) -> Any:
        """A JSON or YAML file, as if its contents stood in the job."""
        text, name = self.text(name, key), str(locate(name, self.day))
        if not name.lower().endswith(".json"):
            return parse_yaml(text, f"{key}: {name}", ("tasks", "", key.rpartition(".")[2]))
        try:
            if limits.is_too_deep(value := json.loads(text)):
                raise RecursionError
            return value
        except RecursionError:
            raise JobError(f"{key}: {name} nests deeper than the limit of {limits.DEPTH} levels; flatten it") from None
        except ValueError as error:
            raise JobError(f"{key}: {name} is not valid JSON: {error}") from None

    def rows(self, name: str, key: str, needed: Sequence[str], optional: Sequence[str] = ()) -> list[dict[str, Any]]:
        """A small table, whole."""
        table, name = self.open(name, key)
        if not all(column in table for column in needed):
            raise JobError(f"{key}: {name} needs the columns {', '.join(needed)}; it has: {', '.join(table.names)}")
        return self._rows(table, name, key, [*needed, *optional])

    def table(self, given: Any, key: str, columns: Sequence[str]) -> tuple[Table, str]:
        """One that has these columns, and what messages call it."""
        table, name = self.open(given, key)
        if missing := [column for column in columns if column not in table]:
            raise JobError(f"{key}: {name} lacks the column '{missing[0]}'; it has: {', '.join(table.names)}")
        self.remember(table, key, columns)
        return table, name

    def open(self, given: Any, key: str) -> tuple[Table, str]:
        """A file or a table in memory. Whoever reads it must `remember` it."""
        if not isinstance(given, str):
            return Table(given, self._folder), "the table"
        try:
            return Table(given, self._folder, self.day), str(locate(given, self.day))
        except JobError as error:
            message = f"{str(error).rstrip('.')}. {_INPUT_ONLY}" if "(or --" in str(error) else error
            raise type(error)(f"{key}: {message}") from None

    def remember(self, table: Table, key: str, columns: Sequence[str]) -> None:
        self.digests |= dict.fromkeys(table.paths or [Path(f"<{key} {len(self.digests)}>")], table.digest(columns))

    def whole_table(self, name: str, key: str, limit: int) -> list[dict[str, Any]]:
        """The first rows, with every column, for a template."""
        table, name = self.open(name, key)
        untyped = [field.name for field in table.schema_of(table.names) if is_untyped(field)]
        return [as_untyped(row, untyped) for row in self._rows(table, name, key, table.names, limit)]

    def _rows(
        self, table: Table, name: str, key: str, columns: Sequence[str], limit: int | None = None
    ) -> list[dict[str, Any]]:
        self.remember(table, key, columns)
        rows = []
        for row in read_rows(table.batches(columns, limit), columns):
            try:
                row.check()
                rows.append({column: row[column] for column in columns})
            except RowError as error:
                raise JobError(f"{key}: {row.place} of {name}: {error}") from None
        return rows

    def _locate(self, name: str) -> Path | Url:
        located = locate(name, self.day)
        return located if isinstance(located, Url) else self._folder / located

    def _read(self, path: Path | Url, key: str) -> str:
        try:
            text = io.TextIOWrapper(io.BytesIO(path.read_bytes()), encoding="utf-8-sig").read()
        except OSError as error:
            kind = MissingFileError if isinstance(error, FileNotFoundError) else JobError
            cause = path.cause(error) if isinstance(path, Url) else error.strerror
            raise kind(f"{key}: cannot read {path}: {cause}") from None
        except UnicodeDecodeError as error:
            raise JobError(f"{key}: {path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
        self.digests[path] = hashlib.sha256(text.encode()).hexdigest()
        return text
