"""Writes that a crash cannot leave half done."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from io import BufferedWriter
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from prefixflow.pipeline.errors import JobError

FORMAT_VERSION = 2
"""Of the run folder and everything in it."""
TABLE_METADATA = {"prefixflow.format_version": str(FORMAT_VERSION)}


@contextmanager
def durable(path: Path) -> Iterator[BufferedWriter]:
    """A file that appears at `path` whole and synced, or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        sync_folder(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """A rename survives a power cut only once its folder is synced. Windows and some mounts have no such call."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def is_whole_parquet(path: Path) -> bool:
    """False if the file is missing, empty or cut off."""
    try:
        pq.read_metadata(path)
    except (OSError, pa.ArrowException):
        return False
    return True


def write_json(path: Path, content: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what was written: `content` with its format version."""
    versioned = {"format_version": None, **content} | {"format_version": FORMAT_VERSION}
    with durable(path) as file:
        file.write(json.dumps(versioned, indent=2).encode() + b"\n")
    return versioned


def read_json(path: Path) -> dict[str, Any] | None:
    """None if the file is missing or damaged."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        is_newer = content["format_version"] > FORMAT_VERSION
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None
    if is_newer:
        raise JobError(f"{path} has format version {content['format_version']}: upgrade prefixflow to open it")
    return content
