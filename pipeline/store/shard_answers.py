"""One shard's answers: in parts while they come, and in one file once all have."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from prefixflow.pipeline.records import Entry
from prefixflow.pipeline.store.durable import is_whole_parquet
from prefixflow.pipeline.worker_stats import Effort
from prefixflow.pipeline.store.answer_files import entry_table, read_efforts, read_entries, write_entries


class ShardAnswers:
    def __init__(self, folder: Path, shard: int) -> None:
        self._folder, self._shard = folder, shard
        self.file = folder / f"answers-{shard:05}.parquet"
        self.follow_ups = folder / f"follow-ups-{shard:05}.parquet"
        """They are set aside for the later round that plans them."""

    @property
    def parts(self) -> list[Path]:
        """Up to the first that is lost, since follow-ups in later ones were made from its answers."""
        return list(takewhile(is_whole_parquet, map(self._part, count())))

    def answered(self) -> set[int]:
        """The order of each request that a part answers."""
        return {order for part in self.parts for order in read_entries(part)["order"].to_pylist() if order >= 0}

    def add(self, entries: Sequence[Entry], efforts: Iterable[Effort]) -> None:
        kept = len(self.parts)
        self._drop_parts(kept)
        write_entries(self._part(kept), entry_table(entries), efforts)

    def close(self, entries: Sequence[Entry] = (), efforts: Iterable[Effort] = ()) -> None:
        """Join the parts and these last entries."""
        parts = self.parts
        table = pa.concat_tables([*map(read_entries, parts), entry_table(entries)])
        is_follow_up = pc.field("order") < 0
        self.follow_ups.unlink(missing_ok=True)
        if len(follow_ups := table.filter(is_follow_up)):
            by_row = follow_ups.set_column(table.schema.get_field_index("order"), "order", follow_ups["row"])
            write_entries(self.follow_ups, by_row, ())
            table = table.filter(~is_follow_up)
        write_entries(self.file, table, [*read_efforts(parts), *efforts])
        if parts:
            with suppress(OSError):  # A second try would find only some of the parts.
                self._drop_parts(0)

    def _drop_parts(self, first: int) -> None:
        for part in sorted(self._folder.glob(f"part-{self._shard:05}-*"), reverse=True):
            if part >= self._part(first):
                part.unlink()

    def _part(self, number: int) -> Path:
        return self._folder / f"part-{self._shard:05}-{number:05}.parquet"


def begun_shards(folder: Path) -> dict[int, ShardAnswers]:
    """Those that have parts, and are not closed."""
    numbers = {int(part.name.split("-")[1]) for part in folder.glob("part-*")}
    shards = {number: ShardAnswers(folder, number) for number in numbers}
    return {number: shard for number, shard in shards.items() if not is_whole_parquet(shard.file)}
