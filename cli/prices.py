"""Prints what a job costs at each provider."""

from collections.abc import Iterable, Mapping
from typing import Any

from rich.table import Column

from prefixflow.cli.terminal import print_figures, print_table, print_text


def print_prices(prices: Iterable[Mapping[str, Any]]) -> None:
    from prefixflow.pipeline.prices.bills import known_scenarios, money

    for price in prices:
        figures = [(name, money(usd), "") for name, usd in known_scenarios(price).items()]
        print_figures(f"Cost at {price['model']}", figures)
        counts = "counted exactly" if price["input_tokens"] == "exact" else "estimated"
        outputs = "measured"
        if price["output_tokens"] == "assumed":
            usd = money(price["usd_answers"])
            outputs = f"assumed to fill max_tokens or a usual size; output is {usd} at the plain rate"
        notes = [f"Prompt tokens are {counts}; answers are {outputs}."]
        notes += [f"Cache rules: {price['rules_in_use']} ({price['rules']})."] if price["rules_in_use"] else []
        notes += price["notes"]
        if seconds := price.get("break_even_seconds"):
            shown = f"{seconds:,.1f}" if seconds >= 1 else f"{seconds:.2g}"
            notes.append(f"To cost less, your machine must take under {shown} seconds, or less if answers are short.")
        print_text("".join(f"  {note}\n" for note in notes))


def print_server(expected: Mapping[str, Any], real: Mapping[str, Any] | None = None) -> None:
    from prefixflow.pipeline.prices.expectation import figures

    sides = {"expected": expected, "real": real} if real else {"expected": expected}
    print_table(
        "On the server", figures(*sides.values()), [Column(), *(Column(name, justify="right") for name in sides)]
    )
