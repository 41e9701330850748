"""What a planned round would cost at each provider."""

import datetime
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefixflow.pipeline.planning.planner import RoundPlan
from prefixflow.pipeline.planning.traffic import Traffic
from prefixflow.pipeline.prices.bills import answers_usd, as_billed, bill, describe, money
from prefixflow.pipeline.prices.catalog import Price
from prefixflow.pipeline.prompts.provider import ProviderChat, TiktokenTokenizer, openai_encoding


def provider_chats(prices: Sequence[Price], date: datetime.date) -> dict[str, ProviderChat]:
    """By price. Models with one encoding share one, so that the job is counted once for them."""
    encodings = {each.name: openai_encoding(each.openai_model) for each in prices if each.openai_model}
    chats = {encoding: ProviderChat(TiktokenTokenizer(encoding), date) for encoding in encodings.values() if encoding}
    return {name: chats[encoding] for name, encoding in encodings.items() if encoding}


def forecast(
    price: Price, plan: RoundPlan, recount: RoundPlan, refused: int, is_exact: bool, hourly_price: float | None
) -> tuple[dict[str, Any], Traffic]:
    """The price's entry in `plan --json`, and the requests that it is for.

    `recount` is the plan in the provider's tokens and window, under which so many rows are `refused`.
    """
    is_skipped = plan.is_skipped[plan.traffic.order]
    cannot_run = ~_same_requests(recount, plan, np.ones_like(is_skipped))
    wanted = as_billed(recount.traffic.only(cannot_run | _same_requests(recount, plan, ~is_skipped)), price)
    traffic = wanted.only(fits := price.takes(wanted.length))
    dollars, is_extra = bill(traffic, price), np.isin(traffic.order, recount.traffic.order[cannot_run])
    entry = describe(
        price,
        {scenario: float(each.sum()) for scenario, each in dollars.items()},
        exact_tokens=is_exact,
        measured=False,
        failed_rows=refused + len(np.unique(wanted.row[~fits])),
        skipped_requests=int(is_skipped.sum()),
        is_parted=traffic.is_parted,
    )
    entry["usd_answers"] = answers_usd(traffic, price)
    if is_extra.any():
        entry["notes"].append(
            f"Requests that only the provider can run are included: {is_extra.sum():,}, "
            f"for {money(dollars['uncached'][is_extra].sum())} with no caching."
        )
    if not recount.counts.is_last:
        entry["notes"].append("Only the first round is priced: later ones depend on its answers.")
    if hourly_price:
        cheapest = min(float(each[~is_extra].sum()) for each in dollars.values())
        entry["break_even_seconds"] = 3600 * cheapest / hourly_price
    return entry, traffic


def _same_requests(recount: RoundPlan, first: RoundPlan, chosen: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Which requests of a recount are the chosen ones. Where it cut documents otherwise, it goes by their rows."""
    if len(recount.is_skipped) == len(first.is_skipped):
        return np.isin(recount.traffic.order, first.traffic.order[chosen])
    return np.isin(recount.traffic.row, first.traffic.row[chosen])
