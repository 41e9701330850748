"""The schemas of `results.parquet` and `ledger.parquet`, declared before the run."""

from collections.abc import Mapping

import pyarrow as pa

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.records import Entry, schema_of

TOKEN_COLUMNS = (
    "prompt_tokens",
    "computed_tokens",
    "cached_tokens",
    "skipped_tokens",
    "shared_tokens",
    "amortized_tokens",
    "completion_tokens",
    "decode_tokens",
    "truncated_tokens",
)
CACHE_LEVELS = ("none", "prefix", "duplicate", "exact", "semantic")
"""From the weakest reuse to the strongest."""

_ENTRY = schema_of(Entry)
_OPENING: dict[str, pa.DataType] = {"run_id": pa.string(), "row": pa.int64()}
_CLOSING: dict[str, pa.DataType] = {
    "status": pa.string(),
    **{name: _ENTRY.field(name).type for name in ("error_code", "error", *TOKEN_COLUMNS, "cache")},
}
_REQUEST = ("task", "item", "choice", "stage", "chunk_start", "chunk_end", "text", "finish_reason", "decode_steps")
_MATCH = ("tenant", "matched_run_id", "matched_row", "similarity")
_THOUGHT = ("reasoning", "reasoning_tokens")

_TYPES = {field.name: field.type for field in _ENTRY} | _OPENING | _CLOSING

LEDGER_SCHEMA = pa.schema(
    {name: _TYPES[name] for name in (*_OPENING, *_REQUEST, *_CLOSING, *_MATCH, *_THOUGHT, "is_sensitive")}
)


def results_schema(kept: Mapping[str, pa.DataType], tasks: Mapping[str, Mapping[str, pa.DataType]]) -> pa.Schema:
    """Raises `JobError` if two columns would have one name."""
    owners = dict.fromkeys(_OPENING | _CLOSING, "a column of every run's results")
    answers: dict[str, pa.DataType] = {}
    for task, fields in tasks.items():
        for name in fields:
            if name in owners:
                raise JobError(f"task '{task}' writes the column '{name}', which is {owners[name]}: rename the task")
            owners[name] = f"a column of task '{task}'"
        answers |= fields
    for name in kept:
        if name in owners:
            raise JobError(
                f"the input column '{name}' cannot be kept under that name, which is {owners[name]}. "
                f"Rename it with keep: {{input_{name}: {name}}}"
            )
    return pa.schema({**_OPENING, **kept, **answers, **_CLOSING})
