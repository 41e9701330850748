"""The schemas of `results.parquet` and `ledger.parquet`, declared before the run."""

import pyarrow as pa

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.records import Answer, schema_of
from prefixflow.pipeline.tables.mixed import kept_type
from prefixflow.pipeline.tasks.graph import TaskGraph
from prefixflow.pipeline.tasks.input import Input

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
    "cache_write_tokens",
)
SPAN_COLUMNS = ("shared_tokens", "amortized_tokens", "decode_tokens")
"""Those that only the engine can count."""
SUMMED_COLUMNS = (*TOKEN_COLUMNS, "usd")
CACHE_LEVELS = ("none", "prefix", "duplicate", "exact", "semantic")
"""From the weakest reuse to the strongest."""

_TYPES = {field.name: field.type for field in schema_of(Answer)} | dict.fromkeys(
    ("run_id", "status", "model"), pa.string()
)
_OPENING = {name: _TYPES[name] for name in ("run_id", "row")}
_CLOSING = {name: _TYPES[name] for name in ("status", "error_code", "error", *SUMMED_COLUMNS, "cache")}
OWN_COLUMNS = (*_OPENING, *_CLOSING)
"""Those of every run's results."""
_REQUEST = ("task", "item", "choice", "stage", "chunk_start", "chunk_end", "text", "finish_reason", "decode_steps")
_MATCH = ("tenant", "matched_run_id", "matched_row", "similarity")
_THOUGHT = ("reasoning", "reasoning_tokens")

LEDGER_SCHEMA = pa.schema(
    {name: _TYPES[name] for name in (*_OPENING, *_REQUEST, *_CLOSING, *_MATCH, *_THOUGHT, "is_sensitive", "model")}
)


_VERDICT: dict[str, pa.DataType] = {"expected": pa.string(), "is_right": pa.bool_()}
VERDICTS_SCHEMA = pa.schema({name: _TYPES[name] for name in ("row", "task")} | _VERDICT)


def results_schema(input: Input, tasks: TaskGraph) -> pa.Schema:
    """Raises `JobError` if two columns would have one name."""
    kept = {name: kept_type(input.schema.field(column)) for name, column in input.kept.items()}
    owners = dict.fromkeys(OWN_COLUMNS, "a column of every run's results")
    answers: dict[str, pa.DataType] = {}
    for task, columns in tasks.columns.items():
        for name in columns.fields:
            if name in owners:
                raise JobError(f"task '{task}' writes the column '{name}', which is {owners[name]}: rename the task")
            owners[name] = f"a column of task '{task}'"
        answers |= columns.fields
    for name in kept:
        if name in owners:
            raise JobError(
                f"the input column '{name}' cannot be kept under that name, which is {owners[name]}. "
                f"Rename it with keep: {{input_{name}: {name}}}"
            )
    return pa.schema({**_OPENING, **kept, **answers, **_CLOSING})
