"""What a job would do and cost, found without loading weights."""

import datetime
import functools
import logging
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from prefixflow.pipeline.advice.warnings import job_warnings, price_warnings
from prefixflow.pipeline.backends.choosing import Kept
from prefixflow.pipeline.caches.result_cache import ResultCache
from prefixflow.pipeline.commands.last_run import at_its_pace, job_changes, last_run
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.job.options import Options, PlanOptions, Pricing
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.models.model import Model
from prefixflow.pipeline.planning.builder import RequestBuilder
from prefixflow.pipeline.planning.drafts import Draft
from prefixflow.pipeline.planning.failures import Failures
from prefixflow.pipeline.planning.planner import Counts, RoundPlan, first_round
from prefixflow.pipeline.planning.row_state import Waiting
from prefixflow.pipeline.planning.sharing import kv_bytes, reused_tokens
from prefixflow.pipeline.prices.catalog import load_prices
from prefixflow.pipeline.prices.expectation import Expected
from prefixflow.pipeline.prices.forecast import forecast, provider_chats
from prefixflow.pipeline.prompts.provider import ProviderChat, RoughTokenizer
from prefixflow.pipeline.records import Answer, Request, unpacked
from prefixflow.pipeline.results.summary import settings
from prefixflow.pipeline.run.checked_job import check_job, models_of
from prefixflow.pipeline.tasks.prompt import Prompt

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The fields are the keys of `plan --json`."""

    rows: int
    computed_rows: int
    """Those with a request that the model must answer."""
    job_changes: list[str]
    """If nothing that is stored serves a task: what has changed since the job's last run."""
    own_cost: dict[str, Any] | None
    """The engine's `seconds` and their `usd`, at the pace of that run."""
    requests: int
    stored_requests: int
    """Those that the cache holds an exact answer to."""
    failed_rows: int
    """Rows with a request that cannot run."""
    prompt_tokens: int
    skipped_tokens: int
    """Those of requests that are stored, or repeat another."""
    computed_tokens: int
    """The other requests' prefix tree, or every token of theirs with caching off or a model that cannot share."""
    tokenizer: str
    """What counted them: `model`, a server's `tokenizer`, `tiktoken`, or an `estimate`."""
    server: Expected | None
    """What the job's server is expected to count and bill."""
    layout: str | None
    tasks: list[dict[str, Any]]
    tree: list[dict[str, Any]]
    """The shared nodes that save most, depth first."""
    footprint: dict[str, Any] | None
    """Whether the model `shares`, its `forward`, and its `weight_bytes`, `kv_bytes_per_token` and `state_bytes`."""
    kv_bytes: dict[str, int] | None
    """The `least` memory for KV and states with which every request runs, and what a `full_batch` takes."""
    overflow: list[dict[str, Any]]
    """The rows that do not fit the window, by `task` and by the `action` that will be taken."""
    estimated_later_tokens: int
    """Later rounds depend on answers, so the other figures leave them out.

    This is the notes at full length, and what the tasks that wait for answers compute if no row leaves them out.
    """
    only_validated: list[dict[str, Any]]
    """Each `keyword` of a `task`'s schema that no grammar holds, and the JSON pointer `at` which it stands."""
    unknown_formats: list[dict[str, Any]]
    """The `task` and place of each `format` that is neither held nor validated."""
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
    return make_plan(job, PlanOptions.of(**options), Pricing.of(price=price, hourly_price=hourly_price), show)


