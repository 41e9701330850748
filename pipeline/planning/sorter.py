"""Sorts any number of requests into tree order, through the disk."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from operator import attrgetter
from pathlib import Path

from prefixflow.engine.tree import fenced
from prefixflow.pipeline.planning.front_coding import common_start, read_requests, write_requests
from prefixflow.pipeline.progress import counting
from prefixflow.pipeline.records import Request

_FAN_IN = 128
_BUFFER_BYTES = 128 << 20
_REQUEST_BYTES = 400
"""What a request takes in memory beside its prompt."""


def _in_the_tree(request: Request) -> bytes:
    return request.prompt if request.tenant is None else fenced(request.prompt, request.fence)


class TreeSorter:
    def __init__(self, scratch: Path, place: Callable[[Request], bytes] = _in_the_tree) -> None:
        """Requests with one `place` keep their input order."""
        self._place, self._paths = place, (scratch / f"sorted-{number}.parquet" for number in count())
        self._files: list[Path] = []
        self._buffer: list[Request] = []
        self._size = 0

    def add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self._buffer.append(request)
            self._size += request.size + _REQUEST_BYTES
            if self._size >= _BUFFER_BYTES:
                self._write(self._release())

    def sorted(self) -> Iterator[Request]:
        if not self._files:
            return iter(self._release())
        self._write(self._release())
        while (excess := len(self._files) - _FAN_IN) > 0:
            self._write(counting(self._merge(min(excess + 1, _FAN_IN)), "Merging", "requests"))
        return self._merge(len(self._files))

    def _release(self) -> list[Request]:
        requests, self._buffer, self._size = self._buffer, [], 0
        # Two passes, because a pair of keys would compare the long prompts twice.
        requests.sort(key=attrgetter("order"))
        places = list(map(self._place, requests))
        start = len(common_start(places)) if places else 0
        if 2 * start * len(places) > sum(
            map(len, places)
        ):  # Copying the rest is then cheaper than comparing the start.
            places = [place[start:] for place in places]
        return [requests[at] for at in sorted(range(len(places)), key=places.__getitem__)]

    def _write(self, requests: Iterable[Request]) -> None:
        path = next(self._paths)
        with path.open("wb") as file:
            write_requests(file, requests)
        self._files.append(path)

    def _merge(self, files: int) -> Iterator[Request]:
        """The requests of the oldest files, which are deleted once read."""
        paths, self._files = self._files[:files], self._files[files:]
        yield from heapq.merge(*map(read_requests, paths), key=lambda request: (self._place(request), request.order))
        for path in paths:
            path.unlink()
