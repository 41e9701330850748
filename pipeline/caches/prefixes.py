"""The KV of long prefixes, in host memory and on disk. Each worker has one of these."""

import hashlib
import logging
import sqlite3
import time
import zlib
from bisect import bisect, insort
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import safetensors.torch
from cachetools import LRUCache

from prefixflow.engine import Request
from prefixflow.engine.prefixes import PrefixKV
from prefixflow.engine.tree import Fence, Tokens, common_length, shareable_length, tree_order
from prefixflow.pipeline.caches.database import Database, PrefixSettings
from prefixflow.pipeline.caches.upkeep import PREFIX_NAME_DIGITS, make_room, prefix_path
from prefixflow.pipeline.planning.kept_prefixes import LEAST_TOKENS

logger = logging.getLogger(__name__)

_FORMAT_VERSION = "1"
_HOST_BYTES = 1 << 30
_LEAST_GAIN = 32
"""Tokens that are not worth a lookup, or a second file."""
_LOAD_SECONDS, _DISK_BYTES_A_SECOND = 5e-4, 4e8
"""What a load is taken to cost until one has been timed."""
_TIMED_STEP = 128
"""Smaller steps say little about the speed of prefill."""
_LARGEST_SHARE = 0.5
"""Of the cache's size limit, for one prefix."""


@dataclass(frozen=True, order=True)
class _Prefix:
    order: bytes
    tokens: Tokens = field(compare=False)
    fence: Fence | None = field(compare=False)
    name: str = field(compare=False)
    size: int = field(compare=False)
    checksum: int = field(compare=False)
    token_seconds: float = field(compare=False)
    """What computing a token took when it was stored."""


