"""One row's prompts, exactly as the model gets them."""

from typing import Any

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.planning.drafts import Draft, draft_requests
from prefixflow.pipeline.planning.requests import encode_prompts, plan_batches
from prefixflow.pipeline.planning.row_state import Waiting
from prefixflow.pipeline.records import Entry, Planned
from prefixflow.pipeline.tasks.task import Ask
from prefixflow.pipeline.run.checked_job import Workload


def prompts_of(workload: Workload, index: int) -> list[dict[str, Any]]:
    row = None
    for row in workload.rows():
        if row.index == index:
            break
    else:
        rows = row.index + 1 if row else 0
        raise JobError(f"--show: there is no row {index}; the input has {rows:,} rows, counted from 0")
    drafts = list(draft_requests(workload, [row]))
    records = [record for batch in plan_batches(workload, drafts) for record in batch]
    return [_shown(workload, draft, record) for draft, record in zip(drafts, records, strict=True)]


def _shown(workload: Workload, draft: Draft, record: Planned | Entry) -> dict[str, Any]:
    ask = draft.ask.likely if isinstance(draft.ask, Waiting) else draft.ask
    return {
        "task": record.task,
        "item": record.item,
        "stage": record.stage,
        "text": workload.chat.tokenizer.unescape(ask.text) if isinstance(ask, Ask) else None,
        "token_ids": _token_ids(workload, ask, record) if isinstance(ask, Ask) else [],
        "error": record.error if isinstance(record, Entry) else None,
    }


def _token_ids(workload: Workload, ask: Ask, record: Planned | Entry) -> list[int]:
    """What the model gets or, for a request that is refused or waits, what it would get."""
    tokens = record.tokens() if isinstance(record, Planned) else encode_prompts(workload, [ask.text])[0]
    ids: list[int] = tokens.tolist()
    return ids
