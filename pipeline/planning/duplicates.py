"""Finds the requests that are the same as an earlier one, wherever they stand."""

from array import array
from collections.abc import Iterable

import numpy as np

from prefixflow.engine.step import Indices
from prefixflow.pipeline.records import KEY_BYTES, Request

_LIMIT_BYTES = 8


class Duplicates:
    def __init__(self) -> None:
        self._identities = bytearray()
        self._orders = array("q")

    def add(self, requests: Iterable[Request]) -> None:
        """In input order. One without a key is nobody's duplicate."""
        for request in requests:
            if request.key:
                limit = -request.max_tokens if request.must_end else request.max_tokens
                self._identities += request.key + limit.to_bytes(_LIMIT_BYTES, signed=True)
                self._orders.append(request.order)

    def leaders(self, requests: int) -> Indices:
        """For each order, that of the first request like it."""
        identities = np.frombuffer(self._identities, f"V{KEY_BYTES + _LIMIT_BYTES}")
        _, first, kind = np.unique(identities, return_index=True, return_inverse=True)
        leaders, orders = np.arange(requests), np.array(self._orders, np.int64)
        leaders[orders] = orders[first[kind]]
        return leaders
