"""The files that a job names, beside its input."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prefixflow.pipeline.errors import JobError, RowError
from prefixflow.pipeline.job.yaml_file import parse_yaml
from prefixflow.pipeline.tables.rows import read_rows
from prefixflow.pipeline.tables.table import Table
from prefixflow.pipeline.validation import user_path


class JobFiles:
    """Reads them relative to the job, and remembers their contents for the fingerprint. `key` is what names one."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.digests: dict[Path, str] = {}

    def text(self, name: str, key: str) -> str:
        path = self._folder / user_path(name)
        try:
            text = path.read_text(encoding="utf-8-sig")
        except OSError as error:
            raise JobError(f"{key}: cannot read {path}: {error.strerror}") from None
        except UnicodeDecodeError as error:
            raise JobError(f"{key}: {path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
        self.digests[path] = hashlib.sha256(text.encode()).hexdigest()
        return text

    def texts(self, name: str, key: str) -> str:
        """A file, or a folder's .txt and .md files, each under its path."""
        folder = self._folder / user_path(name)
        if not folder.is_dir():
            return self.text(name, key)
        inside = sorted(
            path.relative_to(folder) for path in folder.rglob("*") if path.suffix.lower() in (".txt", ".md")
        )
        inside = [path for path in inside if not any(part.startswith(".") for part in path.parts)]
        if not inside:
            raise JobError(f"{key}: {folder} holds no .txt or .md file")
        text = "\n\n".join(f"# {path.as_posix()}\n{self.text(str(folder / path), key).strip()}" for path in inside)
        self.digests[folder] = hashlib.sha256(text.encode()).hexdigest()
        return text

    def data(self, name: str, key: str) -> Any:
        """A JSON or YAML file, as if its contents stood in the job."""
        text = self.text(name, key)
        if not name.lower().endswith(".json"):
            return parse_yaml(text, f"{key}: {name}", ("tasks", "", key.rpartition(".")[2]))
        try:
            return json.loads(text)
        except ValueError as error:
            raise JobError(f"{key}: {name} is not valid JSON: {error}") from None

    def rows(self, name: str, key: str, needed: Sequence[str], optional: Sequence[str] = ()) -> list[dict[str, Any]]:
        """A small table, whole."""
        table = Table(name, self._folder)
        if not set(needed) <= set(table.names):
            raise JobError(f"{key}: {name} needs the columns {', '.join(needed)}; it has: {', '.join(table.names)}")
        columns = [*needed, *optional]
        self.digests |= dict.fromkeys(table.paths, table.digest(columns))
        rows = []
        for row in read_rows(table.batches(columns), columns):
            try:
                row.check()
                rows.append({column: row[column] for column in columns})
            except RowError as error:
                raise JobError(f"{key}: {row.place} of {name}: {error}") from None
        return rows
