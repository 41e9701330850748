"""`prefixflow compare`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Column

from prefixflow.cli import options
from prefixflow.cli.exits import Status, exit_on_error, exit_on_signal
from prefixflow.cli.prices import print_prices
from prefixflow.cli.terminal import print_errors, print_table, print_text, share


def compare(
    job: options.JobPath,
    output: Annotated[
        str | None,
        typer.Option("-o", "--output", metavar="DIR", help="Default: runs/<job name>-compare-<fingerprint>."),
    ] = None,
    sample: Annotated[
        int | None, typer.Option(metavar="N", help="Run whole prefix groups of about N rows, and extrapolate.")
    ] = None,
    price: options.Price = None,
    hourly_price: options.HourlyPrice = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier comparison.")] = False,
    model: options.Model = None,
    server: options.Server = None,
    max_cost: options.MaxCost = None,
    input: options.Input = None,
    encoding: options.Encoding = None,
    separator: options.Separator = None,
    sheet: options.Sheet = None,
    limit: options.Limit = None,
    max_tokens: options.MaxTokens = None,
    raw: options.Raw = False,
    date: options.Date = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    attention: options.Attention = None,
    kv_memory: options.KvMemory = None,
    shard_rows: options.ShardRows = None,
    isolate: options.Isolate = None,
    max_failed: options.MaxFailed = None,
) -> None:
    """Run a job with caching off and on. Write compare.json and report.html."""
    given = options.given(sample=sample, price=price, hourly_price=hourly_price, max_failed=max_failed)
    given |= options.given(model=model, input=input, limit=limit, max_tokens=max_tokens, raw=raw, date=date)
    given |= options.given(server=server, max_cost=max_cost)
    given |= options.given(device=device, dtype=dtype, attention=attention, kv_memory=kv_memory, shard_rows=shard_rows)
    given |= options.given(encoding=encoding, separator=separator, sheet=sheet, isolate=isolate, overwrite=overwrite)
    with exit_on_signal(), exit_on_error():
        from prefixflow.pipeline import compare_job

        comparison = compare_job(job, output, **given)
        _print_comparison(comparison)
    if not comparison["ok"]:
        raise typer.Exit(Status.TOO_MANY_FAILED_ROWS)


def _print_comparison(comparison: Mapping[str, Any]) -> None:
    from prefixflow.pipeline.prices.bills import money

    runs = comparison["off"], comparison["on"]
    server = runs[1]["server"]
    kinds = "computed", "cached" if server else "decode"
    rows = [(f"{kind} tokens", *(f"{run[f'{kind}_tokens']:,}" for run in runs)) for kind in kinds]
    if runs[1]["usd"] is not None:
        rows.append(("cost", *(money(run["usd"]) for run in runs)))
    if server:
        print_text("Off is table order, with no breakpoints. The server's own cache works in both runs.\n")
        rows.append(("seconds", *(f"{run['seconds']['engine']:,.1f}" for run in runs)))
    for phase in () if server else ("prefill", "decode", "engine"):
        rows.append((f"{phase} seconds", *(f"{run['seconds'][phase]:,.1f}" for run in runs)))
    if "usd_on" in comparison:
        rows.append(("this machine", money(comparison["usd_off"]), money(comparison["usd_on"])))
    if whole := comparison["extrapolated"]:
        print_text(f"These figures are of a sample: {runs[1]['rows']:,} of {whole['rows']:,} rows.")
        part = "the whole job's first round" if whole["has_later_rounds"] else "the whole job"
        print_text(f"In {part}, {share(whole['reuse'], 1)} of the prompt tokens are shared.\n")
    print_errors(comparison["on"]["errors"])
    print_table("Caching", rows, [Column(), Column("off", justify="right"), Column("on", justify="right")])
    print_prices(comparison["prices"])
    if comparison["same_answers"] is not None:
        print_text(
            f"Speed-up: {comparison['speedup']:.1f} times. Same answers: {share(comparison['same_answers'], 1)}."
        )
    if whole:
        print_text(
            "Extrapolated to all rows: "
            f"{whole['off_seconds']:,.1f} seconds with caching off, {whole['on_seconds']:,.1f} with it on."
        )
    print_text(f"Report: {Path(comparison['folder'], 'report.html')}")
