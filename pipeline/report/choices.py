"""What a run cost, and what it would have cost elsewhere."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from prefixflow.pipeline.prices.bills import money

NIGHTS = 30
USUAL_PRICES = ("openai:gpt-4o-mini", "anthropic:claude-haiku-4-5")
"""What a report compares with, unless it is given prices."""
_CPU_HOUR, _GPU_HOUR = 0.10, 2.50


class Choice(NamedTuple):
    name: str
    usd: float

    def scaled(self, summary: Mapping[str, Any]) -> tuple[str, str]:
        """For 1,000 rows that have no stored answer, and for a month of such nights."""
        rows = summary["rows"] * (1 - summary["skipped_tokens"] / max(1, summary["prompt_tokens"]))
        return money(1000 * self.usd / rows) if rows else "n/a", money(NIGHTS * self.usd)


def own_cost(summary: Mapping[str, Any], hourly_price: float | None) -> Choice | None:
    """The machine's time and any server's bill. None for a server without a price."""
    billed, device = summary.get("usd"), summary["device"]
    if not (device or hourly_price):
        return None if billed is None else Choice("by the server's usage", billed)
    hourly = hourly_price or (_CPU_HOUR if device == "cpu" else _GPU_HOUR)
    name = f"this machine at {'' if hourly_price else 'an assumed '}{money(hourly)} an hour"
    name += ", and the server's bill" if billed is not None else ", without the server" if summary.get("server") else ""
    return Choice(name, summary["seconds"]["total"] * summary["workers"] * hourly / 3600 + (billed or 0))


def other_choices(prices: Sequence[Mapping[str, Any]]) -> Iterator[Choice]:
    for price in prices:
        yield Choice(price["model"], min(price["usd_planned_order"], price["usd_uncached"]))
        if price["usd_batch_planned_order"] is not None:
            yield Choice(f"{price['model']}, batch", min(price["usd_batch_planned_order"], price["usd_batch_uncached"]))
