"""Writes the report: one file, with no script and nothing to fetch."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import polars as pl

from prefixflow.pipeline.costs.bills import money
from prefixflow.pipeline.errors import JobError, RunError
from prefixflow.pipeline.options import Pricing
from prefixflow.pipeline.report import charts
from prefixflow.pipeline.report.finished import FinishedRun
from prefixflow.pipeline.store.durable import FORMAT_VERSION, durable
from prefixflow.pipeline.validation import user_path


def report_runs(
    runs: str | Path | Sequence[str | Path],
    output: str | Path | None = None,
    *,
    price: str | Sequence[str] = (),
    hourly_price: float | None = None,
) -> Path:
    """Write `report.html` and `costs.parquet` for finished runs, and return the page's path.

    Args:
        runs: One run folder or several. The page is about the newest, with a trend over all.
        output: The folder to write to. By default the last one in `runs`.
        price: `PROVIDER:MODEL` or a file of rates, or several.
        hourly_price: Dollars an hour for one worker, loading included.

    Raises:
        JobError: A folder is not a finished run, or a price is unknown.
    """
    folders = [user_path(run) for run in ([runs] if isinstance(runs, str | Path) else runs)]
    if not folders:
        raise JobError("a report needs at least one run folder")
    target = user_path(output or folders[-1])
    write_report(folders, target, Pricing.of(price=price, hourly_price=hourly_price))
    return target / "report.html"


def write_report(
    folders: Sequence[Path], target: Path, pricing: Pricing, comparison: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Returns the newest run's `prices`, and with an hourly price its `usd_on` and the comparison's `usd_off`."""
    by_id = {run.summary["run_id"]: run for run in (FinishedRun(folder, pricing) for folder in folders)}
    runs = sorted(by_id.values(), key=lambda run: run.summary["started_at"])
    run, machine = runs[-1], {}
    if hourly := pricing.hourly_price:
        machine["usd_on"] = run.summary["device_seconds"] * hourly / 3600
        if comparison:
            machine["usd_off"] = run.add_machine("measured_cache_off", comparison["off"], hourly)

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"count": "{:,.0f}".format, "share": _share, "money": money, "duration": _duration}
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    page = template.render(
        run=run,
        summary=run.summary,
        comparison=comparison,
        machine=machine,
        hourly_price=hourly,
        by_task=run.costs.rows_by_key(["price", "task"], named=True),
        trends=_trends(runs) if len(runs) > 1 else [],
        charts=charts,
        money=money,
    )
    try:
        target.mkdir(parents=True, exist_ok=True)
        with durable(target / "costs.parquet") as file:
            costs = pl.concat(run.costs for run in runs)
            costs.write_parquet(file, metadata={"prefixflow.format_version": str(FORMAT_VERSION)})
        with durable(target / "report.html") as file:
            file.write(page.encode())
    except OSError as error:
        raise RunError(f"cannot write to {target}: {error.strerror or error}") from error
    return {"prices": run.prices, **machine}


def _trends(runs: Sequence[FinishedRun]) -> list[tuple[str, list[dict[str, Any]]]]:
    tokens, dollars = [], []
    for number, run in enumerate(runs, 1):
        name = f"{number}. {run.summary['date']}"
        tokens += [{"run": name, "series": s, "value": run.summary[f"{s}_tokens"]} for s in ("prompt", "computed")]
        paid = run.costs.filter(pl.col("scenario").is_in(["planned_order", "measured"]))
        totals = paid.group_by("price", maintain_order=True).agg(pl.sum("usd"))
        dollars += [{"run": name, "series": price, "value": usd} for price, usd in totals.iter_rows()]
    return [(title, points) for title, points in (("tokens", tokens), ("dollars, with caching", dollars)) if points]


def _share(value: float) -> str:
    """Never rounded up to all."""
    return f"{min(value, 0.999) if value < 1 else value:.1%}"


def _duration(seconds: float) -> str:
    return (
        f"{seconds:.1f} s"
        if seconds < 120
        else f"{seconds / 60:.0f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h"
    )