class PrefixCache:
    def __init__(self, settings: PrefixSettings) -> None:
        self._settings, self._model, self._scope, self._openings = settings
        self._database = Database(self._settings.folder)
        self._prefixes = self._list()
        """In tree order, so that a prompt's longest match is one of its two neighbors."""
        self._database.close()  # It is needed rarely, and opens again by itself.
        self._host: LRUCache[str, PrefixKV] = LRUCache(_HOST_BYTES, lambda kv: min(_size(kv), _HOST_BYTES))
        self._unsaved: list[tuple[Request, PrefixKV]] = []
        self._disk_speed = _DISK_BYTES_A_SECOND
        self._timed_tokens, self._timed_seconds = 0, 0.0
        self._loading_seconds = 0.0

    def load(self, request: Request, held: int) -> PrefixKV | None:
        if len(request.prompt) - held <= _LEAST_GAIN or not self._prefixes:
            return None
        length, prefix = self._longest_match(request.prompt[:-1], request.fence)
        if prefix is None or length - held < _LEAST_GAIN:
            return None
        reading = 0 if prefix.name in self._host else prefix.size / self._disk_speed
        if _LOAD_SECONDS + reading >= (length - held) * (self._token_seconds or prefix.token_seconds):
            return None
        if (kv := self._host.get(prefix.name) or self._read(prefix)) is None:
            return self.load(request, held)
        return [(keys[:, held:length], values[:, held:length]) for keys, values in kv]

    def storable(self, prefix: Tokens) -> int:
        """How many of its tokens to keep: none that a row gave, however many rows share them."""
        own = max((common_length(prefix, opening) for opening in self._openings), default=0)
        return own if own >= LEAST_TOKENS else 0

    def offer(self, request: Request, read: Callable[[], PrefixKV]) -> None:
        if self._longest_match(request.prompt[: request.keep], request.fence)[0] <= request.keep - _LEAST_GAIN:
            self._unsaved.append((request, read()))

    def after_step(self, tokens: int, seconds: float) -> None:
        """Note the speed of a step, and then store what it offered."""
        if tokens >= _TIMED_STEP or (self._unsaved and not self._timed_tokens):
            self._timed_tokens += tokens
            self._timed_seconds += seconds - self._loading_seconds
        self._loading_seconds = 0.0
        while self._unsaved:
            self._save(*self._unsaved.pop())

    @property
    def _token_seconds(self) -> float:
        return self._timed_seconds / max(1, self._timed_tokens)

    def _longest_match(self, tokens: Tokens, fence: Fence | None) -> tuple[int, _Prefix | None]:
        place = bisect(self._prefixes, tree_order(tokens, fence), key=lambda prefix: prefix.order)
        near = self._prefixes[max(0, place - 1) : place + 1]
        matches = [(shareable_length(tokens, fence, prefix.tokens, prefix.fence), prefix) for prefix in near]
        return max(matches, key=lambda match: match[0], default=(0, None))

    def _list(self) -> list[_Prefix]:
        rows = self._database.select(
            "SELECT tokens, fence, tenant, name, size, checksum, token_seconds FROM prefixes"
            " WHERE scope = ? AND created >= ? AND (expires IS NULL OR expires > ?)"
            " AND typeof(tokens) = 'blob' AND length(tokens) % 4 = 0",
            *(self._scope, self._settings.oldest, time.time()),
        )
        prefixes = []
        for stored, position, tenant, *rest in rows:
            tokens, fence = np.frombuffer(stored, "<i4"), None if tenant is None else Fence(position, tenant)
            prefixes.append(_Prefix(tree_order(tokens, fence), tokens, fence, *rest))
        return sorted(prefixes)

    def _read(self, prefix: _Prefix) -> PrefixKV | None:
        """The file is read, not mapped: on NFS, another host's eviction of a mapped file would kill this process."""
        started, path = time.perf_counter(), prefix_path(self._settings.folder, prefix.name)
        try:
            if zlib.crc32(data := path.read_bytes()) != prefix.checksum:
                raise OSError("its contents are damaged")
            tensors = safetensors.torch.load(data)
        except (OSError, safetensors.SafetensorError) as error:
            self._prefixes.remove(prefix)
            # With no such entry nothing is wrong: another run has evicted or replaced it since it was listed.
            if self._database.write(partial(self._discard, prefix)) != 0:
                cause = getattr(error, "strerror", None) or error
                logger.warning("The stored prefix %s is computed again: %s.", path, cause)
            self._database.close()
            return None
        kv = [(tensors[f"{layer}.keys"], tensors[f"{layer}.values"]) for layer in range(len(tensors) // 2)]
        seconds = time.perf_counter() - started
        self._disk_speed, self._loading_seconds = prefix.size / seconds, self._loading_seconds + seconds
        self._database.write_each("UPDATE prefixes SET used = ? WHERE name = ?", [(time.time(), prefix.name)])
        self._database.close()
        return kv

    def _discard(self, prefix: _Prefix, connection: sqlite3.Connection) -> int:
        statement = "DELETE FROM prefixes WHERE name = ? AND checksum = ?"
        if count := connection.execute(statement, (prefix.name, prefix.checksum)).rowcount:
            prefix_path(self._settings.folder, prefix.name).unlink(missing_ok=True)
        return count

    def _save(self, request: Request, kv: PrefixKV) -> None:
        tokens, size = request.prompt[: request.keep].copy(), _size(kv)
        if size > _LARGEST_SHARE * self._settings.size or size / self._disk_speed >= len(tokens) * self._token_seconds:
            return
        if self._longest_match(tokens, request.fence)[0] > len(tokens) - _LEAST_GAIN:
            return
        order = tree_order(tokens)
        name = hashlib.sha256(self._scope.encode() + order).hexdigest()[:PREFIX_NAME_DIGITS]
        tensors = {
            f"{n}.{part}": t for n, pair in enumerate(kv) for part, t in zip(("keys", "values"), pair, strict=True)
        }
        data = safetensors.torch.save(tensors, {"format_version": _FORMAT_VERSION})
        prefix = _Prefix(order, tokens, None, name, len(data), zlib.crc32(data), self._token_seconds)

        def change(connection: sqlite3.Connection) -> bool:
            path, now = prefix_path(self._settings.folder, name), time.time()
            path.parent.mkdir(0o700, exist_ok=True)
            try:
                path.unlink(missing_ok=True)  # Another run may be reading it.
                path.touch(0o600)
                path.write_bytes(data)
            except OSError:
                path.unlink(missing_ok=True)
                raise
            connection.execute(
                f"INSERT OR REPLACE INTO prefixes VALUES (NULL{', ?' * 12})",
                (
                    *(name, self._scope, self._model, None, prefix.size),
                    *(now, now, self._settings.expiry, tokens.astype("<i4").tobytes(), 0),
                    *(prefix.checksum, prefix.token_seconds),
                ),
            )
            return True

        if self._database.write(change):
            insort(self._prefixes, prefix)
            self._host[name] = kv
            make_room(self._database, self._settings.size)
        self._database.close()


def _size(kv: PrefixKV) -> int:
    return sum(keys.nbytes + values.nbytes for keys, values in kv)
