"""Reads documents on every core, each in a child process, so that a parser that hangs or crashes costs one file."""

import hashlib
import os
import sys
from collections import deque
from collections.abc import Generator, Iterable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import NamedTuple, NoReturn, Protocol, Self

from prefixflow.engine.child import Channel, Child, ChildDied, serve_calls
from prefixflow.pipeline import limits
from prefixflow.pipeline.documents.document import Document, Reading
from prefixflow.pipeline.documents.formats import read
from prefixflow.pipeline.documents.ocr import check_tesseract
from prefixflow.pipeline.errors import JobError, RowError

_REVISION = 1
"""To be raised by a release that makes another text of the same file."""
_AHEAD = 32
"""Files for each core that may be under way or waiting."""


class Store(Protocol):
    def find(self, key: bytes) -> Document | None: ...

    def add(self, key: bytes, path: str, document: Document) -> None: ...

    def flush(self) -> None: ...


class Converted(NamedTuple):
    key: bytes | None
    """What to store it under, if it is new and sound."""
    document: Document
    is_new: bool = True


def check_can_convert(endings: Iterable[str], reading: Reading) -> None:
    """Raises `JobError`."""
    if (ending := next(iter(endings), None)) and not all(map(find_spec, ("pypdfium2", "mammoth", "markdownify"))):
        raise JobError(f"reading {ending} files needs an extra: pip install 'prefixflow[documents]'")
    if reading.ocr:
        check_tesseract(reading.ocr)


def convert_all(files: Iterable[Path], reading: Reading, store: Store | None) -> Generator[Converted, None, None]:
    """In order. The children end when it is closed."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    converters, waiting = [_Converter(reading) for _ in range(cores)], deque[_Converter | Converted]()
    turns = cycle(converters)
    try:
        for file in files:
            known = _look_up(file, reading, store)
            waiting.append(known if isinstance(known, Converted) else next(turns).submit(file, known))
            if len(waiting) > _AHEAD * cores:
                yield _result(waiting.popleft())
        while waiting:
            yield _result(waiting.popleft())
    finally:
        for converter in converters:
            converter.close()


def _result(outcome: "_Converter | Converted") -> Converted:
    return outcome if isinstance(outcome, Converted) else outcome.collect()


def _look_up(file: Path, reading: Reading, store: Store | None) -> Converted | bytes:
    """The document, or else its key."""
    try:
        if (size := file.stat().st_size) > limits.DOCUMENT_BYTES:
            return _failed(f"it has {size:,} bytes, but the limit is {limits.DOCUMENT_BYTES:,}; split it")
        digest = hashlib.sha256(ascii((_REVISION, file.suffix.lower(), *reading)).encode())
        digest.update(file.read_bytes())
    except OSError as error:
        return _failed(f"it cannot be opened: {error.strerror}")
    found = store and store.find(digest.digest())
    return Converted(None, found, is_new=False) if found else digest.digest()


def _failed(cause: str) -> Converted:
    return Converted(None, Document(None, error_code="unreadable_document", error=cause))


class _Converter:
    """One child, started when it is needed and again after it was lost."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self._submitted = reading, deque[tuple[Path, bytes]]()
        self._child: Child | None = None

    def submit(self, file: Path, key: bytes) -> Self:
        self._child = self._child or Child(_serve, {"OPENBLAS_NUM_THREADS": "1"})
        self._child.send(partial(_convert, str(file), self._reading))
        self._submitted.append((file, key))
        return self

    def collect(self) -> Converted:
        """That of the earliest file."""
        assert self._child
        _, key = self._submitted.popleft()
        seconds = limits.OCR_SECONDS if self._reading.ocr else limits.DOCUMENT_SECONDS
        try:
            document: Document = self._child.receive(seconds)
        except (TimeoutError, ChildDied) as error:
            self.close()
            for _ in range(len(self._submitted)):
                self.submit(*self._submitted.popleft())
            too_slow = f"reading it took over the limit of {seconds:,} seconds"
            return _failed(f"it crashed its reader: {error}" if isinstance(error, ChildDied) else too_slow)
        return Converted(None if document.error else key, document)

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None


def _serve(parent: Channel) -> NoReturn:
    if sys.platform == "linux":
        import resource

        with suppress(ValueError):  # There is a lower limit already.
            resource.setrlimit(resource.RLIMIT_AS, (limits.DOCUMENT_MEMORY,) * 2)
    serve_calls(parent)


def _convert(file: str, reading: Reading) -> Document:
    try:
        document = read(Path(file).read_bytes(), Path(file).suffix.lower(), reading)
    except RowError as error:
        return Document(None, error_code=error.code, error=str(error))
    if document.text and not document.text.isascii():  # A wrong charset can leave half a character.
        document = document._replace(text=document.text.encode(errors="replace").decode())
    if not (document.text or "").strip():
        return document._replace(text=None, error_code="no_text", error="it has no text; for a scan, set 'ocr: true'")
    return document
