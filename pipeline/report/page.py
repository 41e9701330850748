"""Writes the report: one file, with no script and nothing to fetch."""

import datetime
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jinja2
import polars as pl

from prefixflow.pipeline.prices.bills import money
from prefixflow.pipeline.errors import JobError, RunError
from prefixflow.pipeline.figures import share
from prefixflow.pipeline.job.options import Pricing
from prefixflow.pipeline.templates.paths import locate
from prefixflow.pipeline.report import charts
from prefixflow.pipeline.report.finished import FinishedRun
from prefixflow.pipeline.store.durable import TABLE_METADATA, durable
from prefixflow.pipeline.store.folder import RunFolder
from prefixflow.pipeline.store.mirror import Mirror
from prefixflow.pipeline.urls import Url


def report_runs(
    runs: str | Path | Url | Sequence[str | Path | Url],
    output: str | Path | None = None,
    *,
    price: str | Sequence[str] = (),
    hourly_price: float | None = None,
) -> Path | Url:
    """Write `report.html` and `costs.parquet` for finished runs, and return the page's path.

    Args:
        runs: One run folder or URL, or several. The page is about the newest, with a trend over all.
        output: The folder to write to. By default the newest run's.
        price: `PROVIDER:MODEL` or a file of rates, or several.
        hourly_price: Dollars an hour for one worker, which is billed for the run's whole time.

    Raises:
        JobError: A folder is not a finished run, or a price is unknown.
    """
    listed = [runs] if isinstance(runs, str | Path | Url) else runs
    return report_anywhere(listed, output, Pricing.of(price=price, hourly_price=hourly_price))[0]


def report_anywhere(
    runs: Sequence[str | Path | Url], output: str | Path | None, pricing: Pricing
) -> tuple[Path | Url, dict[str, Any]]:
    """`write_report`, for folders and URLs alike."""
    today = datetime.date.today()
    places = [locate(run, today) for run in runs]
    if not places:
        raise JobError("a report needs at least one run folder")
    target = locate(output, today) if output else None
    with TemporaryDirectory(prefix="prefixflow-report-") as scratch:
        urls = [place for place in [*places, target] if isinstance(place, Url)]
        copies = {url: Path(scratch, str(number)) for number, url in enumerate(urls)}
        folders = [_download(place, copies[place]) if isinstance(place, Url) else place for place in places]
        page, costs = write_report(folders, copies[target] if isinstance(target, Url) else target, pricing)
        for url, copy in copies.items():
            if page.parent == copy:
                with url.reaching("write to"):
                    for file in (RunFolder(copy).costs, page):
                        (url / file.name).upload(file)
                return url / page.name, costs
        return page, costs


def _download(run: Url, copy: Path) -> Path:
    with run.reaching("read"):
        if not {"summary.json", "results.parquet", "ledger.parquet"} <= set(run.names()):
            raise JobError(f"{run} is not a finished run: it needs summary.json, results.parquet and ledger.parquet")
        Mirror(run, copy).download()
    return copy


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
