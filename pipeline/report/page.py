"""Writes the report: one file, with no script and nothing to fetch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import polars as pl

from prefixflow.pipeline.errors import JobError, RunError
from prefixflow.pipeline.figures import duration, share
from prefixflow.pipeline.job.options import Pricing
from prefixflow.pipeline.looking.rows import Rows
from prefixflow.pipeline.looking.stored_run import StoredRun
from prefixflow.pipeline.prices.bills import money
from prefixflow.pipeline.prices.expectation import figures
from prefixflow.pipeline.report import charts, escalation
from prefixflow.pipeline.report.choices import USUAL_PRICES, Choice, other_choices, own_cost
from prefixflow.pipeline.report.finished import FinishedRun
from prefixflow.pipeline.report.quality import labels_of
from prefixflow.pipeline.results.result import accuracies
from prefixflow.pipeline.store.durable import TABLE_METADATA, durable
from prefixflow.pipeline.store.folder import RunFolder

_TREND_LABELS = 8


class Costs(NamedTuple):
    summary: dict[str, Any]
    choices: list[Choice]


def write_report(
    folders: Sequence[Path], target: Path | None, pricing: Pricing, comparison: Mapping[str, Any] | None = None
) -> tuple[Path, dict[str, Any], Costs]:
    """Returns the page, the newest run's `prices` with any `usd_on` and `usd_off`, and its first screen's costs."""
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

    prices = run.prices
    if not prices:
        with suppress(JobError):  # Its `work` folder may have been deleted.
            prices = FinishedRun(run.folder.path, Pricing(price=USUAL_PRICES)).prices
    own, others = own_cost(run.summary, hourly), list(other_choices(prices))
    if own and comparison and (off := own_cost(comparison["off"], hourly)):
        others.insert(0, off._replace(name="the same with caching off, measured"))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"count": "{:,.0f}".format, "share": share, "money": money, "duration": duration}
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    page = template.render(
        run=run,
        summary=run.summary,
        comparison=comparison,
        machine=machine,
        hourly_price=hourly,
        costs_by={column: run.costs_by(column) for column in ("task", "tenant")},
        own=own,
        others=others,
        accuracies=accuracies(run.summary),
        labels=list(labels_of(Rows(StoredRun(run.folder.path, run.folder.path)))),
        total=_total(runs, hourly) if len(runs) > 1 else None,
        trends=_trends(runs, hourly) if len(runs) > 1 else [],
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
    return out.report, {"prices": run.prices, **machine}, Costs(run.summary, [*filter(None, [own]), *others])


def _total(runs: Sequence[FinishedRun], hourly: float | None) -> dict[str, Any]:
    sums = {name: sum(run.summary[name] for run in runs) for name in ("rows", "failed_rows")}
    costs = [own_cost(run.summary, hourly) for run in runs]
    return sums | {"runs": len(runs), "usd": None if None in costs else sum(cost.usd for cost in costs if cost)}


def _trends(runs: Sequence[FinishedRun], hourly: float | None) -> list[tuple[str, list[dict[str, Any]]]]:
    trends: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
    shown = {task: [each["label"] for each in own[:_TREND_LABELS]] for task, own in runs[-1].label_counts().items()}
    for number, run in enumerate(runs, 1):
        summary, own = run.summary, own_cost(run.summary, hourly)
        paid = run.costs.filter(scenario="planned_order").group_by("price", maintain_order=True).agg(pl.sum("usd"))
        dollars = {price["model"]: 0.0 for price in run.prices}  # A night with nothing new is a point too.
        series = {
            "dollars": ({"this run": own.usd} if own else {}) | dollars | dict(paid.rows()),
            "accuracy, %": {task: 100 * value for task, value in accuracies(summary).items()},
            "failed rows": {"failed": summary["failed_rows"]},
        }
        for task, counts in run.label_counts().items():
            shares = {each["label"]: 100 * each["rows"] / summary["rows"] for each in counts}
            series[f"{task}, % of the rows"] = {label: shares.get(label, 0) for label in shown.get(task, ())}
        for title, values in series.items():
            name = f"{number}. {summary['name']} {summary['date']}"
            trends[title] += [{"run": name, "series": key, "value": value} for key, value in values.items()]
    return [(title, points) for title, points in trends.items() if points]
