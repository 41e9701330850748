"""One round in the run folder: its plan, its shards of requests, and their answers."""

import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from prefixflow.pipeline.planning.front_coding import read_requests, write_requests
from prefixflow.pipeline.planning.shards import Shard
from prefixflow.pipeline.planning.traffic import Traffic
from prefixflow.pipeline.progress import counting
from prefixflow.pipeline.records import Answer, Request, WorkerStats
from prefixflow.pipeline.store.answer_files import (
    answer_writer,
    has_answers_to_retry,
    has_errors,
    in_input_order,
    read_stats,
)
from prefixflow.pipeline.store.duplicates import answered_duplicates
from prefixflow.pipeline.store.durable import durable, is_whole_parquet, read_json, write_json
from prefixflow.pipeline.store.earlier_answers import EarlierAnswers
from prefixflow.pipeline.store.shard_answers import ShardAnswers, begun_shards


@dataclass(frozen=True, kw_only=True)
class StoredPlan:
    """The keys of `plan.json`."""

    rows: int
    seconds: float
    attempt: str
    is_last: bool
    common_tokens: int
    keepers: list[tuple[int, int]]
    """The prefixes whose KV to store, as `PrefixPicker` chose them."""
    insights: dict[str, Any]
    """For the first round, its `tree` and the job's `warnings`."""
    shards: list[Shard]
    expected: Mapping[str, Any] | None = None
    """What a server should count and bill."""


class RoundFolder:
    """Its plan is written last, so a round without one is planned again."""

    def __init__(self, work: Path, index: int) -> None:
        self.index, self.path = index, work / f"round-{index}"
        self.settled = self.path / "settled.parquet"
        """The answers that planning gave: refusals, and those that were known."""
        self.unanswered_duplicates, self.duplicates = self.path / "followers.parquet", self.path / "duplicates.parquet"
        self.traffic = self.path / "traffic.parquet"
        self._plan, self._retired = self.path / "plan.json", work / f"retired-{index}"

    def requests(self, shard: int) -> Path:
        return self.path / f"requests-{shard:05}.parquet"

    def load(self) -> "Round | None":
        """None if the plan is missing or damaged."""
        stored, names = read_json(self._plan), [field.name for field in fields(StoredPlan)]
        if stored is None or not (stored := {"expected": None} | stored).keys() >= set(names):
            return None
        stored["shards"] = [Shard(*shard) for shard in stored["shards"]]
        loaded = Round(self, StoredPlan(**{name: stored[name] for name in names}))
        files = [self.settled, self.unanswered_duplicates, self.traffic, *map(self.requests, loaded.pending)]
        return loaded if all(map(is_whole_parquet, files)) else None

    def begin(self) -> EarlierAnswers:
        """Make the folder. Returns whatever good answers the round had when it was retired."""
        self.path.mkdir()
        for begun in begun_shards(self._retired).values():
            begun.close()
        return EarlierAnswers(self._whole_answer_files(self._retired), with_errors=False)

    def write_shard(self, shard: int, requests: Iterable[Request]) -> None:
        with durable(self.requests(shard)) as file:
            write_requests(file, requests)

    def finish(self, plan: StoredPlan, traffic: Traffic) -> "Round":
        with durable(self.traffic) as file:
            columns = {field.name: getattr(traffic, field.name) for field in fields(Traffic)}
            pq.write_table(pa.table(columns), file, compression="zstd")
        write_json(self._plan, vars(plan))
        shutil.rmtree(self._retired, ignore_errors=True)
        return Round(self, plan)

    def retire(self) -> None:
        """Set the round aside, to be planned again."""
        if self._whole_answer_files(self.path):  # It has taken over whatever an older one had.
            shutil.rmtree(self._retired, ignore_errors=True)
            self.path.rename(self._retired)
        else:
            shutil.rmtree(self.path)

    @property
    def has_errors(self) -> bool:
        parts = [part for begun in begun_shards(self.path).values() for part in begun.parts]
        return has_errors([*self._whole_answer_files(self.path), *parts])

    def _whole_answer_files(self, folder: Path) -> list[Path]:
        paths = [folder / self.settled.name, folder / self.duplicates.name, *sorted(folder.glob("answers-*.parquet"))]
        return list(filter(is_whole_parquet, paths))


