"""Documents and texts as a table, one row each."""

import datetime
import logging
import os
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import pyarrow as pa
from more_itertools import chunked

from prefixflow.pipeline.documents.converting import Store, check_can_convert, convert_all
from prefixflow.pipeline.documents.document import DOCUMENT_ENDINGS, Document, Reading
from prefixflow.pipeline.progress import counting
from prefixflow.pipeline.tables.formats import ending
from prefixflow.pipeline.tables.source import CODE, FAULT, PAGES
from prefixflow.pipeline.tables.texts import read_text, shown_path

logger = logging.getLogger(__name__)

PLACES: dict[str, pa.DataType] = {CODE: pa.string(), PAGES: pa.list_(pa.list_(pa.int64()))}
_COLUMNS: dict[str, pa.DataType] = {"path": pa.large_string(), "text": pa.large_string()}
_OF_MAIL: dict[str, pa.DataType] = {
    **dict.fromkeys(("subject", "sender"), pa.large_string()),
    "recipients": pa.list_(pa.large_string()),
    "sent_at": pa.timestamp("us", "UTC"),
}
_BATCH_ROWS = 32
"""Few, so that a job with a `limit` converts little more than it needs."""


class DocumentSource:
    """Each file is converted when its row is first read, and then waits in a temporary file that has no name."""

    def __init__(self, files: Mapping[Path, Path], reading: Reading, store: Store | None) -> None:
        """`files` has each with the path that its row shows. Raises `JobError`."""
        self._files, self._reading, self._store = list(files.items()), reading, store
        endings = sorted(set(map(ending, files)).intersection(DOCUMENT_ENDINGS))
        check_can_convert(endings, reading)
        self.schema = pa.schema(_COLUMNS | (_OF_MAIL if ".eml" in endings else {}))
        self._spool, self._spooled = tempfile.TemporaryFile(), list[tuple[int, int]]()  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        self._is_new = Counter[bool]()

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        schema = pa.schema([*map(self.schema.field, columns), *pa.schema(PLACES | {FAULT: pa.string()})])
        for rows in chunked(self._documents(), _BATCH_ROWS):
            yield pa.RecordBatch.from_pylist([cells_of(*row) for row in rows], schema)

    def _documents(self) -> Iterator[tuple[str, Document]]:
        for index, (_, inside) in enumerate(self._files[: (done := len(self._spooled))]):
            offset, size = self._spooled[index]
            self._spool.seek(offset)
            yield shown_path(inside), Document.from_bytes(self._spool.read(size))
        for index, (path, document) in enumerate(self._converted(self._files[done:]), done):
            if index == len(self._spooled):  # Unless another reading has got ahead of this one.
                self._spooled.append((self._spool.seek(0, os.SEEK_END), self._spool.write(document.to_bytes())))
            yield path, document
        if counts := self._is_new:
            logger.info("%s", f"Documents: {counts[True]:,} converted, {counts[False]:,} from the cache.")
            counts.clear()

    def _converted(self, files: Sequence[tuple[Path, Path]]) -> Iterator[tuple[str, Document]]:
        store, documents = self._store, [file for file, _ in files if ending(file) in DOCUMENT_ENDINGS]
        try:
            with closing(convert_all(documents, self._reading, store)) as converted:
                for file, inside in counting(files, "Converting", "files", len(files)):
                    if ending(file) in DOCUMENT_ENDINGS:
                        key, document, is_new = next(converted)
                        self._is_new[is_new] += 1
                        if store and key:
                            store.add(key, shown_path(inside), document)
                    else:
                        text, fault = read_text(file, self._reading.encoding)
                        document = Document(text, error=fault)
                    yield shown_path(inside), document
        finally:
            if store:
                store.flush()


def cells_of(path: str, document: Document) -> dict[str, Any]:
    sent_at = document.sent_at and datetime.datetime.fromisoformat(document.sent_at)
    places = {PAGES: document.pages, CODE: document.error_code, FAULT: document.error and f"{path}: {document.error}"}
    return document._asdict() | {"path": path, "sent_at": sent_at} | places
