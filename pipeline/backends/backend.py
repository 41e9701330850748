"""The interface of whatever answers requests. Nothing above it asks which back end it has."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from prefixflow.pipeline.caches.database import PrefixSettings
from prefixflow.pipeline.models.model import Model
from prefixflow.pipeline.planning.shards import Shard
from prefixflow.pipeline.records import Answer, Request
from prefixflow.pipeline.worker_stats import WorkerStats


class Work(Protocol):
    """A round, as its back end sees it. Shards and their requests are in tree order."""

    @property
    def shards(self) -> Sequence[Shard]: ...

    @property
    def pending(self) -> Sequence[int]:
        """The shards to answer."""

    @property
    def common_tokens(self) -> int:
        """What all requests begin with."""

    def take(self, shard: int) -> list[Request]:
        """Each of them must get one answer, which may be an error."""

    def follow_ups(self, answered: Sequence[tuple[Request, Answer]]) -> list[Request]:
        """Takes requests that have a `hold`, before their answers are reported. Gives the requests that waited."""


class Progress(NamedTuple):
    answers: Sequence[Answer] = ()
    """In any order, and as soon as they are made."""
    stats: Sequence[WorkerStats] = ()
    forward_tokens: int = 0


class Dispatch(Protocol):
    """A round under way."""

    @property
    def order(self) -> Sequence[int]:
        """The pending shards, about as they will finish."""

    def advance(self) -> Progress:
        """Hand out work, and wait for news. It retries what it can. After a `TransientError` it is called again."""


class Workers(Protocol):
    def wait_until_ready(self) -> None:
        """Raises `JobError` for a model that cannot be had."""

    def dispatch(self, work: Work) -> Dispatch: ...


class Backend(Protocol):
    """Making one loads no weights and sends no request."""

    @property
    def model(self) -> Model: ...

    @property
    def loads_apart(self) -> bool:
        """Whether its workers get ready while this process goes on."""

    def start(self, attempt: str, prefixes: PrefixSettings | None) -> AbstractContextManager[Workers]:
        """`attempt` goes into its answers and stats. `prefixes` is where it may keep KV for later runs."""

    def answer_alone(self, requests: list[Request]) -> list[Answer]:
        """A few requests outside of any round, which may be of several tenants."""
