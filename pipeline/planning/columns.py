"""Many requests as columns, which take little memory and are sorted, stored and counted in a few calls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import chain, pairwise
from operator import attrgetter
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from prefixflow.engine.step import Indices
from prefixflow.engine.tree import Fence, fenced
from prefixflow.pipeline.planning.front_coding import common_start, shared_lengths
from prefixflow.pipeline.records import TOKEN_BYTES, Packed, Request, are_all_equal, from_columns

_FIELDS = [field.name for field in fields(Request) if field.name != "prompt"]
_PART_REQUESTS, _PART_BYTES = 4096, 4 << 20


@dataclass(frozen=True)
class RequestColumns:
    """At least one request. What they have in common is there once."""

    start: Packed
    """What every prompt begins with. It ends before any fence."""
    rests: list[Packed]
    same: dict[str, Any]
    varying: dict[str, list[Any]]
    """Each other field is in one of these two."""

    @classmethod
    def of(cls, requests: Sequence[Request]) -> Self:
        columns = {name: list(map(attrgetter(name), requests)) for name in _FIELDS}
        same = {name: values[0] for name, values in columns.items() if are_all_equal(values)}
        prompts = [request.prompt for request in requests]
        start = common_start(prompts)
        if same.get("tenant", "") is not None:
            start = start[: min(columns["fixed_tokens"]) * TOKEN_BYTES]
        varying = {name: values for name, values in columns.items() if name not in same}
        return cls(start, [prompt[len(start) :] for prompt in prompts], same, varying)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        start = common_start([part.start for part in parts])
        same = {
            name: value
            for name, value in parts[0].same.items()
            if all(name in part.same and part.same[name] == value for part in parts)
        }
        varying = {name: list(chain(*(part[name] for part in parts))) for name in _FIELDS if name not in same}
        return cls(start, list(chain(*(part._behind(start) for part in parts))), same, varying)

    def __len__(self) -> int:
        return len(self.rests)

    def __getitem__(self, name: str) -> list[Any]:
        return [self.same[name]] * len(self) if name in self.same else self.varying[name]

    def numbers(self, name: str) -> Indices:
        return np.full(len(self), self.same[name], np.int64) if name in self.same else np.array(self[name], np.int64)

    def lengths(self, name: str) -> Indices:
        """Of a field's texts, where a null has 0."""
        texts = self.varying.get(name) or [self.same[name]]
        return np.broadcast_to([len(text or "") for text in texts], len(self))

    @property
    def rest_bytes(self) -> Indices:
        return np.fromiter(map(len, self.rests), np.int64, len(self))

    @property
    def forks(self) -> NDArray[np.bool_]:
        """These three are as a `Request` has them."""
        return np.where(self.lengths("conversation") == 0, self.numbers("choice") > 0, False)

    @property
    def prompt_tokens(self) -> Indices:
        return (len(self.start) + self.rest_bytes) // TOKEN_BYTES

    @property
    def estimated_tokens(self) -> Indices:
        typical = self.numbers("typical_tokens")
        return np.where(typical > 0, typical, self.numbers("max_tokens"))

    def places(self) -> list[bytes]:
        """Keys that sort them into tree order, among requests with this `start`."""
        fences = self._fences()
        return list(map(fenced, self.rests, fences)) if fences else self.rests

    def shared(self) -> Indices:
        """The tokens that each has in common with the one before. The first has its `start`."""
        return len(self.start) // TOKEN_BYTES + np.array(shared_lengths(self.rests, self._fences()), np.int64)

    def take(self, indices: Sequence[int]) -> Self:
        varying = {name: list(map(values.__getitem__, indices)) for name, values in self.varying.items()}
        return type(self)(self.start, list(map(self.rests.__getitem__, indices)), self.same, varying)

    def slice(self, first: int, end: int) -> Self:
        varying = {name: values[first:end] for name, values in self.varying.items()}
        return type(self)(self.start, self.rests[first:end], self.same, varying)

    def parts(self, start: Packed) -> Iterator[Self]:
        """Small ones, in order, that have this `start`, with which their own begins."""
        sizes = len(self.start) - len(start) + self.rest_bytes + self.lengths("conversation")
        sizes += self.lengths("decoding") * ("decoding" in self.varying)
        part_of = (np.maximum(sizes, _PART_BYTES // _PART_REQUESTS).cumsum() - 1) // _PART_BYTES
        for first, end in pairwise([0, *(np.flatnonzero(np.diff(part_of)) + 1).tolist(), len(self)]):
            part = self.slice(first, end)
            yield type(self)(start, part._behind(start), part.same, part.varying)

    def requests(self) -> Iterator[Request]:
        """A prompt is made only when its turn comes, since all of them would take far more than the columns do."""
        waiting = from_columns(Request, {name: self[name] for name in _FIELDS})[::-1]
        for rest in self.rests:
            (request := waiting.pop()).prompt = self.start + rest
            yield request

    def request(self, index: int) -> Request:
        own = {name: values[index] for name, values in self.varying.items()}
        return Request(prompt=self.start + self.rests[index], **self.same, **own)

    def _behind(self, start: Packed) -> list[Packed]:
        between = self.start[len(start) :]
        return [between + rest for rest in self.rests] if between else self.rests

    def _fences(self) -> list[Fence | None]:
        """Counted from the end of `start`. Empty if none has one."""
        if self.same.get("tenant", "") is None:
            return []
        pairs = zip(self["fixed_tokens"], self["tenant"], strict=True)
        return [None if owner is None else Fence(at - len(self.start) // TOKEN_BYTES, owner) for at, owner in pairs]
