"""A round's requests as numbers, in tree order: all that pricing and sizing need."""

import zlib
from array import array
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from prefixflow.engine.step import Indices
from prefixflow.pipeline.answers.decoding import load_decoding
from prefixflow.pipeline.planning.branches import Branch, deepest_branches
from prefixflow.pipeline.planning.columns import RequestColumns
from prefixflow.pipeline.tasks.prompt import Prompt


@dataclass(frozen=True)
class Traffic:
    order: Indices
    """Each request's place in input order."""
    row: Indices
    length: Indices
    shared: Indices
    """Tokens in common with the request before."""
    output: Indices
    head: Indices
    """Names its schema and tools, which a provider puts ahead of the prompt. 0 for neither."""
    thinks: Indices

    @classmethod
    def of(cls, columns: dict[str, Indices]) -> Self:
        """A column that is not given is all zeros."""
        return cls(**{field.name: np.zeros_like(columns["order"]) for field in fields(cls)} | columns)

    @property
    def is_parted(self) -> bool:
        return bool((self.head[1:] != self.head[:-1]).any())

    def only(self, kept: NDArray[np.bool_]) -> Self:
        return self._take(np.flatnonzero(kept))

    def by_head(self) -> Self:
        """One tree for each head, one after another."""
        trees = self._take(self.head.argsort(kind="stable"))
        return replace(trees, shared=np.where(trees.head == np.roll(trees.head, 1), trees.shared, 0))

    @cached_property
    def deepest(self) -> list[Branch]:
        """For each request, the deepest branch above it."""
        return deepest_branches(self.shared.tolist())

    def kv_tokens(self, batch: int) -> int:
        """The most slots in use when `batch` neighbors run together."""
        if not len(self.length):
            return 0
        own = np.concatenate([[0], (self.length - self.shared + self.output).cumsum()])
        first = np.arange(len(self.length))
        return int((self.shared + own[np.minimum(first + batch, len(first))] - own[first]).max())

    def _take(self, places: Indices) -> Self:
        """Two requests share the least that any neighbors between them do."""
        columns = {field.name: getattr(self, field.name)[places] for field in fields(self)}
        columns["shared"][1:] = np.minimum.reduceat(np.append(self.shared, 0), places + 1)[:-1]
        columns["shared"][:1] = 0
        return type(self)(**columns)


class TrafficLog:
    def __init__(self) -> None:
        self._parts, self._marks = [np.zeros((6, 0), np.int64)], array("q")

    def mark(self, order: int, prompt: Prompt) -> None:
        """In input order, each request that has a schema, tools or a thought."""
        head = zlib.crc32(ascii(prompt.tools).encode() if prompt.tools else b"", _schema_head(prompt.decoding.stored))
        self._marks.extend((order, head, bool(prompt.decoding.thinking)))

    def add(self, part: RequestColumns, shared: Indices) -> None:
        columns = part.numbers("order"), part.numbers("row"), part.prompt_tokens, shared, part.estimated_tokens
        self._parts.append(np.array([*columns, part.forks], np.int64))

    def traffic(self) -> Traffic:
        """A fork is only more output of its first choice's request."""
        *numbers, output, forks = np.concatenate(self._parts, axis=1)
        own = np.flatnonzero(forks == 0)
        columns = [*(each[own] for each in numbers), np.add.reduceat(output, own)]
        marks = np.array(self._marks, np.int64).reshape(-1, 3).T
        by_order = np.zeros((2, 1 + max(columns[0].max(initial=0), marks[0].max(initial=0))), np.int64)
        by_order[:, marks[0]] = marks[1:]
        return Traffic(*columns, *by_order[:, columns[0]])


@lru_cache(maxsize=1024)
def _schema_head(stored: str) -> int:
    """Labels stand in the prompt, and need no schema at a provider."""
    decoding = load_decoding(stored)
    schema = None if decoding.is_label_list else decoding.json_schema
    return 0 if schema is None else zlib.crc32(ascii(schema).encode())
