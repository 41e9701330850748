"""Runs a job with caching off and on."""

import datetime
import gc
import logging
import random
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl

from prefixflow.engine.step import Indices
from prefixflow.pipeline.commands.run import run_job
from prefixflow.pipeline.errors import CostError, JobError
from prefixflow.pipeline.job.options import Options, Pricing
from prefixflow.pipeline.job.publishing import Checks
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.planning.builder import RequestBuilder
from prefixflow.pipeline.planning.planner import RoundPlan, first_round
from prefixflow.pipeline.planning.traffic import Traffic
from prefixflow.pipeline.prices.catalog import load_prices
from prefixflow.pipeline.report.page import write_report
from prefixflow.pipeline.results.result import RunResult
from prefixflow.pipeline.run.checked_job import check_job, models_of
from prefixflow.pipeline.store.comparison import ComparisonFolder
from prefixflow.pipeline.store.durable import write_json
from prefixflow.pipeline.templates.paths import locate
from prefixflow.pipeline.urls import Url

logger = logging.getLogger(__name__)

_GROUP_TOKENS = 32
"""Requests that share this much beyond what all of them share are one group."""


def compare_job(
    job: Job | str | Path,
    output: str | Path | None = None,
    *,
    sample: int | None = None,
    price: str | Sequence[str] = (),
    hourly_price: float | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Run a job with `cache="off"` and with `cache="prefix"`, and return the contents of `compare.json`.

    Args:
        job: A `Job`, or the path of a job file or a request table.
        output: The folder for both runs, `compare.json` and `report.html`. To replace a comparison, pass `overwrite`.
        sample: Run whole prefix groups of about this many rows, and extrapolate the seconds.
        price: `PROVIDER:MODEL` or a file of rates, or several.
        hourly_price: Dollars an hour for this machine.
        options: The options of the command, with underscores.

    Raises:
        JobError: The job, its input or an option is wrong.
        RunError: A run could not finish.
    """
    pricing = Pricing.of(price=price, hourly_price=hourly_price)
    if "cache" in options or (sample is not None and sample < 1):
        raise JobError("compare sets --cache itself" if "cache" in options else "--sample: must be at least 1")
    checked = check_job(job, Options.of(**options))
    builders = checked.builders(models_of(checked.backends()))
    load_prices(pricing.price, datetime.datetime.now(datetime.UTC))  # Refused before the runs, not after.
    output = output or Path("runs", f"{checked.job.name}-compare-{checked.fingerprint(builders).short_name}")
    if isinstance(path := locate(output, checked.date), Url):
        raise JobError(f"compare writes to a local folder, not to {path}: choose one with --output")
    folder = ComparisonFolder(path)
    folder.check(checked.options.overwrite)

    picked: set[int] = set()
    if sample:
        whole, failures = first_round(builders[0])
        picked = _whole_groups(whole.traffic, sample) if sample < whole.counts.rows else picked
    if picked:
        options |= {"input": checked.input.select(picked), "limit": None}
        for error in failures.commonest():
            logger.warning(
                "The sample leaves out %d rows that cannot run, such as: %s", error["rows"], error["example"]
            )
    options |= {"date": checked.date, "overwrite": True}
    on_server = any(builder.model.reads_messages for builder in builders)
    with nullcontext() if on_server else _without_warnings():  # The last run gives them, but a server is named first.
        if not on_server:
            _warm_up(checked.job, builders[0], options)
        off = _run(checked.job, folder.off, options | _fresh_prefixes(on_server), "off")
    if (cap := checked.options.max_cost) is not None:
        options["max_cost"] = max(0, cap - off.summary["server"]["usd_at_most"])
    on = _run(checked.job, folder.on, options | _fresh_prefixes(on_server), "prefix")

    seconds = on.summary["seconds"]["engine"]
    comparison = {
        "folder": str(path),
        "ok": off.ok and on.ok,
        "off": off.summary,
        "on": on.summary,
        "speedup": off.summary["seconds"]["engine"] / seconds if seconds else None,
        "same_answers": _same_answers(off, on),
        "extrapolated": _extrapolate(off.summary, on.summary, whole, picked) if picked else None,
    }
    folder.drop_report()
    write_json(folder.figures, comparison)  # Two long runs must not be lost to a fault in the report.
    _, costs, _ = write_report([folder.on], path, pricing, comparison)
    return write_json(folder.figures, comparison | costs)


@contextmanager
def _without_warnings() -> Iterator[None]:
    ours = logging.getLogger("prefixflow")
    level = ours.level
    ours.setLevel(logging.ERROR)
    try:
        yield
    finally:
        ours.setLevel(level)


def _fresh_prefixes(on_server: bool) -> dict[str, Any]:
    """So that a server's cache holds nothing of either run beforehand."""
    return {"salt": f"[{secrets.randbelow(10**8):08}]"} if on_server else {}


def _warm_up(job: Job, builder: RequestBuilder, options: dict[str, Any]) -> None:
    one_by_one = (request for draft in builder.drafts() for request in builder.encoder.requests([draft]))
    if first := next(one_by_one, None):
        with TemporaryDirectory(prefix="prefixflow-") as folder:
            one_row = {"input": builder.input.select([first.row]), "limit": None, "max_tokens": 2}
            _run(job, Path(folder), options | one_row, "prefix")


def _run(job: Job, folder: Path, options: dict[str, Any], cache: str) -> RunResult:
    gc.collect()  # The last engine's pool must be gone before the next one is sized.
    try:
        return run_job(job.model_copy(update={"publish": None, "checks": Checks()}), folder, **options, cache=cache)
    except CostError:
        message = "stopped by --max-cost. A comparison cannot go on from here: another starts again, and pays again."
        raise CostError(message) from None


def _whole_groups(traffic: Traffic, rows: int) -> set[int]:
    """Rows picked at random a group at a time, so that the sample shares as the job does.

    A group that is a large part of the job, such as all rows under one task's examples, is divided into its own.
    """
    largest = max(rows, len(np.unique(traffic.row)) // 10)
    groups: list[Indices] = []
    pending = [np.arange(len(traffic.row))]
    while pending:
        group = pending.pop()
        if len(members := np.unique(traffic.row[group])) <= largest:
            groups.append(members)
        else:
            shared = traffic.shared[group[1:]]
            pending += np.split(group, np.flatnonzero(shared < shared.min() + _GROUP_TOKENS) + 1)
    random.Random(0).shuffle(groups)
    picked: set[int] = set()
    while groups and len(picked) < rows:
        picked.update(groups.pop().tolist())
    return picked


def _same_answers(off: RunResult, on: RunResult) -> float | None:
    """The share of rows with the same text for every task. A row that failed in both runs has no answers to compare."""
    request = ["row", "task", "item", "choice"]
    first, second = (run.ledger.filter(stage="answer", status="ok").select(*request, "text") for run in (off, on))
    both = first.join(second, on=request, how="full", coalesce=True, nulls_equal=True)
    same = both.group_by("row").agg(same=pl.col("text").eq_missing(pl.col("text_right")).all())["same"]
    return int(same.sum()) / len(same) if len(same) else None


def _extrapolate(off: dict[str, Any], on: dict[str, Any], whole: RoundPlan, picked: set[int]) -> dict[str, Any]:
    """Prefill time grows with the tokens that the first round computes, and decode time with the rows."""
    traffic = whole.traffic
    chosen = traffic.only(np.isin(traffic.row, list(picked)))
    total, sampled, shared = traffic.length.sum(), chosen.length.sum(), chosen.shared.sum()

    def seconds(run: dict[str, Any], growth: float) -> float:
        decode = run["seconds"]["decode"] * len(np.unique(traffic.row)) / len(picked)
        return float(run["seconds"]["prefill"] * growth + decode)

    on_seconds = seconds(on, (total - traffic.shared.sum()) / (sampled - shared))
    return {
        "rows": whole.counts.rows,
        "reuse": float(traffic.shared.sum() / total),
        "has_later_rounds": bool(whole.counts.note_tokens or whole.counts.waiting_tokens),
        "off_seconds": seconds(off, total / sampled),
        "on_seconds": on_seconds,
    }
