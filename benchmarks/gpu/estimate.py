"""From a timed sample of a workload to the time of the whole."""

from typing import NamedTuple

from benchmarks.workload import Workload
from prefixflow.engine.measure.arithmetic import needed_work


class Trace(NamedTuple):
    seconds: float
    step_seconds: float
    """The median decode step."""
    ran: str
    """Which implementation did the work."""


class Estimate(NamedTuple):
    least: float
    most: float
    note: str


def estimate(trace: Trace, sample: Workload, whole: Workload, *, shares_prefixes: bool) -> Estimate:
    """Tokens that were not decoded cost a measured step each, although later steps have more keys.

    With fewer rows there is a range. At the least, the whole decodes in one batch whose steps take no longer than
    the sample's, and only prefill grows. At the most, it takes one sample after another.
    """
    rows, decoded, wanted = len(sample.rows), sample.rows[0].max_tokens, whole.rows[0].max_tokens
    if (rows, decoded) == (len(whole.rows), wanted):
        return Estimate(trace.seconds, trace.seconds, trace.ran)
    prefill = max(0, trace.seconds - (decoded - 1) * trace.step_seconds)
    answered = trace.seconds + (wanted - decoded) * trace.step_seconds
    times = len(whole.rows) / rows
    growth = _tree_tokens(whole) / _tree_tokens(sample) if shares_prefixes and times > 1 else times
    note = f"{trace.ran}; extrapolated from {rows:,} rows and {decoded} new tokens"
    return Estimate(answered + (growth - 1) * prefill, answered * times, note)


def _tree_tokens(workload: Workload) -> int:
    return needed_work([row.prompt for row in workload.rows], [[0]] * len(workload.rows)).tree_tokens
