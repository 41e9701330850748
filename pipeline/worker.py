"""One long-lived engine, fed shard after shard."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count

from prefixflow.engine import Completion, EngineError, Request
from prefixflow.pipeline.answers.decoders import Decoders
from prefixflow.pipeline.errors import JobError, RunError
from prefixflow.pipeline.records import Entry, Planned
from prefixflow.pipeline.store.rounds import Effort
from prefixflow.pipeline.workload import Workload

_LOOKAHEAD = 256
"""The next shard is submitted when fewer requests than this are waiting, so that the batch never drains."""


@dataclass
class _Shard:
    size: int
    entries: list[Entry] = field(default_factory=list)


class Worker:
    def __init__(self, workload: Workload, attempt: str) -> None:
        from prefixflow.engine import Engine  # Here, so that importing the pipeline does not import torch.

        started = time.perf_counter()
        model, options = workload.model, workload.options
        try:
            self._engine = Engine(
                model.name,
                revision=model.commit,
                device=model.device,
                dtype=model.dtype,
                attention=options.attention,
                kv_memory=options.kv_memory,
                share=options.cache != "off",
            )
        except EngineError as error:
            raise JobError(str(error)) from None
        end_tokens = self._engine.end_tokens or {model.tokenizer.eos_token_id} - {None}
        self._decoders = Decoders(workload.model_chat.tokenizer, end_tokens)
        self._attempt = attempt
        self._ids = count()
        self._submitted: dict[int, tuple[Planned, _Shard]] = {}
        self._load_seconds = time.perf_counter() - started
        self._engine_seconds = self._decode_seconds = 0.0
        self._reported_discards = 0

    def answer(
        self, shards: Iterable[list[Planned]], on_step: Callable[[int, list[Entry]], None]
    ) -> Iterator[tuple[list[Entry], Effort]]:
        """Each shard's entries, in the shards' order, so that a span is stored before any use of it.

        `on_step` gets the number of tokens that each step ran, and the entries that it finished.
        """
        upcoming = iter(shards)
        started: deque[_Shard] = deque()
        while True:
            while (not started or self._engine.waiting < _LOOKAHEAD) and (requests := next(upcoming, None)):
                started.append(self._submit(requests))
            if not started:
                return
            if len(started[0].entries) == started[0].size:
                yield started.popleft().entries, self._effort()
                continue
            before, finished = self._engine.forward_tokens, []
            for completion in self._step():
                request, shard = self._submitted.pop(completion.id)
                finished.append(self._entry(request, completion))
                shard.entries.append(finished[-1])
            on_step(self._engine.forward_tokens - before, finished)

    def _submit(self, requests: list[Planned]) -> _Shard:
        shard, ready = _Shard(len(requests)), []
        for request, id in zip(requests, self._ids, strict=False):
            self._submitted[id] = request, shard
            decoder = self._decoders.decoder(request.decoding, request.max_tokens, request.seed)
            ready.append(Request(id, request.tokens(), decoder))
        self._engine.submit(ready)
        return shard

    def _step(self) -> list[Completion]:
        engine = self._engine
        started, forward, decoded = time.perf_counter(), engine.forward_tokens, engine.decode_tokens
        try:
            completions = engine.step()
        except EngineError as error:
            raise RunError(str(error)) from error
        seconds = time.perf_counter() - started
        self._engine_seconds += seconds
        self._decode_seconds += seconds * (engine.decode_tokens - decoded) / max(1, engine.forward_tokens - forward)
        return completions

    def _entry(self, request: Planned, completion: Completion) -> Entry:
        outcome = self._decoders.outcome(request.decoding, completion)
        error = outcome.error
        return Entry(
            **request.origin(),
            text=outcome.text,
            probability=outcome.probability,
            scores=outcome.scores,
            finish_reason=completion.finish_reason,
            decode_steps=completion.decode_steps,
            error_code=error.code if error else None,
            error=request.blame(f"row {request.row}", error) if error else None,
            prompt_tokens=completion.computed_tokens + completion.cached_tokens,
            computed_tokens=completion.computed_tokens,
            cached_tokens=completion.cached_tokens,
            completion_tokens=len(completion.tokens),
            decode_tokens=completion.decode_tokens,
            cache="prefix" if completion.cached_tokens else "none",
            span=completion.span if completion.computed_tokens else None,
            used_spans=[use.span for use in completion.uses],
            used_lengths=[use.length for use in completion.uses],
            attempt=self._attempt,
        )

    def _effort(self) -> Effort:
        """What has been spent since the last call."""
        effort = Effort(
            attempt=self._attempt,
            attention=self._engine.attention,
            forward=self._engine.forward,
            load_seconds=self._load_seconds,
            engine_seconds=self._engine_seconds,
            decode_seconds=self._decode_seconds,
            discarded_tokens=self._engine.discarded_tokens - self._reported_discards,
        )
        self._load_seconds = self._engine_seconds = self._decode_seconds = 0.0
        self._reported_discards = self._engine.discarded_tokens
        return effort
