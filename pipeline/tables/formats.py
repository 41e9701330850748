"""The reader for each file ending."""

from collections.abc import Callable
from pathlib import Path

from prefixflow.pipeline.documents.document import DOCUMENT_ENDINGS
from prefixflow.pipeline.tables.arrow import IpcSource, ParquetSource
from prefixflow.pipeline.tables.delimited import read_csv
from prefixflow.pipeline.tables.json_files import read_json, read_json_lines
from prefixflow.pipeline.tables.reading import ReadingSettings
from prefixflow.pipeline.tables.source import Source
from prefixflow.pipeline.tables.streams import COMPRESSIONS
from prefixflow.pipeline.tables.workbook import read_workbook

_Readers = dict[str, Callable[[Path, ReadingSettings], Source]]

_STREAMED: _Readers = {
    ".csv": read_csv,
    ".tsv": lambda path, settings: read_csv(path, settings, "\t"),
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
}
READERS: _Readers = {
    **dict.fromkeys((".parquet", ".pq"), lambda path, _: ParquetSource(path)),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), lambda path, _: IpcSource(path)),
    **_STREAMED,
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), read_workbook),
}
TEXT_ENDINGS = (".txt", ".md")
ROW_ENDINGS = (*TEXT_ENDINGS, *DOCUMENT_ENDINGS)
"""Of files that are one row each."""
_WAYS_OUT = {
    (".db", ".sqlite", ".sqlite3"): "it is a database; for SQLite, give the job a 'query'; or export a table",
    (".duckdb", ".mdb", ".accdb"): "it is a database; export a table or a query",
    (".zip", ".tar", ".tgz", ".7z", ".rar"): "it is an archive; unpack it and name the folder, or export the table",
    (".pkl", ".pickle"): "it is a pickle, which can run code when it is read; export the table",
}


def unknown_ending(path: Path) -> str:
    """Why a file without a reader is refused, and what to do."""
    if way := next((way for endings, way in _WAYS_OUT.items() if ending(path) in endings), None):
        return f"{way} as Parquet, CSV or JSON Lines. In Python, 'input' may also be a Polars, Arrow or pandas table."
    return (
        f"the known endings are {', '.join([*READERS, *DOCUMENT_ENDINGS])}. To read it as CSV, set "
        "'separator' (or --separator). For one row from each .txt or .md file, name their folder."
    )


def ending(path: Path) -> str:
    """The ending that tells the format: `.csv` for `rows.CSV.gz`."""
    last, inner = path.suffix.lower(), Path(path.stem).suffix.lower()
    return inner if last in COMPRESSIONS and inner in _STREAMED else last
