"""Duplicates, which wait in a file of their own until the request that they follow has been answered."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prefixflow.pipeline.records import Entry, from_batches

_AT_ONCE = 100_000
_COPIED = ("text", "finish_reason", "probability", "scores", "reasoning", "reasoning_tokens", "attempt")


def answered_followers(followers: Path, answers: Sequence[Path], run_id: str) -> Iterator[list[Entry]]:
    """A waiting follower has its leader's order as its `matched_row`."""
    with pq.ParquetFile(followers) as file:
        for batch in file.iter_batches(_AT_ONCE):
            for path in answers:
                with pq.ParquetFile(path) as shard:
                    orders = shard.read(["order"])["order"].combine_chunks()
                    if len(own := batch.filter(pc.is_in(batch["matched_row"], orders))):
                        yield _copies(own, shard.read(), run_id)


def _copies(followers: pa.RecordBatch, answers: pa.Table, run_id: str) -> list[Entry]:
    followed = answers.filter(pc.is_in(answers["order"], followers["matched_row"]))
    leaders = {entry.order: entry for entry in from_batches(Entry, followed.to_batches())}
    return [_copy(leaders[each.matched_row or 0], each, run_id) for each in from_batches(Entry, [followers])]


def _copy(leader: Entry, follower: Entry, run_id: str) -> Entry:
    entry = replace(
        follower,
        **{name: getattr(leader, name) for name in _COPIED},
        completion_tokens=leader.completion_tokens,
        matched_run_id=run_id,
        matched_row=leader.row,
    )
    if leader.error:
        cause = leader.error.removeprefix(leader.blame(f"row {leader.row}", ""))
        entry.error_code, entry.error = leader.error_code, follower.blame(f"row {follower.row}", cause)
    if leader.error and not leader.prompt_tokens:  # It was refused, so nothing was saved.
        entry.prompt_tokens = entry.skipped_tokens = 0
    return entry
