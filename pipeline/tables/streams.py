"""A file, plain or compressed, as a stream of text."""

import io
import lzma
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from prefixflow.pipeline import limits
from prefixflow.pipeline.errors import JobError

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".xz": "xz"}


def _open_bytes(path: Path) -> Any:
    compression: Any = COMPRESSIONS.get(path.suffix.lower())
    return lzma.open(path) if compression == "xz" else pa.input_stream(path, compression)


def open_text(path: Path, encoding: str | None, errors: str = "strict") -> io.TextIOWrapper:
    """With its line ends as they are, and without a byte-order mark."""
    with _open_bytes(path) as file:
        if encoding is None and b"\0" in file.read(4):
            raise JobError("it is not UTF-8 text and looks like UTF-16; set 'encoding' (or --encoding) to utf-16")
    is_utf8 = encoding is None or "\ufeff".encode(encoding, "ignore") == "\ufeff".encode()
    return io.TextIOWrapper(_open_bytes(path), "utf-8-sig" if is_utf8 else encoding, errors, newline="")


def bounded_lines(file: io.TextIOWrapper) -> Iterator[str | None]:
    """None stands for a line past the limit, which is never in memory whole."""
    while line := file.readline(limits.ROW_CHARACTERS + 1):
        if len(line) <= limits.ROW_CHARACTERS:
            yield line
            continue
        line = line[-1]
        yield None
        while line and not line.endswith(("\n", "\r")):
            line = file.readline(1 << 20)


def overlong() -> str:
    return f"it is longer than the limit of {limits.ROW_CHARACTERS:,} characters; split it over several rows"


def undecodable(encoding: str | None) -> str:
    advice = "save it as UTF-8, or set 'encoding' (or --encoding) to its own, such as cp1252 or utf-16"
    return f"it is not {encoding or 'UTF-8'} text; {advice}"
