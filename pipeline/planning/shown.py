"""One row's prompts, exactly as the model gets them."""

from typing import Any

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.planning.builder import RequestBuilder
from prefixflow.pipeline.planning.drafts import Draft
from prefixflow.pipeline.planning.row_state import Waiting
from prefixflow.pipeline.records import Answer, Request
from prefixflow.pipeline.tasks.prompt import Prompt


def prompts_of(builder: RequestBuilder, index: int) -> list[dict[str, Any]]:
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
        ids = (record.tokens() if isinstance(record, Request) else builder.encoder.tokens([prompt.text])[0]).tolist()
    stage = "waiting" if isinstance(draft.prompt, Waiting) else record.stage
    error = record.error if isinstance(record, Answer) else None
    return {"task": record.task, "item": record.item, "stage": stage, "text": text, "token_ids": ids, "error": error}
