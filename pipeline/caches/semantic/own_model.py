"""The job's own model as the verifier."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from prefixflow.engine.child import Child, ChildDied
from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.caches.semantic.verifiers import Pair, Verifier, load_cross_encoder
from prefixflow.pipeline.errors import RunError
from prefixflow.pipeline.job.semantic import OWN_MODEL
from prefixflow.pipeline.planning.drafts import Draft
from prefixflow.pipeline.planning.requests import plan_batches
from prefixflow.pipeline.records import TOKEN_BYTES, Entry, Origin, Planned
from prefixflow.pipeline.tables.rows import Row
from prefixflow.pipeline.tasks.task import ask_for
from prefixflow.pipeline.backends.engine.worker import Call, Worker, WorkerSettings
from prefixflow.pipeline.run.checked_job import Workload

_QUESTION = "First text: {}\nSecond text: {}\nDo the two texts mean the same? Answer yes or no."
_YES_OR_NO = Decoding(labels=("yes", "no"), scores=True)
_REQUESTS_AT_ONCE = 32


def choose_verifier(workload: Workload, name: str) -> Verifier:
    """It loads when it first has something to read."""
    return partial(model_doubts, workload) if name == OWN_MODEL else lambda pairs: load_cross_encoder(name)(pairs)


def model_doubts(workload: Workload, pairs: Sequence[Pair]) -> list[float]:
    """The probability of `no`. The engine lives for this call alone, so the run's own finds the memory free."""
    drafts = (_draft(workload, order, pair) for order, pair in enumerate(pairs))
    requests = [record for batch in plan_batches(workload, drafts) for record in batch if isinstance(record, Planned)]
    doubts = [1.0] * len(pairs)
    if not requests:
        return doubts
    longest = max(len(request.prompt) // TOKEN_BYTES + request.max_tokens for request in requests)
    memory = _REQUESTS_AT_ONCE * longest * workload.model.kv_bytes_per_token
    # The pairs may be of several tenants, so they share nothing.
    settings = replace(WorkerSettings.of(workload, "verifier"), share=False, cache=None, kv_memory=memory)
    answer = _answer_in_child if workload.options.isolates(settings.device) else _answer
    for entry in answer(settings, requests):
        if entry.scores:
            doubts[entry.order] = json.loads(entry.scores)["no"]
    return doubts


def _answer(settings: WorkerSettings, requests: list[Planned]) -> list[Entry]:
    worker = Worker(settings, 0)
    entries = worker.work(Call(requests)).entries
    while len(entries) < len(requests):
        entries += worker.work(Call()).entries
    return entries


def _answer_in_child(settings: WorkerSettings, requests: list[Planned]) -> list[Entry]:
    """PyTorch here would keep the card's memory for itself, where the run's own child could not have it."""
    try:
        with Child() as child:
            return child.call(partial(_answer, settings, requests))
    except ChildDied as death:
        raise RunError(f"the semantic cache's verifier died: {death}") from None


def _draft(workload: Workload, order: int, pair: Pair) -> Draft:
    chat = workload.chat
    question = _QUESTION.format(*(json.dumps(text, ensure_ascii=False) for text in pair))
    content = chat.tokenizer.escape(question) if chat.raw else question
    ask = ask_for([{"role": "user", "content": content}], (), _YES_OR_NO, chat)
    task = workload.tasks[0]
    return Draft(Origin(order=order, row=order, task=task.name), task, Row(order, f"pair {order}", {}), ask)
