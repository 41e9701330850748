"""The work that every contender gets: the same token ids, limits and end tokens."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np


class Row(NamedTuple):
    prompt: list[int]
    max_tokens: int


@dataclass(frozen=True, slots=True)
class Workload:
    name: str
    rows: list[Row]
    end_tokens: frozenset[int] = frozenset()
    """With none, every answer runs to its limit."""

    @property
    def prompt_tokens(self) -> int:
        return sum(len(row.prompt) for row in self.rows)

    @property
    def window(self) -> int:
        """The longest prompt with its answer."""
        return max(len(row.prompt) + row.max_tokens for row in self.rows)

    def sample(self, tokens: int) -> list[int]:
        """The indices of rows that hold about this many prompt tokens, spread evenly from short to long."""
        count = min(len(self.rows), max(1, len(self.rows) * tokens // self.prompt_tokens))
        by_length = np.argsort([len(row.prompt) for row in self.rows], kind="stable")
        return sorted(int(part[len(part) // 2]) for part in np.array_split(by_length, count))

    def take(self, indices: list[int]) -> "Workload":
        return replace(self, rows=[self.rows[index] for index in indices])
