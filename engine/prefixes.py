"""Moves the KV of prefixes between the pool and a store that outlives it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import numpy as np
from torch import Tensor

from prefixflow.engine.admission import Restoration
from prefixflow.engine.kv import KVPool
from prefixflow.engine.request import Request
from prefixflow.engine.slots import Extent, cut
from prefixflow.engine.step import ranges
from prefixflow.engine.transfer import upload

PrefixKV = Sequence[tuple[Tensor, Tensor]]
"""Each layer's keys and values, [KV heads, tokens, size], on the host."""


class PrefixStore(Protocol):
    def load(self, request: Request, held: int) -> PrefixKV | None:
        """The KV of some of the prompt's tokens from `held` on, but not of its last."""

    def offer(self, request: Request, read: Callable[[], PrefixKV]) -> None:
        """During this call, `read` gives the KV of the prompt's first `request.keep` tokens."""


class PrefixMover:
    def __init__(self, pool: KVPool, store: PrefixStore) -> None:
        self._pool, self._store = pool, store
        self._device = pool[0].keys.device

    def find(self, request: Request, held: int) -> Restoration | None:
        if (kv := self._store.load(request, held)) is None:
            return None
        return Restoration(kv[0][0].shape[1], partial(self._write, kv))

    def offer(self, request: Request, extents: list[Extent]) -> None:
        self._store.offer(request, partial(self._read, cut(extents, request.keep)[0]))

    def _write(self, kv: PrefixKV, extents: list[Extent]) -> None:
        slots = self._slots(extents)
        for layer, (keys, values) in zip(self._pool, kv, strict=True):
            layer.write(slots, keys.to(self._device), values.to(self._device))

    def _read(self, extents: list[Extent]) -> PrefixKV:
        slots = self._slots(extents)
        return [(kv.keys.index_select(1, slots).cpu(), kv.values.index_select(1, slots).cpu()) for kv in self._pool]

    def _slots(self, extents: list[Extent]) -> Tensor:
        return upload(ranges(*np.array(extents, np.int64).T), self._device)
