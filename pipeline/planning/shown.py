"""One row's prompts, exactly as the model gets them."""

from typing import Any

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.planning.requests import draft_requests, encode_prompts, plan_batches
from prefixflow.pipeline.records import Entry, Planned
from prefixflow.pipeline.tasks.task import Ask
from prefixflow.pipeline.workload import Workload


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
    return [
        {
            "task": record.task,
            "stage": record.stage,
            "text": workload.chat.tokenizer.unescape(ask.text) if isinstance(ask, Ask) else None,
            "token_ids": _token_ids(workload, ask, record) if isinstance(ask, Ask) else [],
            "error": record.error if isinstance(record, Entry) else None,
        }
        for (_, _, ask), record in zip(drafts, records, strict=True)
    ]


def _token_ids(workload: Workload, ask: Ask, record: Planned | Entry) -> list[int]:
    """What the model gets or, for a refused request, what it would have got."""
    tokens = record.tokens() if isinstance(record, Planned) else encode_prompts(workload, [ask.text])[0]
    ids: list[int] = tokens.tolist()
    return ids
