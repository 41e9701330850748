"""Duplicates, which wait in a file of their own until the request that they repeat has been answered."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prefixflow.pipeline.records import Answer, from_batches
from prefixflow.pipeline.store.answer_files import answer_batches, read_answers

_COPIED = (
    *("text", "finish_reason", "probability", "scores", "logprobs"),
    *("reasoning", "reasoning_tokens", "completion_tokens", "attempt"),
)


def answered_duplicates(duplicates: Path, shards: Sequence[Path], run_id: str) -> Iterator[list[Answer]]:
    for batch in answer_batches(duplicates):
        for path in shards:
            with pq.ParquetFile(path) as shard:
                orders = shard.read(["order"])["order"].combine_chunks()
            if len(own := batch.filter(pc.is_in(batch["repeats"], orders))):
                yield _copies(own, read_answers(path), run_id)


def _copies(duplicates: pa.RecordBatch, answers: pa.Table, run_id: str) -> list[Answer]:
    repeated = answers.filter(pc.is_in(answers["order"], duplicates["repeats"]))
    originals: dict[int | None, Answer] = {each.order: each for each in from_batches(Answer, repeated.to_batches())}
    return [_copy(originals[each.repeats], each, run_id) for each in from_batches(Answer, [duplicates])]


def _copy(original: Answer, duplicate: Answer, run_id: str) -> Answer:
    copied = {name: getattr(original, name) for name in _COPIED}
    answer = replace(duplicate, **copied, matched_run_id=run_id, matched_row=original.row)
    if original.counted_by != "engine":  # The plan's count was an estimate.
        answer.prompt_tokens = answer.skipped_tokens = original.prompt_tokens
        answer.counted_by = original.counted_by
    if original.error:
        answer.error_code, answer.error = original.error_code, duplicate.blame(f"row {duplicate.row}", original.cause)
    if original.error and not original.prompt_tokens:  # It was refused, so nothing was saved.
        answer.prompt_tokens = answer.skipped_tokens = 0
    return answer