class Round:
    """A round that has been planned."""

    def __init__(self, folder: RoundFolder, plan: StoredPlan) -> None:
        self._folder, self.index, self.plan = folder, folder.index, plan
        self._shards = [ShardAnswers(folder.path, shard) for shard in range(len(plan.shards))]

    @property
    def pending(self) -> list[int]:
        """The shards whose answers are not stored, or not readable."""
        return [number for number, shard in enumerate(self._shards) if not is_whole_parquet(shard.file)]

    def resume(self) -> int:
        """Close the shards that lack nothing but follow-ups. Returns the number of answers that the others have."""
        kept = 0
        for shard, begun in begun_shards(self._folder.path).items():
            if (answered := len(begun.answered())) == self.plan.shards[shard].requests:
                begun.close()
            else:
                kept += answered
        return kept

    def requests(self, shard: int) -> list[Request]:
        """Those that have no stored answer."""
        requests = list(read_requests(self._folder.requests(shard)))
        first = sum(before.requests for before in self.plan.shards[:shard]) if self.plan.keepers else 0
        for place, length in self.plan.keepers:
            if 0 <= place - first < len(requests):
                requests[place - first].keep = length
        answered = self._shards[shard].answered()
        return [request for request in requests if request.order not in answered] if answered else requests

    def refused(self) -> dict[int, str]:
        """The error code of each row that failed as it was planned."""
        table = pq.read_table(self._folder.settled, columns=["row", "error_code"], partitioning=None).drop_null()
        return dict(zip(*table.to_pydict().values(), strict=True))

    def traffic(self) -> Traffic:
        with pq.ParquetFile(self._folder.traffic) as file:
            table = file.read()
        return Traffic.of({name: table[name].to_numpy() for name in table.column_names})

    def store_part(self, shard: int, answers: Sequence[Answer], stats: Iterable[WorkerStats]) -> None:
        self._shards[shard].add(answers, stats)

    def store(self, shard: int, answers: Sequence[Answer], stats: Iterable[WorkerStats]) -> None:
        """Takes the shard's last answers."""
        self._shards[shard].close(answers, stats)

    def complete(self, run_id: str) -> None:
        """Once every shard is stored, give the duplicates their answers."""
        if not is_whole_parquet(self._folder.duplicates):
            copies = answered_duplicates(self._folder.unanswered_duplicates, [s.file for s in self._shards], run_id)
            with answer_writer(self._folder.duplicates, ()) as write:
                for answers in counting(copies, "Answering duplicates", "shards"):
                    write(answers)

    @property
    def answer_files(self) -> list[Path]:
        return [self._folder.settled, self._folder.duplicates, *(shard.file for shard in self._shards)]

    @property
    def is_last(self) -> bool:
        """Of a complete round."""
        return self.plan.is_last and not has_answers_to_retry(self.answer_files)

    def stats(self) -> list[WorkerStats]:
        return read_stats(self.answer_files)

    def answers(self) -> Iterator[Answer]:
        """Of a finished round, back in input order."""
        return in_input_order(self.answer_files)

    def follow_ups(self) -> EarlierAnswers:
        """What its workers have answered of later rounds."""
        return EarlierAnswers([s.follow_ups for s in self._shards if is_whole_parquet(s.follow_ups)], with_errors=True)


def round_folders(work: Path) -> list[RoundFolder]:
    indices = sorted(int(folder.name.removeprefix("round-")) for folder in work.glob("round-[0-9]*"))
    return [RoundFolder(work, index) for index in indices]
