"""Writes the report: one file, with no script and nothing to fetch."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import polars as pl

from prefixflow.pipeline.errors import JobError, RunError
from prefixflow.pipeline.figures import share
from prefixflow.pipeline.job.options import Pricing
from prefixflow.pipeline.prices.bills import money
from prefixflow.pipeline.prices.expectation import figures
from prefixflow.pipeline.report import charts, escalation
from prefixflow.pipeline.report.finished import FinishedRun
from prefixflow.pipeline.store.durable import TABLE_METADATA, durable
from prefixflow.pipeline.store.folder import RunFolder


def write_report(
    folders: Sequence[Path], target: Path | None, pricing: Pricing, comparison: Mapping[str, Any] | None = None
) -> tuple[Path, dict[str, Any]]:
    """Returns the page's path, and the newest run's `prices`, with `usd_on` and `usd_off` if the machine is priced."""
    by_id = {run.summary["run_id"]: run for run in (FinishedRun(folder, pricing) for folder in folders)}
    runs = sorted(by_id.values(), key=lambda run: (run.summary["date"], run.summary["started_at"]))
    run, machine = runs[-1], {}
    comparison = comparison or run.comparison
    out = RunFolder(target) if target else run.folder
    if out.report.is_file() and b"prefixflow report</title>" not in out.report.read_bytes():
        raise JobError(f"{out.report} is not a report of prefixflow: move it, or choose another folder with --output")
    if hourly := pricing.hourly_price:
        machine["usd_on"] = run.machine_usd
        if comparison:
            machine["usd_off"] = run.add_machine(comparison["off"], hourly)

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"count": "{:,.0f}".format, "share": share, "money": money, "duration": _duration}
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    page = template.render(
        run=run,
        summary=run.summary,
        comparison=comparison,
        machine=machine,
        hourly_price=hourly,
        costs_by={column: run.costs_by(column) for column in ("task", "tenant")},
        trends=_trends(runs) if len(runs) > 1 else [],
        charts=charts,
        server_figures=figures,
        escalation=escalation,
    )
    try:
        out.path.mkdir(parents=True, exist_ok=True)
        with durable(out.costs) as file:
            costs = pl.concat(run.costs for run in runs)
            costs.write_parquet(file, metadata=TABLE_METADATA)
        with durable(out.report) as file:
            file.write(page.encode())
    except OSError as error:
        raise RunError(f"cannot write to {out.path}: {error.strerror or error}") from error
    return out.report, {"prices": run.prices, **machine}


def _trends(runs: Sequence[FinishedRun]) -> list[tuple[str, list[dict[str, Any]]]]:
    tokens, dollars = [], []
    for number, run in enumerate(runs, 1):
        name = f"{number}. {run.summary['name']} {run.summary['date']}"
        tokens += [{"run": name, "series": s, "value": run.summary[f"{s}_tokens"]} for s in ("prompt", "computed")]
        paid = run.costs.filter(pl.col("scenario").is_in(["planned_order", "measured"]))
        totals = {price["model"]: 0.0 for price in run.prices}  # A night with nothing new is a point too.
        totals |= dict(paid.group_by("price", maintain_order=True).agg(pl.sum("usd")).rows())
        dollars += [{"run": name, "series": price, "value": usd} for price, usd in totals.items()]
    return [(title, points) for title, points in (("tokens", tokens), ("dollars, with caching", dollars)) if points]


def _duration(seconds: float) -> str:
    if seconds < 600:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
