"""The interface of whatever answers requests. Nothing above it asks which back end it has."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from prefixflow.pipeline.caches.database import PrefixSettings
from prefixflow.pipeline.models.model import Model
from prefixflow.pipeline.planning.shards import Shard
from prefixflow.pipeline.planning.traffic import Traffic
from prefixflow.pipeline.prices.expectation import Expected
from prefixflow.pipeline.records import Answer, Request, WorkerStats


class Attempt(NamedTuple):
    """One command's part of a run."""

    name: str
    """It goes into answers and stats."""
    folder: Path
    """For what a back end must remember across attempts."""
    sync: Callable[[], None]
    """Makes what is in that folder last, if the run is kept in an object store."""
    prefixes: PrefixSettings | None
    """Where it may keep KV for later runs."""


class Work(Protocol):
    """A round, as its back end sees it. Shards and their requests are in tree order."""

    shards: list[Shard]
    pending: list[int]
    """The shards to answer."""
    common_tokens: int
    """What all requests begin with."""

    def take(self, shard: int) -> list[Request]:
        """Each of them must get one answer, which may be an error."""

    def follow_ups(self, answered: Sequence[tuple[Request, Answer]]) -> list[Request]:
        """Takes requests that have a `hold`, before their answers are reported. Gives the requests that waited."""


class Progress(NamedTuple):
    answers: Sequence[Answer] = ()
    """In any order, and as soon as they are made. JSON in which `Schema.fault` finds one is an `invalid_answer`."""
    stats: Sequence[WorkerStats] = ()
    forward_tokens: int = 0
    is_paid: bool = False
    """The answers cost money, so they are stored before the next `advance`."""


class Dispatch(Protocol):
    """A round under way."""

    order: list[int]
    """The pending shards, about as they will finish."""

    def advance(self) -> Progress:
        """Hand out work, and wait for news. It retries what it can. After a `TransientError` it is called again."""


class Workers(Protocol):
    def wait_until_ready(self) -> None:
        """Raises `JobError` for a model that cannot be had."""

    def dispatch(self, work: Work) -> Dispatch: ...


class Backend(Protocol):
    """Making one loads no weights and sends no request."""

    model: Model

    def expect(self, traffic: Traffic) -> Expected | None:
        """What it will count and bill for these requests, if that is not exactly the plan's count."""

    def start(self, attempt: Attempt) -> AbstractContextManager[Workers]:
        """It does not wait for them."""

    def answer_alone(self, requests: list[Request]) -> list[Answer]:
        """A few requests outside of any round, which may be of several tenants."""
