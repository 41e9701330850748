"""Requests, their answers and what those took, as they pass between the layers and as a run stores them."""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import repeat
from operator import attrgetter
from typing import Any, Literal, TypeVar

import numpy as np
import pyarrow as pa
from more_itertools import consume

from prefixflow.engine.tree import Fence, Tokens

Packed = bytes
"""Token ids as big-endian 32-bit integers, so that bytes sort in the order of the prefix tree."""
Scores = list[tuple[str, float]]
"""Each label with its share of the probability, best first."""
Logprobs = list[list[tuple[bytes, float]]]
"""For each token of an answer: its bytes and log-probability, and then those of the likeliest tokens."""


@dataclass(slots=True)
class Origin:
    """What a request is for."""

    order: int
    """Its place among the round's requests, in input order."""
    row: int
    task: str
    item: int | None = None
    choice: int = 0
    """Which of several answers to one prompt it is."""
    stage: str = "answer"
    chunk_start: int | None = None
    chunk_end: int | None = None
    truncated_tokens: int = 0
    tenant: str | None = None
    is_sensitive: bool = False
    is_follow_up: bool = False
    """It was made from an answer of its own shard, ahead of the round that will plan it."""

    @property
    def is_final(self) -> bool:
        """It asks for the task's answer, for the first or the second time, and not for a note."""
        return self.stage in ("answer", "retry")

    def origin(self) -> tuple[Any, ...]:
        """The first arguments of a request or an answer that is for the same."""
        return _origin_of(self)

    def blame(self, place: str, cause: Exception | str) -> str:
        """An error's sentence. `place` names the row."""
        part = "" if self.is_final else f", characters {self.chunk_start} to {self.chunk_end} ({self.stage})"
        item = "" if self.item is None else f", item {self.item}"
        return f"task '{self.task}', {place}{item}{part}: {cause}"


@dataclass(slots=True, kw_only=True)
class Request(Origin):
    decoding: str
    """A `Decoding` as JSON. What differs from row to row is kept out of it, so that Parquet stores it once."""
    max_tokens: int
    """The most that it may write, any thought included."""
    typical_tokens: int = 0
    """If the user gave no limit: about how many it will write, at most."""
    seed: int
    prompt: Packed
    conversation: str | None = None
    """For a back end that reads no tokens: the prompt's messages and its tools, as a JSON pair."""
    fixed_tokens: int = 0
    """So many of them are the job's own text. Only counted for a job with tenants or sensitive rows."""
    key: bytes | None = None
    """What the caches know it by, if they are in use."""
    keep: int = 0
    """The length of the prefix whose KV its worker should store."""
    hold: int = 0
    """If above 0, other tasks wait for its answer and share its prompt: see the engine's `Request.hold`."""
    branch_points: list[int] | None = None
    """For a model that uses them: the lengths at which its follow-ups and the round's later requests part from it."""

    @property
    def fence(self) -> Fence | None:
        return None if self.tenant is None else Fence(self.fixed_tokens, self.tenant)

    @property
    def forks(self) -> bool:
        """It is a later choice that goes on from the first one's prompt. A server is sent the prompt for each."""
        return self.choice > 0 and self.conversation is None

    @property
    def must_end(self) -> bool:
        """Only the user's own limit may cut an answer short."""
        return self.typical_tokens > 0

    @property
    def estimated_tokens(self) -> int:
        """What it is taken to write, until that is measured."""
        return self.typical_tokens or self.max_tokens

    @property
    def length(self) -> int:
        """Of the prompt, in tokens."""
        return len(self.prompt) // TOKEN_BYTES

    @property
    def size(self) -> int:
        """Of the prompt, in bytes of memory."""
        return len(self.prompt) + len(self.conversation or "")

    def tokens(self) -> Tokens:
        return unpacked(self.prompt)


