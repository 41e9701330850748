"""Runs a job whose answers are constrained, in turn with vLLM on the requests that the job planned."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from benchmarks.contenders.vllm_peer import ConstrainedRow, TextRun, VllmPeer
from benchmarks.errors import BenchmarkError
from prefixflow.pipeline import Job, run_job
from prefixflow.pipeline.answers.decoding import load_decoding
from prefixflow.pipeline.backends.engine.worker import Call, Report, Worker
from prefixflow.pipeline.records import Request

OURS = "prefixflow"


@dataclass(frozen=True, slots=True)
class Contest:
    name: str
    job: Job
    column: str
    """Of the results, with the answers."""
    score: Callable[[list[str | None]], dict[str, float]]
    meaning: Callable[[str | None], object]
    """What two answers must have in common to be the same. None if there is no answer."""


def run_contest(contest: Contest, peers: Sequence[VllmPeer], repeats: int, kv_gib: int) -> dict[str, Any]:
    """Time each contender once a round, so that a slow spell of the machine falls on all."""
    runs: dict[str, list[TextRun]] = {OURS: []} | {peer.name: [] for peer in peers}
    for repeat in range(1, repeats + 1):
        run, rows = _run_job(contest, kv_gib)
        runs[OURS].append(run)
        for peer in peers:
            if repeat == 1:
                peer.run_constrained(_warm_up(rows))
            runs[peer.name].append(peer.run_constrained(rows))
        times = ", ".join(f"{name} {own[-1].seconds:.2f} s" for name, own in runs.items())
        print(f"{contest.name}, round {repeat} of {repeats}: {times}", file=sys.stderr)
    standings = [_standing(contest, name, own, runs[OURS]) for name, own in runs.items()]
    return {
        "task": contest.name,
        "rows": len(rows),
        "prompt_tokens": sum(len(row.prompt) for row in rows),
        "standings": standings,
        "ratio_to_best_vllm": min((standing["ratio"] for standing in standings[1:]), default=None),
    }


def _run_job(contest: Contest, kv_gib: int) -> tuple[TextRun, list[ConstrainedRow]]:
    """The run, and what its worker was asked. The summary's engine seconds would leave out compiling the grammars."""
    work, requests, spells = Worker.work, list[Request](), list[float]()

    def watched(worker: Worker, call: Call) -> Report:
        requests.extend(call.requests)
        start = time.perf_counter()
        report = work(worker, call)
        spells.append(time.perf_counter() - start)
        return report

    with TemporaryDirectory() as folder, patch.object(Worker, "work", watched):
        result = run_job(contest.job, folder, cache="prefix", device="cpu", dtype="float32", kv_memory=kv_gib * 2**30)
        run = TextRun(sum(spells), result.summary["computed_tokens"], result.results[contest.column].to_list())
    requests.sort(key=lambda request: request.row)
    if [request.row for request in requests] != list(range(len(run.answers))):
        raise BenchmarkError(f"{contest.name}: not every row became one request: {result.summary['errors']}")
    return run, [_for_vllm(request) for request in requests]


def _for_vllm(request: Request) -> ConstrainedRow:
    prompt, decoding = request.tokens().tolist(), load_decoding(request.decoding)
    if not decoding.labels:
        return ConstrainedRow(prompt, request.max_tokens, {"json": decoding.json_schema})
    # No limit cuts a label short in prefixflow. vLLM may spell one in more tokens, at worst one for each byte.
    return ConstrainedRow(
        prompt, max(len(label.encode()) for label in decoding.labels) + 1, {"choice": decoding.labels}
    )


def _warm_up(rows: list[ConstrainedRow]) -> list[ConstrainedRow]:
    """Short rows that compile every grammar, and reach batched prefill and decode."""
    each_grammar = {json.dumps(row.constraint): row for row in rows}
    return [ConstrainedRow(row.prompt[-16:], 4, row.constraint) for row in [*rows[:3], *each_grammar.values()]]


def _standing(contest: Contest, name: str, runs: list[TextRun], ours: list[TextRun]) -> dict[str, Any]:
    seconds = statistics.median(run.seconds for run in runs)
    scores = [contest.score(run.answers) for run in runs]
    expected = list(map(contest.meaning, ours[0].answers))
    same = min(
        sum(a is not None and a == b for a, b in zip(map(contest.meaning, run.answers), expected, strict=True))
        for run in runs
    )
    return {
        "contender": name,
        "seconds": seconds,
        "timed_seconds": [run.seconds for run in runs],
        "ratio": seconds / statistics.median(run.seconds for run in ours),
        "computed_tokens": statistics.median_low(run.computed_tokens for run in runs),
        "same_answers": same / len(expected),
        "quality": {measure: statistics.median(score[measure] for score in scores) for measure in scores[0]},
        "answers": runs[0].answers,
    }
