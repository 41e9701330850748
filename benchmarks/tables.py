"""Workloads from request tables."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from benchmarks.errors import BenchmarkError
from benchmarks.workload import Row, Workload


def read_workload(path: Path, model: str, new_tokens: int, end_tokens: frozenset[int]) -> Workload:
    """Each row's `messages`, or its `prompt` as a user's message, through the model's chat template.

    A row without `max_tokens` gets `new_tokens`.
    """
    import pyarrow.parquet as pq  # A host that only times shapes need not have it.

    try:
        records = pq.read_table(path).to_pylist()
    except (OSError, ValueError) as error:
        raise BenchmarkError(f"cannot read {path} as a Parquet table: {error}") from error
    if not records:
        raise BenchmarkError(f"{path} has no rows")
    tokenizer: Any = AutoTokenizer.from_pretrained(model)
    if not tokenizer.chat_template:
        raise BenchmarkError(f"{model} has no chat template to render {path} with: use --shape or another model")
    rows = []
    for number, record in enumerate(records):
        if not (record.get("messages") or record.get("prompt")):
            raise BenchmarkError(f"{path}, row {number}: needs `messages` or `prompt`")
        messages = record.get("messages") or [{"role": "user", "content": record["prompt"]}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        rows.append(Row(prompt, record.get("max_tokens") or new_tokens))
    return Workload(path.stem, rows, end_tokens)