@dataclass(slots=True, kw_only=True)
class Answer(Origin):
    """A request's answer or error, and its accounting."""

    text: str | None = None
    finish_reason: str | None = None
    probability: float | None = None
    scores: Scores | None = None
    logprobs: Logprobs | None = None
    reasoning: str | None = None
    reasoning_tokens: int = 0
    """They are among the completion tokens."""
    decode_steps: int = 0
    error_code: str | None = None
    error: str | None = None
    prompt_tokens: int = 0
    computed_tokens: int = 0
    cached_tokens: int = 0
    skipped_tokens: int = 0
    completion_tokens: int = 0
    decode_tokens: int = 0
    cache: str = "none"
    matched_run_id: str | None = None
    matched_row: int | None = None
    similarity: float | None = None
    """These three say whose answer it is, if the model did not give it for this request."""
    cache_write_tokens: int = 0
    """Of the computed ones: those that a provider billed for storing."""
    usd: float | None = None
    counted_by: str = "engine"
    """Or `server`, or `nobody` if its reply had no usage, so that its token counts are unknown."""
    is_waiting: bool = False
    """It only stands for requests that are put off to a later round, and is in no result or ledger."""
    repeats: int | None = None
    """For a duplicate: the order of the request whose answer it takes."""
    key: bytes | None = None
    """That of its request, if the model gave it."""
    span: int | None = None
    used_spans: list[int] = field(default_factory=list)
    used_lengths: list[int] = field(default_factory=list)
    attempt: str | None = None
    """The start of the command that ran it."""
    shared_tokens: int = 0
    amortized_tokens: float = 0.0
    """These two depend on every other request, so they are filled in when the run ends."""

    @property
    def is_retried(self) -> bool:
        """It is a first try that the model wrote, and that breaks its schema."""
        return self.error_code == "invalid_answer" and self.stage == "answer" and self.text is not None

    @property
    def confidence(self) -> float | None:
        """Its label's share among the labels. A server gives only the label's probability."""
        return self.scores[0][1] if self.scores else self.probability

    @property
    def fails_its_row(self) -> bool:
        return bool(self.error_code) and self.stage != "rejected"

    @property
    def cause(self) -> str:
        """The error of a request that ran, without its task and row."""
        return (self.error or "").removeprefix(self.blame(f"row {self.row}", ""))

    def count_prompt_once(self) -> None:
        """The first choice has the prompt. What a later one runs of it is work beyond the prompt."""
        if self.choice and self.counted_by == "engine":
            self.decode_tokens += self.computed_tokens
            self.prompt_tokens = self.computed_tokens = self.cached_tokens = self.skipped_tokens = 0
            self.truncated_tokens, self.cache = 0, "none"
            self.span, self.used_spans, self.used_lengths = None, [], []


@dataclass(kw_only=True)
class WorkerStats:
    attempt: str
    worker: int
    attention: str = ""
    forward: str = ""
    load_seconds: float = 0.0
    engine_seconds: float = 0.0
    decode_seconds: float = 0.0
    """Of the engine's: each step is divided by its tokens."""
    discarded_tokens: int = 0
    """Tokens that went through the model, but belong to no stored answer."""
    graph_steps: int = 0
    eager_steps: int = 0
    requests: int = 0
    retries: int = 0
    cache_reports: int = 0
    """These three are a server's: the requests sent, those that repeat one, and replies that count cached tokens."""

    def blank(self) -> "WorkerStats":
        """Of the same worker, with nothing spent."""
        return WorkerStats(attempt=self.attempt, worker=self.worker, attention=self.attention, forward=self.forward)


_SUMMED = (
    *("load_seconds", "engine_seconds", "decode_seconds", "discarded_tokens", "graph_steps", "eager_steps"),
    *("requests", "retries", "cache_reports"),
)


