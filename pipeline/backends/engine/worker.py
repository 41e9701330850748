"""One long-lived engine. It knows requests and nothing of shards or files, so it can run on any machine."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from prefixflow.engine import Completion, EngineError
from prefixflow.engine import Request as EngineRequest
from prefixflow.pipeline.backends.engine.decoders import Decoders
from prefixflow.pipeline.caches.database import PrefixSettings
from prefixflow.pipeline.errors import JobError, RunError
from prefixflow.pipeline.models.folder import ModelFolder, unchanged
from prefixflow.pipeline.prompts.tokenizer import ModelTokenizer
from prefixflow.pipeline.records import Answer, Request, WorkerStats

if TYPE_CHECKING:
    from prefixflow.pipeline.caches.prefixes import PrefixCache

LOOKAHEAD = 256
"""A worker wants its next shard when fewer requests than this are waiting, so that its batch never drains."""
_REPORT_SECONDS = 0.2
_QUEUED = 2048
"""The engine's queue is topped up to this between steps: taking in a whole shard at once would leave a card idle."""


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    model: str
    commit: str | None
    """The hub commit. Weights load from it, even if the branch has moved since."""
    adapter: str | None
    folders: Sequence[ModelFolder]
    model_options: dict[str, Any] = field(repr=False)
    device: str
    dtype: str
    attention: str
    kv_memory: int | None
    share: bool
    tokenizer: ModelTokenizer
    end_tokens: frozenset[int]
    attempt: str = ""
    cache: PrefixSettings | None = None
    """Where prefixes are stored, if they are."""


class Call(NamedTuple):
    requests: Sequence[Request] = ()
    follow_ups: Sequence[Request] = ()
    """They run first, on the KV that is held for them."""
    released: Sequence[int] = ()
    """The order of each answered request whose KV need be held no longer."""
    attempts: Sequence[tuple[str, PrefixSettings | None]] = ()
    """For a worker that outlives its first run: whose requests these are, and where their prefixes are stored."""


class Report(NamedTuple):
    """What a worker has done since its last report."""

    answers: list[Answer]
    stats: WorkerStats
    forward_tokens: int
    waiting: int
    calls: int = 1
    """How many calls it answers. A worker that goes on by itself may have had none, or several."""


class Worker:
    def __init__(self, settings: WorkerSettings, number: int) -> None:
        # Here, so that importing the pipeline does not import torch.
        from prefixflow.engine import Engine

        started = time.perf_counter()
        self._prefixes = _prefix_cache(settings.cache)
        try:
            with unchanged(settings.folders):
                self._engine = engine = Engine(
                    settings.model,
                    revision=settings.commit,
                    adapter=settings.adapter,
                    model_options=settings.model_options,
                    device=settings.device,
                    dtype=settings.dtype,
                    attention=settings.attention,
                    kv_memory=settings.kv_memory,
                    share=settings.share,
                    prefixes=self._prefixes,
                )
        except EngineError as error:
            raise JobError(str(error)) from None
        self._decoders = Decoders(settings.tokenizer, settings.end_tokens)
        self._attempt = settings.attempt
        self._backlog: deque[Request] = deque()
        self._submitted: dict[int, Request] = {}
        self._stats = WorkerStats(attempt=settings.attempt, worker=number, load_seconds=time.perf_counter() - started)
        self._stats.attention, self._stats.forward = engine.attention, engine.forward

    @property
    def can_go_on(self) -> bool:
        """Whether it has work that needs no further call."""
        return self._is_busy and not self._engine.is_stalled

    def work(self, call: Call) -> Report:
        """Take on the requests, and run for a moment: until it is time to report, or to ask for more."""
        engine, answers = self._engine, list[Answer]()
        for attempt, cache in call.attempts:
            if attempt != self._attempt:
                self._attempt = self._stats.attempt = attempt
                self._prefixes = _prefix_cache(cache)
                engine.use_prefixes(self._prefixes)
        engine.follow([self._take(request) for request in call.follow_ups], call.released)
        self._backlog += call.requests
        forward, had_enough = engine.forward_tokens, self._waiting >= LOOKAHEAD
        deadline = time.perf_counter() + _REPORT_SECONDS
        while self._is_busy:
            self._top_up()
            answers += [self._answer(self._submitted.pop(completion.id), completion) for completion in self._step()]
            if engine.is_stalled or time.perf_counter() > deadline or (had_enough and self._waiting < LOOKAHEAD):
                break
        stats, self._stats = self._stats, self._stats.blank()
        return Report(answers, stats, engine.forward_tokens - forward, self._waiting)

    @property
    def _waiting(self) -> int:
        return self._engine.waiting + len(self._backlog)

    @property
    def _is_busy(self) -> bool:
        return self._engine.busy or bool(self._backlog)

    def _top_up(self) -> None:
        if (count := min(len(self._backlog), _QUEUED - self._engine.waiting)) > 0:
            self._engine.submit([self._take(self._backlog.popleft()) for _ in range(count)])

    def _take(self, request: Request) -> EngineRequest:
        self._submitted[request.order] = request
        decoder = self._decoders.decoder(request.decoding, request.max_tokens, request.seed)
        tokens = request.tokens()
        keep = self._prefixes.storable(tokens[: request.keep]) if request.keep and self._prefixes else 0
        return EngineRequest(
            request.order, tokens, decoder, request.fence, keep, request.hold, request.branch_points or ()
        )

    def _step(self) -> list[Completion]:
        engine, stats, started = self._engine, self._stats, time.perf_counter()
        forward, decoded, discarded = engine.forward_tokens, engine.decode_tokens, engine.discarded_tokens
        in_graphs, eager = engine.graph_steps, engine.eager_steps
        try:
            completions = engine.step()
        except EngineError as error:
            raise RunError(str(error)) from error
        seconds = time.perf_counter() - started
        stats.engine_seconds += seconds
        stats.decode_seconds += seconds * (engine.decode_tokens - decoded) / max(1, engine.forward_tokens - forward)
        stats.discarded_tokens += engine.discarded_tokens - discarded
        stats.graph_steps += engine.graph_steps - in_graphs
        stats.eager_steps += engine.eager_steps - eager
        if self._prefixes:
            self._prefixes.after_step(engine.forward_tokens - forward, seconds)
        return completions

    def _answer(self, request: Request, completion: Completion) -> Answer:
        answer = Answer(
            *request.origin(),
            reasoning_tokens=len(completion.thought),
            finish_reason=completion.finish_reason,
            decode_steps=completion.decode_steps,
            prompt_tokens=completion.computed_tokens + completion.cached_tokens,
            computed_tokens=completion.computed_tokens,
            cached_tokens=completion.cached_tokens,
            completion_tokens=len(completion.thought) + len(completion.tokens),
            decode_tokens=completion.decode_tokens,
            cache="prefix" if completion.cached_tokens else "none",
            key=request.key,
            span=completion.span if completion.computed_tokens else None,
            used_spans=[use.span for use in completion.uses],
            used_lengths=[use.length for use in completion.uses],
            attempt=self._attempt,
        )
        return self._decoders.read(request.decoding, completion, answer, request.must_end)


def _prefix_cache(settings: PrefixSettings | None) -> "PrefixCache | None":
    from prefixflow.pipeline.caches.prefixes import PrefixCache

    return PrefixCache(settings) if settings else None
