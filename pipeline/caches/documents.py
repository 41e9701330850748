"""Converted documents, by the contents of their files."""

import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from prefixflow.pipeline.caches.database import CacheSettings, Database
from prefixflow.pipeline.caches.upkeep import make_room
from prefixflow.pipeline.documents.document import Document
from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.tables.documents import cells_of
from prefixflow.pipeline.tables.names import template_name
from prefixflow.pipeline.tables.rows import Row
from prefixflow.pipeline.tasks.privacy import Privacy

_WAITING_BYTES, _WAITING_SECONDS = 8 << 20, 5


class DocumentCache:
    def __init__(self, settings: CacheSettings, privacy: Callable[[], Privacy]) -> None:
        """`privacy` is asked for later, since it needs the table that needs this cache."""
        self._settings, self._privacy, self._database = settings, cache(privacy), Database(settings.folder)
        self._new: list[tuple[object, ...]] = []
        self._found: set[bytes] = set()
        self._size, self._flushed = 0, time.monotonic()

    def find(self, key: bytes) -> Document | None:
        fresh = "created >= ? AND (expires IS NULL OR expires > ?)"
        query = f"SELECT checksum, CAST(document AS BLOB) FROM documents WHERE key = ? AND {fresh}"
        for checksum, stored in self._database.select(query, key, self._settings.oldest, time.time()):
            if checksum == zlib.adler32(key + (stored or b"")):
                self._found.add(key)
                return Document.from_bytes(stored)
        return None

    def add(self, key: bytes, path: str, document: Document) -> None:
        privacy, cells = self._privacy(), cells_of(path, document)
        row = Row(0, path, {name: cells.get(template_name(name)) for name in privacy.columns} | cells)
        if not privacy.is_sensitive(row):
            with suppress(RowError):  # It has no tenant, and will not run.
                stored, now = document.to_bytes(), time.time()
                owner = "", privacy.tenant(row), len(stored), now, now, self._settings.expiry
                self._new.append((key, *owner, zlib.adler32(key + stored), stored))
                self._size += len(stored)
        if self._size > _WAITING_BYTES or time.monotonic() > self._flushed + _WAITING_SECONDS:
            self.flush()

    def flush(self) -> None:
        self._database.write_each(f"INSERT OR REPLACE INTO documents VALUES (NULL{', ?' * 9})", self._new)
        now = time.time()
        self._database.write_each("UPDATE documents SET used = ? WHERE key = ?", ((now, key) for key in self._found))
        if self._new:
            make_room(self._database, self._settings.size)
        self._database.close()
        self._new, self._found, self._size, self._flushed = [], set(), 0, time.monotonic()