def summed(stats: Iterable[WorkerStats]) -> list[WorkerStats]:
    """One for each worker of each attempt."""
    sums: dict[tuple[str, int], WorkerStats] = {}
    for each in stats:
        total = sums.get(key := (each.attempt, each.worker)) or each.blank()
        sums[key] = replace(total, **{name: getattr(total, name) + getattr(each, name) for name in _SUMMED})
    return list(sums.values())


def elapsed(stats: Iterable[WorkerStats], phase: Literal["load_seconds", "engine_seconds"]) -> float:
    """Workers run side by side and attempts one after another, so each attempt counts its slowest worker."""
    slowest: defaultdict[str, float] = defaultdict(float)
    for each in summed(stats):
        slowest[each.attempt] = max(slowest[each.attempt], getattr(each, phase))
    return sum(slowest.values())


TOKEN_BYTES = 4
KEY_BYTES = 16
WITHHELD = "(sensitive)"
"""What stands for a sensitive row's text outside of the results."""
_origin_of: Callable[[Origin], tuple[Any, ...]] = attrgetter(*(member.name for member in fields(Origin)))
_ARROW_TYPES: dict[Any, pa.DataType] = {
    bool: pa.bool_(),
    int: pa.int64(),
    int | None: pa.int64(),
    float: pa.float64(),
    float | None: pa.float64(),
    str: pa.string(),
    str | None: pa.string(),
    bytes: pa.large_binary(),
    bytes | None: pa.large_binary(),
    Scores | None: pa.map_(pa.string(), pa.float64()),
    Logprobs | None: pa.list_(pa.map_(pa.binary(), pa.float64())),
    list[int] | None: pa.list_(pa.int64()),
    list[int]: pa.list_(pa.int64()),
}

Record = TypeVar("Record", bound=Origin)


def packed(tokens: Sequence[int]) -> Packed:
    return struct.pack(f">{len(tokens)}i", *tokens)


def unpacked(tokens: Packed) -> Tokens:
    return np.frombuffer(tokens, ">i4").astype(np.int32)


def schema_of(kind: type[Origin]) -> pa.Schema:
    return pa.schema([(member.name, _ARROW_TYPES[member.type]) for member in fields(kind)])


def to_table(records: Sequence[Origin], schema: pa.Schema) -> pa.Table:
    return pa.table(
        [to_array(list(map(attrgetter(field.name), records)), field.type) for field in schema], schema=schema
    )


def to_array(values: list[Any], kind: pa.DataType) -> "pa.Array[Any]":
    """Most columns have one value for all rows."""
    if len(values) > 1 and not pa.types.is_nested(kind) and are_all_equal(values):
        value: Any = pa.scalar(values[0], kind)
        same: pa.Array[Any] = pa.repeat(value, len(values))
        return same
    return pa.array(values, kind)


def are_all_equal(values: list[Any]) -> bool:
    return values[0] == values[-1] and values.count(values[0]) == len(values)


def from_batches(kind: type[Record], batches: Iterable[pa.RecordBatch]) -> Iterator[Record]:
    for batch in batches:
        yield from from_columns(kind, dict(zip(batch.schema.names, map(python_list, batch.columns), strict=True)))


def from_columns(kind: type[Record], columns: Mapping[str, Sequence[Any]]) -> list[Record]:
    """A field at a time, which takes a third of the time that making each record by itself does."""
    records = list(map(object.__new__, repeat(kind, len(next(iter(columns.values()))))))
    for member in fields(kind):
        if (values := columns.get(member.name)) is None:
            values = [member.default_factory() if callable(member.default_factory) else member.default for _ in records]
        consume(map(getattr(kind, member.name).__set__, records, values))
    return records


def python_list(column: "pa.Array[Any]") -> list[Any]:
    """`to_pylist`, by the quicker way where there is one."""
    if column.null_count == len(column):
        return [None] * len(column)
    if column.null_count or pa.types.is_nested(column.type):
        return column.to_pylist()
    values: list[Any] = column.to_numpy(zero_copy_only=False).tolist()
    return values
