"""Sorts any number of requests into tree order, through the disk."""

import heapq
from collections.abc import Iterable, Iterator
from itertools import count
from operator import attrgetter
from pathlib import Path

from prefixflow.pipeline.planning.front_coding import read_requests, write_requests
from prefixflow.pipeline.records import Planned

_FAN_IN = 128
_ORDER = attrgetter("prompt", "order")


class TreeSorter:
    def __init__(self, scratch: Path) -> None:
        self._paths = (scratch / f"sorted-{number}.parquet" for number in count())
        self._files: list[Path] = []

    def add(self, requests: Iterable[Planned]) -> None:
        self._write(sorted(requests, key=_ORDER))

    def sorted(self) -> Iterator[Planned]:
        while (excess := len(self._files) - _FAN_IN) > 0:
            self._write(self._merge(min(excess + 1, _FAN_IN)))
        return self._merge(len(self._files))

    def _write(self, requests: Iterable[Planned]) -> None:
        path = next(self._paths)
        with path.open("wb") as file:
            write_requests(file, requests)
        self._files.append(path)

    def _merge(self, files: int) -> Iterator[Planned]:
        """The requests of the oldest files, which are deleted once read."""
        paths, self._files = self._files[:files], self._files[files:]
        yield from heapq.merge(*map(read_requests, paths), key=_ORDER)
        for path in paths:
            path.unlink()
