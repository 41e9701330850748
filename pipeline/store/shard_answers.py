"""One shard's answers: in parts while they come, and in one file once all have."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from prefixflow.pipeline.records import Answer, WorkerStats
from prefixflow.pipeline.store.answer_files import answer_table, read_answers, read_stats, write_answers
from prefixflow.pipeline.store.durable import is_whole_parquet

_IS_FOLLOW_UP = pc.field("is_follow_up")


class ShardAnswers:
    def __init__(self, folder: Path, shard: int) -> None:
        self._folder, self._shard = folder, shard
        self._next_part: int | None = None
        self.file = folder / f"answers-{shard:05}.parquet"
        self.follow_ups = folder / f"follow-ups-{shard:05}.parquet"
        """They are set aside for the later round that plans them."""

    @property
    def parts(self) -> list[Path]:
        """Up to the first that is lost, since follow-ups in later ones were made from its answers."""
        return list(takewhile(is_whole_parquet, map(self._part, count())))

    def answered(self) -> set[int]:
        """The order of each request that a part answers."""
        own = (read_answers(part).filter(~_IS_FOLLOW_UP)["order"].to_numpy().tolist() for part in self.parts)
        return {order for orders in own for order in orders}

    def add(self, answers: Sequence[Answer], stats: Iterable[WorkerStats]) -> None:
        if self._next_part is None:
            self._drop_parts(kept := len(self.parts))
            self._next_part = kept
        write_answers(self._part(self._next_part), answer_table(answers), stats)
        self._next_part += 1

    def close(self, answers: Sequence[Answer] = (), stats: Iterable[WorkerStats] = ()) -> None:
        """Join the parts and these last answers."""
        parts = self.parts
        table = pa.concat_tables([*map(read_answers, parts), answer_table(answers)])
        self.follow_ups.unlink(missing_ok=True)
        if len(follow_ups := table.filter(_IS_FOLLOW_UP)):
            by_row = follow_ups.set_column(table.schema.get_field_index("order"), "order", follow_ups["row"])
            write_answers(self.follow_ups, by_row, ())
            table = table.filter(~_IS_FOLLOW_UP)
        write_answers(self.file, table, [*read_stats(parts), *stats])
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