def make_plan(
    job: Job | str | Path, given: Options, pricing: Pricing, show: int | None, kept: Kept | None = None
) -> Plan:
    prices = load_prices(pricing.price, datetime.datetime.now(datetime.UTC))
    checked = check_job(job, given)
    job, chats = checked.job, provider_chats(prices, checked.date)
    # A batch file may name a provider's model, which unlike a hub's has no owner in its name.
    has_model = not prices or checked.has_own_model or "/" in (job.model or "")
    stand_in = Model(name="", version="", chat=next(iter(chats.values()), ProviderChat(RoughTokenizer(), checked.date)))
    backends = checked.backends(kept) if has_model else {}
    models = models_of(backends) or dict.fromkeys(checked.tasks.names, stand_in)
    builder = checked.builders(models)[0]
    prompts = None if show is None else _prompts_of(builder, show)
    uses_cache = given.cache == "all" and has_model
    with closing(ResultCache(job, builder, checked.cache_settings)) if uses_cache else nullcontext() as cache:
        plan, failures = first_round(builder, cache.sources(0) if cache else ())
    counts, traffic, footprint = plan.counts, plan.traffic, builder.model.footprint
    for slip in counts.schemas.slips():
        logger.warning("%s", slip)
    left = plan.left
    expected = backends[checked.tasks.in_order[0].name].expect(left) if backends else None
    warnings, priced = job_warnings(job, builder, traffic, counts.rows), []
    has_too_long = any(action == "error" for _, action in counts.overflows)
    # A provider bills a request's schema as prompt tokens, in a form of its own.
    is_plain = not given.raw and bool(job.tasks or {"schema", "body"}.isdisjoint(checked.input.prompt_columns))

    @functools.cache
    def recount(provider: ProviderChat | None) -> tuple[RoundPlan, Failures]:
        if (chat := provider or builder.model.chat) is builder.model.chat and not has_too_long:
            return plan, failures
        model = replace(builder.model, chat=chat, window=None if has_too_long else builder.model.window)
        return first_round(checked.builders(dict.fromkeys(models, model))[0])

    for each in prices:
        own, refused = recount(chat := chats.get(each.name))
        is_exact = chat is not None and is_plain and not chat.saw_tools
        entry, billed = forecast(each, plan, own, refused.rows, is_exact, pricing.hourly_price)
        priced.append(entry)
        warnings += price_warnings(billed, each)

    examples = {task.name: dict(task.example_counts) for task in checked.tasks}
    computed = int(left.length.sum()) - (0 if given.cache == "off" else reused_tokens(left, footprint))
    computed_rows, last, changes = len(np.unique(left.row[left.row < counts.rows])), last_run(checked), []
    if pricing.hourly_price and not (prices or last):
        logger.warning("plan has no measured seconds to price: add --price for a break-even time, or use compare.")
    if last and uses_cache and computed_rows and counts.requests.keys() - counts.stored.keys():
        now = settings(job, given, checked.input.table, builder.model)
        changes = job_changes(last, now, checked.fingerprint([builder]))
    return Plan(
        rows=counts.rows,
        computed_rows=computed_rows,
        job_changes=changes,
        own_cost=at_its_pace(last, computed, pricing.hourly_price),
        requests=counts.requests.total(),
        stored_requests=counts.stored.total(),
        failed_rows=failures.rows,
        prompt_tokens=counts.prompt_tokens.total(),
        skipped_tokens=int(traffic.length.sum() - left.length.sum()),
        computed_tokens=computed,
        server=expected,
        tokenizer=builder.model.counted_by if has_model else "tiktoken" if chats else "estimate",
        layout=job.chosen_layout if job.tasks else None,
        tasks=[_task(name, counts) | examples[name] for name in checked.tasks.names],
        tree=plan.tree if len(left.length) and (footprint is None or footprint.shares) else [],
        footprint=asdict(footprint) if footprint else None,
        kv_bytes=kv_bytes(traffic, footprint) if footprint else None,
        overflow=[{"task": task, "action": action, "rows": rows} for (task, action), rows in counts.overflows.items()],
        estimated_later_tokens=counts.note_tokens + counts.waiting_tokens,
        only_validated=counts.schemas.only_validated(),
        unknown_formats=counts.schemas.unknown_formats(),
        errors=failures.commonest(),
        warnings=warnings,
        prices=priced or None,
        prompts=prompts,
    )


def _task(name: str, counts: Counts) -> dict[str, Any]:
    known = {"task": name, "requests": counts.requests[name], "prompt_tokens": counts.prompt_tokens[name]}
    return known | ({"estimated_later_requests": counts.waiting[name]} if counts.waiting[name] else {})


def _prompts_of(builder: RequestBuilder, index: int) -> list[dict[str, Any]]:
    """One row's, exactly as the model gets them."""
    row = None
    for row in builder.input.rows():
        if row.index == index:
            break
    else:
        rows = row.index + 1 if row else 0
        raise JobError(f"--show: there is no row {index}; the input has {rows:,} rows, counted from 0")
    drafts = list(builder.drafter.drafts([row]))
    records = [record for batch in builder.encoder.batches(drafts) for record in batch]
    return [_shown(builder, draft, record) for draft, record in zip(drafts, records, strict=True)]


def _shown(builder: RequestBuilder, draft: Draft, record: Request | Answer) -> dict[str, Any]:
    """For a request that is refused or waits, the tokens are those that the model would get."""
    prompt = draft.prompt.likely if isinstance(draft.prompt, Waiting) else draft.prompt
    text, ids = None, []
    if isinstance(prompt, Prompt):
        text = builder.model.chat.tokenizer.unescape(prompt.text)
        ids = unpacked(
            record.prompt if isinstance(record, Request) else builder.encoder.tokens([prompt.text])[0]
        ).tolist()
    stage = "waiting" if isinstance(draft.prompt, Waiting) else record.stage
    error = record.error if isinstance(record, Answer) else None
    return {"task": record.task, "item": record.item, "stage": stage, "text": text, "token_ids": ids, "error": error}
