"""One long-lived engine. It knows requests and nothing of shards or files, so it can run on any machine."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from prefixflow.engine import Completion, EngineError, Request
from prefixflow.pipeline.backends.engine.decoders import Decoders
from prefixflow.pipeline.caches.database import PrefixSettings
from prefixflow.pipeline.errors import JobError, RunError
from prefixflow.pipeline.models.folder import ModelFolder, unchanged
from prefixflow.pipeline.prompts.tokenizer import ModelTokenizer
from prefixflow.pipeline.records import Entry, Planned
from prefixflow.pipeline.worker_stats import Effort
from prefixflow.pipeline.run.checked_job import Workload

LOOKAHEAD = 256
"""A worker wants its next shard when fewer requests than this are waiting, so that its batch never drains."""
_REPORT_SECONDS = 0.2
_QUEUED = 2048
"""The engine's queue is topped up to this between steps: taking in a whole shard at once would leave a card idle."""


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    model: str
    commit: str | None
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
    attempt: str
    cache: PrefixSettings | None
    """Where prefixes are stored, if they are."""

    @classmethod
    def of(cls, workload: Workload, attempt: str, cache: PrefixSettings | None = None) -> Self:
        model, options = workload.model, workload.options
        return cls(
            model=model.name,
            commit=model.commit,
            adapter=model.adapter.pinned if model.adapter else None,
            folders=model.folders,
            model_options=model.options,
            device=model.device,
            dtype=model.dtype,
            attention=options.attention,
            kv_memory=options.kv_memory,
            share=options.cache != "off",
            tokenizer=workload.model_chat.tokenizer,
            end_tokens=model.end_tokens,
            attempt=attempt,
            cache=cache,
        )


class Call(NamedTuple):
    requests: Sequence[Planned] = ()
    follow_ups: Sequence[Planned] = ()
    """They run first, on the KV that is held for them."""
    released: Sequence[int] = ()
    """The order of each answered request whose KV need be held no longer."""


class Report(NamedTuple):
    """What a worker has done since its last report."""

    entries: list[Entry]
    effort: Effort
    forward_tokens: int
    waiting: int
    calls: int = 1
    """How many calls it answers. A worker that goes on by itself may have had none, or several."""


class Worker:
    def __init__(self, settings: WorkerSettings, number: int) -> None:
        # Here, so that importing the pipeline does not import torch.
        from prefixflow.engine import Engine
        from prefixflow.pipeline.caches.prefixes import PrefixCache

        started = time.perf_counter()
        self._prefixes = PrefixCache(settings.cache) if settings.cache else None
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
        self._backlog: deque[Planned] = deque()
        self._submitted: dict[int, Planned] = {}
        self._idle = Effort(attempt=settings.attempt, worker=number, attention=engine.attention, forward=engine.forward)
        self._effort = replace(self._idle, load_seconds=time.perf_counter() - started)

    @property
    def can_go_on(self) -> bool:
        """Whether it has work that needs no further call."""
        return self._is_busy and not self._engine.is_stalled

    def work(self, call: Call) -> Report:
        """Take on the requests, and run for a moment: until it is time to report, or to ask for more."""
        engine, entries = self._engine, list[Entry]()
        engine.follow([self._take(request) for request in call.follow_ups], call.released)
        self._backlog += call.requests
        forward, had_enough = engine.forward_tokens, self._waiting >= LOOKAHEAD
        deadline = time.perf_counter() + _REPORT_SECONDS
        while self._is_busy:
            self._top_up()
            entries += [self._entry(self._submitted.pop(completion.id), completion) for completion in self._step()]
            if engine.is_stalled or time.perf_counter() > deadline or (had_enough and self._waiting < LOOKAHEAD):
                break
        effort, self._effort = self._effort, replace(self._idle)
        return Report(entries, effort, engine.forward_tokens - forward, self._waiting)

    @property
    def _waiting(self) -> int:
        return self._engine.waiting + len(self._backlog)

    @property
    def _is_busy(self) -> bool:
        return self._engine.busy or bool(self._backlog)

    def _top_up(self) -> None:
        if (count := min(len(self._backlog), _QUEUED - self._engine.waiting)) > 0:
            self._engine.submit([self._take(self._backlog.popleft()) for _ in range(count)])

    def _take(self, request: Planned) -> Request:
        self._submitted[request.order] = request
        decoder = self._decoders.decoder(request.decoding, request.max_tokens, request.seed)
        tokens = request.tokens()
        keep = self._prefixes.storable(tokens[: request.keep]) if request.keep and self._prefixes else 0
        return Request(request.order, tokens, decoder, request.fence, keep, request.hold)

    def _step(self) -> list[Completion]:
        engine, effort, started = self._engine, self._effort, time.perf_counter()
        forward, decoded, discarded = engine.forward_tokens, engine.decode_tokens, engine.discarded_tokens
        in_graphs, eager = engine.graph_steps, engine.eager_steps
        try:
            completions = engine.step()
        except EngineError as error:
            raise RunError(str(error)) from error
        seconds = time.perf_counter() - started
        effort.engine_seconds += seconds
        effort.decode_seconds += seconds * (engine.decode_tokens - decoded) / max(1, engine.forward_tokens - forward)
        effort.discarded_tokens += engine.discarded_tokens - discarded
        effort.graph_steps += engine.graph_steps - in_graphs
        effort.eager_steps += engine.eager_steps - eager
        if self._prefixes:
            self._prefixes.after_step(engine.forward_tokens - forward, seconds)
        return completions

    def _entry(self, request: Planned, completion: Completion) -> Entry:
        outcome = self._decoders.outcome(request.decoding, completion, request.must_end)
        error = outcome.error
        return Entry(
            **request.origin(),
            text=outcome.text,
            probability=outcome.probability,
            scores=outcome.scores,
            reasoning=outcome.reasoning,
            reasoning_tokens=len(completion.thought),
            finish_reason=completion.finish_reason,
            decode_steps=completion.decode_steps,
            error_code=error.code if error else None,
            error=request.blame(f"row {request.row}", error) if error else None,
            prompt_tokens=completion.computed_tokens + completion.cached_tokens,
            computed_tokens=completion.computed_tokens,
            cached_tokens=completion.cached_tokens,
            completion_tokens=len(completion.thought) + len(completion.tokens),
            decode_tokens=completion.decode_tokens,
            cache="prefix" if completion.cached_tokens else "none",
            key=b"" if request.is_sensitive else request.key,
            span=completion.span if completion.computed_tokens else None,
            used_spans=[use.span for use in completion.uses],
            used_lengths=[use.length for use in completion.uses],
            attempt=self._attempt,
        )
