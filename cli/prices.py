"""Prints what a job costs at each provider."""

from collections.abc import Iterable, Mapping
from typing import Any

from prefixflow.cli.terminal import print_figures, print_text


def print_prices(prices: Iterable[Mapping[str, Any]]) -> None:
    from prefixflow.pipeline.costs.bills import SCENARIOS, money

    for price in prices:
        known = {name: usd for scenario, name in SCENARIOS.items() if (usd := price[f"usd_{scenario}"]) is not None}
        counts = "counted exactly" if price["input_tokens"] == "exact" else "estimated"
        outputs = "measured" if price["output_tokens"] == "measured" else "assumed to fill max_tokens"
        print_figures(f"Cost at {price['model']}", [(name, money(usd), "") for name, usd in known.items()])
        notes = [
            f"Prompt tokens are {counts}; answers are {outputs}.",
            f"Cache rules: {price['rules']}.",
            *price["notes"],
        ]
        if seconds := price.get("break_even_seconds"):
            notes.append(f"Your machine is cheaper if it takes under {seconds:,.0f} seconds; compare measures that.")
        print_text("".join(f"  {note}\n" for note in notes))
