"""Runs a job with caching off and on."""

import random
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl

from prefixflow.pipeline.costs.prices import load_prices
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.options import Options, Pricing
from prefixflow.pipeline.planning.planner import first_round
from prefixflow.pipeline.planning.traffic import Traffic
from prefixflow.pipeline.report.page import write_report
from prefixflow.pipeline.results.result import RunResult
from prefixflow.pipeline.run import run_job
from prefixflow.pipeline.store.durable import write_json
from prefixflow.pipeline.store.fingerprint import fingerprint, short_name
from prefixflow.pipeline.validation import user_path
from prefixflow.pipeline.workload import Workload

_GROUP_TOKENS = 32
"""Requests that share this much beyond what all of them share are one group."""
_OURS = {"off", "on", "compare.json", "report.html", "costs.parquet"}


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
        output: The folder for both runs, `compare.json` and `report.html`. An earlier comparison there is replaced.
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
    workload = Workload(job, Options.of(**options))
    load_prices(pricing.price, workload.chat.date)  # A wrong price is refused before the runs, not after.
    folder = user_path(output or Path("runs", f"{workload.job.name}-compare-{short_name(fingerprint(workload))}"))
    if folder.exists() and not (folder.is_dir() and {path.name for path in folder.iterdir()} <= _OURS):
        raise JobError(f"{folder} exists and is not a comparison: choose another folder with --output")

    whole = first_round(workload)[0] if sample else None
    if whole and sample and sample < whole.rows:
        options = options | {"input": workload.select(_whole_groups(whole.traffic, sample)), "limit": None}
    else:
        whole = None
    options |= {"date": workload.chat.date, "overwrite": True}
    with TemporaryDirectory(prefix="prefixflow-") as warm_up:
        run_job(workload.job, warm_up, **options | {"cache": "prefix", "limit": 1, "max_tokens": 2})
    off, on = (
        run_job(workload.job, folder / name, **options, cache=cache)
        for name, cache in (("off", "off"), ("on", "prefix"))
    )

    seconds = on.summary["seconds"]["engine"]
    comparison = {
        "folder": str(folder),
        "ok": off.ok and on.ok,
        "off": off.summary,
        "on": on.summary,
        "speedup": off.summary["seconds"]["engine"] / seconds if seconds else None,
        "same_answers": _same_answers(off, on),
        "extrapolated": whole and _extrapolate(off.summary, on.summary, whole.traffic, whole.rows),
    }
    costs = write_report([on.folder], folder, pricing, comparison)
    return write_json(folder / "compare.json", comparison | costs)


def _whole_groups(traffic: Traffic, rows: int) -> set[int]:
    """Rows picked a group at a time, so that the sample shares as the job does."""
    common = traffic.shared[1:].min(initial=np.iinfo(np.int64).max - _GROUP_TOKENS)
    groups = np.split(traffic.row, np.flatnonzero(traffic.shared[1:] < common + _GROUP_TOKENS) + 1)
    random.Random(0).shuffle(groups)
    picked: set[int] = set()
    for group in groups:
        members = list(dict.fromkeys(group.tolist()))
        # A group many times the sample's size is a task's own prefix, which any part of it shares alike.
        picked.update(members if len(members) <= 4 * rows else members[: rows - len(picked)])
        if len(picked) >= rows:
            break
    return picked


def _same_answers(off: RunResult, on: RunResult) -> float | None:
    """The share of rows with the same text for every task. A row that failed in both runs has no answers to compare."""
    first, second = (
        run.ledger.filter(pl.col("stage") == "answer", pl.col("status") == "ok").select("row", "task", "text")
        for run in (off, on)
    )
    both = first.join(second, on=["row", "task"], how="full", coalesce=True)
    same = both.group_by("row").agg(same=pl.col("text").eq_missing(pl.col("text_right")).all())["same"]
    return int(same.sum()) / len(same) if len(same) else None


def _extrapolate(off: dict[str, Any], on: dict[str, Any], traffic: Traffic, rows: int) -> dict[str, Any]:
    """Prefill time grows with the tokens computed, and decode time with the rows."""

    def seconds(run: dict[str, Any], computed: int) -> float:
        prefill = run["seconds"]["prefill"] * computed / max(1, run["computed_tokens"])
        return float(prefill + run["seconds"]["decode"] * rows / max(1, run["rows"]))

    total = int(traffic.length.sum())
    return {
        "rows": rows,
        "off_seconds": seconds(off, total),
        "on_seconds": seconds(on, total - int(traffic.shared.sum())),
    }
