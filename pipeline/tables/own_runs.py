"""Runs that lie among the input. Any part of one may have been deleted, so each of its files is known by itself."""

import re
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError, CalamineWorkbook

from prefixflow.pipeline.errors import JobError

_MANIFESTS = ("run.json", "summary.json", "compare.json")
_OPENINGS = {
    **dict.fromkeys(_MANIFESTS, rb'(?s)\{\s*"format_version".*"(run_id|off)"'),
    **dict.fromkeys(("results.csv", "results.jsonl"), rb".{,5}run_id\W.*amortized_tokens"),
    **dict.fromkeys(("output.jsonl", "errors.jsonl"), rb'\{"id": "batch_req_\w{12}-\d+"'),
    "calibration.json": rb'\{\s*"format_version": \d+,\s*"tasks"',
    "settings.json": rb'\{\s*"format_version": \d+,\s*"name": .*,\s*"job"',
    "report.html": rb"(?s).*prefixflow report</title>",
}
_NAMES = {
    *_OPENINGS,
    *(f"{name}.parquet" for name in ("results", "ledger", "costs", "changes", "verdicts")),
    "results.xlsx",
}
_WORK = re.compile(r"(?:^|/)work/(input\.arrows|(round|retired)-\d+/[^/]+\.(parquet|json))$")

Fetch = Callable[[Path], None]
"""Gives a file its contents, where it only stands for one in an object store."""


def without_runs(files: list[Path], top: Path, fetch: Fetch) -> list[Path]:
    """Raises `JobError` if a run's files lie in `top` itself, or beside others in a folder that may not be a run."""
    folders = {file.parent for file in files}
    below = {up for folder in folders for up in (folder, *folder.parents) if top in up.parents}
    runs = {folder for folder in below if _is_run(folder, fetch)}
    files = [file for file in files if runs.isdisjoint(file.parents)] if runs else files
    remains = {folder: file for file in files if (folder := _folder_of(file, fetch))}
    for folder, own in remains.items():
        inside = [file for file in files if folder in file.parents]
        if folder not in below or any(file.name not in _NAMES and not _WORK.search(file.as_posix()) for file in inside):
            raise JobError(
                f"{own.relative_to(top)} was written by a run, and a folder's runs are not input. "
                "To read that file, name it itself; to read the others, move it away"
            )
    return [file for file in files if remains.keys().isdisjoint(file.parents)] if remains else files


def _is_run(folder: Path, fetch: Fetch) -> bool:
    has_work = any((folder / "work" / name).exists() for name in ("input.arrows", "round-0"))
    return has_work or any((folder / name).is_file() and _folder_of(folder / name, fetch) for name in _MANIFESTS)


def _folder_of(file: Path, fetch: Fetch) -> Path | None:
    """The folder of the run that wrote this file, if one did."""
    if work := _WORK.search(file.as_posix()):
        return file.parents[work[1].count("/") + 1]
    if file.name not in _NAMES:
        return None
    fetch(file)
    try:
        if file.suffix == ".parquet":
            is_own = b"prefixflow.format_version" in (pq.read_metadata(file).metadata or {})
        elif file.suffix == ".xlsx":
            with CalamineWorkbook.from_path(file) as book:
                header = book.get_sheet_by_index(0).to_python(nrows=1)
            is_own = any({"run_id", "amortized_tokens"} <= set(cells) for cells in header)
        else:
            with file.open("rb") as stream:
                is_own = bool(re.match(_OPENINGS[file.name], stream.read(1 << 14) + stream.readline()))
    except (CalamineError, OSError, pa.ArrowException):  # Reading it as input gives the cause.
        return None
    return file.parent if is_own else None
