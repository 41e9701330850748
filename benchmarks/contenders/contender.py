"""What the benchmark asks of a contender."""

from typing import NamedTuple, Protocol

from benchmarks.workload import Workload


class Run(NamedTuple):
    seconds: float
    """From token ids in to token ids out. Loading and tokenising are left out for everyone."""
    computed_tokens: int
    """Prompt tokens that went through the model, padding included."""
    answers: list[list[int]]
    """In the rows' order, each with its end token."""


class Contender(Protocol):
    name: str
    shares_prefixes: bool
    """If not, its time grows with the prompt tokens, and can be extrapolated from a sample of the rows."""

    def run(self, workload: Workload) -> Run:
        """Answer every row greedily, starting with nothing cached."""
        ...
