"""What a planned round would cost at each provider."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefixflow.pipeline.prices.bills import answers_usd, as_billed, bill, describe, money
from prefixflow.pipeline.prices.catalog import Price
from prefixflow.pipeline.planning.planner import Planner, first_round
from prefixflow.pipeline.planning.traffic import Traffic
from prefixflow.pipeline.prompts.provider import ProviderChat, TiktokenTokenizer, openai_encoding
from prefixflow.pipeline.run.checked_job import Workload


def provider_chats(prices: Sequence[Price]) -> dict[str, ProviderChat]:
    """By price. Models with one encoding share one, so that the job is counted once for them."""
    encodings = {each.name: openai_encoding(each.openai_model) for each in prices if each.openai_model}
    chats = {encoding: ProviderChat(TiktokenTokenizer(encoding)) for encoding in encodings.values() if encoding}
    return {name: chats[encoding] for name, encoding in encodings.items() if encoding}


def forecasts(
    workload: Workload,
    planner: Planner,
    failed_rows: int,
    prices: Sequence[Price],
    chats: Mapping[str, ProviderChat],
    hourly_price: float | None,
) -> Iterator[tuple[dict[str, Any], Traffic]]:
    """Each price's entry in `plan --json`, and the requests that it is for."""
    has_too_long = any(action == "error" for _, action in planner.overflows)
    is_skipped = planner.is_skipped[planner.traffic.order]
    # A provider bills a request's schema as prompt tokens, in a form of its own.
    has_schemas = not workload.job.tasks and not {"schema", "body"}.isdisjoint(workload.prompt_columns)

    @cache
    def counted(chat: ProviderChat | None) -> tuple[Planner, int]:
        if chat in (None, workload.chat) and not has_too_long:
            return planner, failed_rows
        window = workload.job.max_context if has_too_long else workload.window.size
        again, failures = first_round(workload.with_chat(chat or workload.chat, window))
        return again, failures.rows

    for price in prices:
        own, refused = counted(chat := chats.get(price.name))
        cannot_run = ~_same_requests(own, planner, np.ones_like(is_skipped))
        wanted = as_billed(own.traffic.only(cannot_run | _same_requests(own, planner, ~is_skipped)), price)
        traffic = wanted.only(fits := price.takes(wanted.length))
        dollars, is_extra = bill(traffic, price), np.isin(traffic.order, own.traffic.order[cannot_run])
        entry = describe(
            price,
            {scenario: float(each.sum()) for scenario, each in dollars.items()},
            exact_tokens=chat is not None and not (workload.options.raw or chat.saw_tools or has_schemas),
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
        if own.note_tokens or own.waiting:
            entry["notes"].append("Only the first round is priced: later ones depend on its answers.")
        if hourly_price:
            cheapest = min(float(each[~is_extra].sum()) for each in dollars.values())
            entry["break_even_seconds"] = 3600 * cheapest / hourly_price
        yield entry, traffic


def _same_requests(recount: Planner, first: Planner, chosen: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Which requests of a recount are the chosen ones. Where it cut documents otherwise, it goes by their rows."""
    if len(recount.is_skipped) == len(first.is_skipped):
        return np.isin(recount.traffic.order, first.traffic.order[chosen])
    return np.isin(recount.traffic.row, first.traffic.row[chosen])
