"""What a job would do and cost, found without loading weights."""

import datetime
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from prefixflow.pipeline.advice.warnings import job_warnings, price_warnings
from prefixflow.pipeline.caches.result_cache import Cascade
from prefixflow.pipeline.prices.forecast import forecasts, provider_chats
from prefixflow.pipeline.prices.catalog import load_prices
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.job.options import Options, Pricing
from prefixflow.pipeline.planning.planner import Planner, first_round
from prefixflow.pipeline.planning.shown import prompts_of
from prefixflow.pipeline.planning.traffic import Traffic
from prefixflow.pipeline.prompts.provider import ProviderChat, RoughTokenizer
from prefixflow.pipeline.planning.failures import Failures
from prefixflow.pipeline.run.checked_job import Workload

logger = logging.getLogger(__name__)

_FULL_BATCH = 256


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The fields are the keys of `plan --json`."""

    rows: int
    requests: int
    stored_requests: int
    """Those that the cache holds an exact answer to."""
    failed_rows: int
    """Rows with a request that cannot run."""
    prompt_tokens: int
    skipped_tokens: int
    """Those of requests that are stored, or repeat another."""
    computed_tokens: int
    """The least that any engine must compute: the other requests' prefix tree, or with caching off every token."""
    tokenizer: str
    """What counted them: `model`, or for a job without one `tiktoken` or `estimate`."""
    layout: str | None
    tasks: list[dict[str, Any]]
    tree: list[dict[str, Any]]
    """The shared nodes that save most, depth first."""
    kv_bytes: dict[str, int] | None
    """The `least` KV memory with which every request runs, and what a `full_batch` takes."""
    overflow: list[dict[str, Any]]
    """The rows that do not fit the window, by `task` and by the `action` that will be taken."""
    estimated_later_tokens: int
    """Later rounds depend on answers, so the other figures leave them out.

    This is the notes at full length, and what the tasks that wait for answers compute if no row leaves them out.
    """
    errors: list[dict[str, Any]]
    warnings: list[dict[str, Any]]
    prices: list[dict[str, Any]] | None = None
    prompts: list[dict[str, Any]] | None = None

    def to_dict(self) -> dict[str, Any]:
        return {key: v for key, v in asdict(self).items() if v is not None or key not in ("prices", "prompts")}


def plan_job(
    job: Job | str | Path,
    *,
    show: int | None = None,
    price: str | Sequence[str] = (),
    hourly_price: float | None = None,
    **options: Any,
) -> Plan:
    """Count a job's tokens and what they share. Loads no weights and stores no results.

    Args:
        job: A `Job`, or the path of a job file or a request table.
        show: A row, counted from 0, whose prompts to include exactly as the model gets them.
        price: `PROVIDER:MODEL` or a file of rates, or several. With one, the job needs no model.
        hourly_price: Dollars an hour for your own machine. Each price then says how long a run may take to beat it.
        options: The options of the command, with underscores: `model`, `input`, `limit` and so on.

    Raises:
        JobError: The job, its input or an option is wrong.
    """
    given, pricing = Options.of(**options), Pricing.of(price=price, hourly_price=hourly_price)
    prices = load_prices(pricing.price, datetime.datetime.now(datetime.UTC))
    if pricing.hourly_price and not prices:
        logger.warning("plan has no measured seconds to price: add --price for a break-even time, or use compare.")
    chats = provider_chats(prices)
    stand_in = next(iter(chats.values()), ProviderChat(RoughTokenizer())) if prices else None
    workload = Workload(job, given, stand_in)
    prompts = None if show is None else prompts_of(workload, show)
    uses_cache = given.cache == "all" and workload.chat is not stand_in
    planner, failures = _plan_against_cache(workload) if uses_cache else first_round(workload)
    traffic = planner.traffic
    left = traffic.only(~planner.is_skipped[traffic.order])
    warnings, priced = job_warnings(workload, traffic, planner.rows), []
    found = forecasts(workload, planner, failures.rows, prices, chats, pricing.hourly_price)
    for each, (entry, billed) in zip(prices, found, strict=True):
        priced.append(entry)
        warnings += price_warnings(billed, each)

    return Plan(
        rows=planner.rows,
        requests=planner.requests.total(),
        stored_requests=planner.stored,
        failed_rows=failures.rows,
        prompt_tokens=planner.prompt_tokens.total(),
        skipped_tokens=int(traffic.length.sum() - left.length.sum()),
        computed_tokens=int(left.length.sum() - (0 if given.cache == "off" else left.shared.sum())),
        tokenizer="model" if workload.chat is not stand_in else "tiktoken" if chats else "estimate",
        layout=workload.job.chosen_layout if workload.job.tasks else None,
        tasks=list(_tasks(workload, planner)),
        tree=planner.tree,
        kv_bytes=None if workload.chat is stand_in else _kv_bytes(traffic, workload.model.kv_bytes_per_token),
        overflow=[{"task": task, "action": action, "rows": rows} for (task, action), rows in planner.overflows.items()],
        estimated_later_tokens=planner.note_tokens + planner.waiting_tokens,
        errors=failures.commonest(),
        warnings=warnings,
        prices=priced or None,
        prompts=prompts,
    )


def _plan_against_cache(workload: Workload) -> tuple[Planner, Failures]:
    with closing(Cascade(workload)) as cascade:
        return first_round(workload, cascade.sources(0))


def _tasks(workload: Workload, planner: Planner) -> Iterator[dict[str, Any]]:
    for name in workload.task_columns:
        known = {"task": name, "requests": planner.requests[name], "prompt_tokens": planner.prompt_tokens[name]}
        yield known | ({"estimated_later_requests": planner.waiting[name]} if planner.waiting[name] else {})


def _kv_bytes(traffic: Traffic, per_token: int) -> dict[str, int]:
    return {"least": traffic.kv_tokens(1) * per_token, "full_batch": traffic.kv_tokens(_FULL_BATCH) * per_token}
