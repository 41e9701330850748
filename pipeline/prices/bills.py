"""Dollars for each request, in each scenario."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefixflow.pipeline.planning.traffic import Traffic
from prefixflow.pipeline.prices.catalog import Price, Tier
from prefixflow.pipeline.prices.replay import Usage, replay

Dollars = NDArray[np.float64]
SCENARIOS = {
    "uncached": "no caching",
    "input_order": "caching, input order",
    "planned_order": "caching, prefixflow's order",
    "batch_uncached": "batch API, no caching",
    "batch_planned_order": "batch API, caching, prefixflow's order",
}


def as_billed(traffic: Traffic, price: Price, *, measured: bool = False) -> Traffic:
    """The requests as the provider sees them: in its tokens, with its thoughts, and parted by their heads."""
    traffic = traffic.by_head()
    lengths = {"length": traffic.length, "shared": traffic.shared}
    lengths |= {"output": traffic.output} if measured else {}  # A limit is in the provider's tokens as it stands.
    traffic = replace(traffic, **{k: (v * price.token_ratio).round().astype(np.int64) for k, v in lengths.items()})
    return replace(traffic, output=traffic.output + np.where(traffic.thinks, 0, price.thinking_tokens))


def bill(traffic: Traffic, price: Price) -> dict[str, Dollars]:
    """By scenario, for each request in tree order. The batch scenarios are missing if there are no batch rates."""
    uncached = in_input_order = in_planned_order = Usage(np.zeros_like(traffic.length), np.zeros_like(traffic.length))
    if price.rules:
        in_input_order = replay(traffic, price.rules, traffic.order.argsort().tolist())
        in_planned_order = replay(traffic, price.rules, range(len(traffic.order)))
    usages = {"uncached": uncached, "input_order": in_input_order, "planned_order": in_planned_order}
    dollars = {scenario: dollars_of(traffic, usage, price.tiers) for scenario, usage in usages.items()}
    if price.batch_tiers:
        dollars["batch_uncached"] = dollars_of(traffic, uncached, price.batch_tiers)
        dollars["batch_planned_order"] = dollars_of(traffic, in_planned_order, price.batch_tiers)
    return dollars


def answers_usd(traffic: Traffic, price: Price) -> float:
    """The answers' part of the bill, at the plain rate."""
    return float((traffic.output * _rates(traffic, price.tiers)[2] / 1e6).sum())


def describe(
    price: Price,
    totals: Mapping[str, float],
    *,
    exact_tokens: bool,
    measured: bool,
    failed_rows: int = 0,
    skipped_requests: int = 0,
    is_parted: bool = False,
) -> dict[str, Any]:
    """A price's entry in `plan --json` and in reports. `totals` has the dollars of each scenario."""
    notes = []
    if price.rules is None:
        notes.append("No price for cached tokens is known, so caching changes nothing here.")
    elif totals["planned_order"] > totals["uncached"] and not math.isclose(totals["planned_order"], totals["uncached"]):
        notes.append("Caching costs more than none here: writing to the cache is dearer, and too little is read back.")
    if failed_rows:
        notes.append(f"Requests that cannot run are not priced. Rows with one: {failed_rows:,}.")
    if skipped_requests:
        notes.append(f"Requests that were answered before, or repeat another, are not priced: {skipped_requests:,}.")
    if is_parted and price.rules:
        notes.append("Requests with different schemas or tools share no prefix at a provider.")
    if price.token_ratio != 1:
        notes.append(f"This model is taken to count {price.token_ratio:g} tokens for each that is counted here.")
    if price.thinking_tokens:
        notes.append(
            f"This model always thinks: {price.thinking_tokens:,} output tokens a request are assumed for that, "
            "unless the job thinks itself."
        )
    return {
        "model": price.name,
        **{f"usd_{scenario}": totals.get(scenario) for scenario in SCENARIOS},
        "input_tokens": "exact" if exact_tokens else "estimate",
        "output_tokens": "measured" if measured else "assumed",
        "rules": price.source,
        "rules_in_use": price.rules and str(price.rules),
        "notes": [*notes, *price.notes],
    }


def known_scenarios(described: Mapping[str, Any]) -> dict[str, float]:
    """A described price's dollars, by the scenario's name for a reader."""
    return {name: usd for scenario, name in SCENARIOS.items() if (usd := described[f"usd_{scenario}"]) is not None}


def money(usd: float) -> str:
    """With three significant digits, so that a small job does not seem free."""
    digits = 2 if usd >= 1 or usd <= 0 else 2 - math.floor(math.log10(usd))
    return f"${usd:,.{digits}f}"


def dollars_of(traffic: Traffic, usage: Usage, tiers: list[Tier]) -> Dollars:
    _, plain, output, read, write = _rates(traffic, tiers)
    rest = traffic.length - usage.read - usage.written
    dollars: Dollars = (rest * plain + usage.read * read + usage.written * write + traffic.output * output) / 1e6
    return dollars


def _rates(traffic: Traffic, tiers: list[Tier]) -> Dollars:
    """[the fields of `Tier`, requests]: the tier that each request's length puts it in."""
    table = np.array(tiers, np.float64)
    return table[table[:, 0].searchsorted(traffic.length) - 1].T
