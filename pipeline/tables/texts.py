"""Text files as a table, one row each."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import pyarrow as pa

from prefixflow.pipeline import limits
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.tables.formats import ROW_ENDINGS, TEXT_ENDINGS, ending
from prefixflow.pipeline.tables.records import Record, RecordSource, is_text
from prefixflow.pipeline.tables.source import Source
from prefixflow.pipeline.tables.streams import open_text, overlong, undecodable

_SCHEMA = pa.schema({"path": pa.large_string(), "text": pa.large_string()})


def read_texts(files: Mapping[Path, Path], encoding: str | None) -> Source:
    """`files` has each with the path that its row shows."""

    def records() -> Iterator[Record]:
        for file, inside in files.items():
            path, (text, fault) = shown_path(inside), read_text(file, encoding)
            yield Record(None, len(text or ""), {"path": path, "text": text}, fault and f"{path}: {fault}")

    return RecordSource(records, _SCHEMA)


def shown_path(inside: Path) -> str:
    return inside.as_posix() if is_text(str(inside)) else ascii(inside.as_posix())[1:-1]


def read_text(file: Path, encoding: str | None) -> tuple[str | None, str | None]:
    """Its text, or why it has none."""
    if ending(file) not in TEXT_ENDINGS:
        return None, f"among texts, only {', '.join(ROW_ENDINGS)} files are read; save it as one, or move it away"
    try:
        with open_text(file, encoding) as stream:
            text = stream.read(limits.ROW_CHARACTERS + 1)
    except (UnicodeError, JobError):
        return None, undecodable(encoding)
    if len(text) > limits.ROW_CHARACTERS:
        return None, overlong()
    return (text, None) if text.strip() else (None, "it is empty")
