"""Runs the contenders in turn on one workload, and reduces their runs to figures."""

import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedModel

from benchmarks.contenders.contender import Contender, Run
from benchmarks.workload import Row, Workload
from prefixflow.engine.measure.arithmetic import count_flops, needed_work


@dataclass(frozen=True, slots=True)
class Standing:
    contender: str
    seconds: float
    """The median, for the whole workload."""
    ratio: float
    """Its seconds over prefixflow's: above 1, prefixflow is faster."""
    computed_tokens: int
    same_answers: float
    """The share of its answers that equal prefixflow's, token for token, in the round that agreed least."""
    extrapolated: bool
    timed_rows: int
    timed_seconds: list[float]
    """Each run as measured, on `timed_rows` rows."""


@dataclass(frozen=True, slots=True)
class Race:
    workload: str
    rows: int
    prompt_tokens: int
    tree_tokens: int
    answer_tokens: int
    flops: int
    standings: list[Standing]


def run_race(
    model: PreTrainedModel, workload: Workload, contenders: Sequence[Contender], repeats: int, sample_tokens: int
) -> Race:
    """Time each contender once a round, so that a slow spell of the machine falls on all. prefixflow comes first."""
    every_row, sample = list(range(len(workload.rows))), workload.sample(sample_tokens)
    rows = {contender: every_row if contender.shares_prefixes else sample for contender in contenders}
    runs: dict[Contender, list[Run]] = {contender: [] for contender in contenders}
    for contender in contenders:
        contender.run(_warm_up(workload))
    for repeat in range(1, repeats + 1):
        for contender in contenders:
            run = contender.run(workload.take(rows[contender]))
            runs[contender].append(run)
            label = f"{workload.name}, round {repeat} of {repeats}, {contender.name}"
            print(f"{label}: {len(run.answers):,} rows in {run.seconds:.2f} s", file=sys.stderr)
    ours = runs[contenders[0]]
    answers = ours[0].answers
    work = needed_work([row.prompt for row in workload.rows], answers)
    return Race(
        workload=workload.name,
        rows=len(workload.rows),
        prompt_tokens=workload.prompt_tokens,
        tree_tokens=work.tree_tokens,
        answer_tokens=sum(map(len, answers)),
        flops=count_flops(model, work),
        standings=[_standing(c.name, workload, rows[c], runs[c], ours) for c in contenders],
    )


def _warm_up(workload: Workload) -> Workload:
    """A few short rows, enough to reach batched prefill and decode."""
    return Workload(workload.name, [Row(row.prompt[-64:], min(4, row.max_tokens)) for row in workload.rows[:4]])


def _standing(name: str, workload: Workload, rows: list[int], runs: list[Run], ours: list[Run]) -> Standing:
    seconds, computed = _median_seconds(runs), statistics.median_low(run.computed_tokens for run in runs)
    extrapolated = len(rows) < len(workload.rows)
    if extrapolated:
        # Scaled by tokens with the sample's padding counted, so the whole run is charged for no padding.
        seconds, computed = seconds * workload.prompt_tokens / computed, workload.prompt_tokens
    expected = [ours[0].answers[row] for row in rows]
    same = min(sum(a == b for a, b in zip(run.answers, expected, strict=True)) for run in runs)
    return Standing(
        contender=name,
        seconds=seconds,
        ratio=seconds / _median_seconds(ours),
        computed_tokens=computed,
        same_answers=same / len(rows),
        extrapolated=extrapolated,
        timed_rows=len(rows),
        timed_seconds=[run.seconds for run in runs],
    )


def _median_seconds(runs: list[Run]) -> float:
    return statistics.median(run.seconds for run in runs)
