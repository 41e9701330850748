"""`prefixflow report`."""

from typing import Annotated

import typer
from rich.table import Column

from prefixflow.cli import options
from prefixflow.cli.exits import exit_on_error, exit_on_signal
from prefixflow.cli.prices import print_prices
from prefixflow.cli.terminal import print_table, print_text


def report(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="Finished run folders or URLs. Several show a trend.")
    ],
    output: Annotated[
        str | None, typer.Option("-o", "--output", metavar="DIR", help="Where to write. Default: the newest run's.")
    ] = None,
    price: options.Price = None,
    hourly_price: options.HourlyPrice = None,
) -> None:
    """Write report.html and costs.parquet for finished runs."""
    with exit_on_signal(), exit_on_error():
        from prefixflow.pipeline.commands.report import report_anywhere
        from prefixflow.pipeline.job.options import Pricing
        from prefixflow.pipeline.prices.bills import money

        pricing = Pricing.of(**options.given(price=price, hourly_price=hourly_price))
        page, priced, (summary, choices) = report_anywhere(runs, output, pricing)
    print_prices(priced["prices"])
    if choices:
        columns = [
            Column(),
            *(Column(name, justify="right") for name in ("this run", "1,000 new rows", "30 nights like it")),
        ]
        print_table("Cost", [(each.name, money(each.usd), *each.scaled(summary)) for each in choices], columns)
    print_text(f"Report: {page}")
