"""One round in the run folder: its plan, its shards of requests, and their answers."""

import logging
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from prefixflow.pipeline.advice.warnings import job_warnings
from prefixflow.pipeline.planning.front_coding import read_requests, write_requests
from prefixflow.pipeline.planning.kept_prefixes import Keepers
from prefixflow.pipeline.planning.planner import Planner, Source
from prefixflow.pipeline.planning.shards import SHARD_SECONDS, Shard, cut_shards, most_requests
from prefixflow.pipeline.planning.traffic import Traffic
from prefixflow.pipeline.progress import counting
from prefixflow.pipeline.records import Entry, Planned
from prefixflow.pipeline.store.durable import durable, is_whole_parquet, read_json, write_json
from prefixflow.pipeline.worker_stats import Effort
from prefixflow.pipeline.store.answer_files import entry_writer, has_errors, in_input_order, read_efforts
from prefixflow.pipeline.store.duplicates import answered_followers
from prefixflow.pipeline.store.earlier_answers import Salvage
from prefixflow.pipeline.store.shard_answers import ShardAnswers, begun_shards
from prefixflow.pipeline.run.checked_job import Workload

logger = logging.getLogger(__name__)

_SETTLED = "settled.parquet"
"""The entries that planning gave: refusals, and answers that were known."""
_FOLLOWERS, _DUPLICATES = "followers.parquet", "duplicates.parquet"
"""The duplicates' entries, before and after they have their answers."""
_PLAN_KEYS = ("rows", "seconds", "attempt", "is_last", "common_tokens", "keepers", "insights")


class Round:
    """A round that has been planned. Its plan is written last, so a round without one is planned again."""

    def __init__(self, work: Path, index: int) -> None:
        self.index = index
        self._folder = work / f"round-{index}"
        self._retired = work / f"retired-{index}"
        self._traffic = self._folder / "traffic.parquet"
        self.rows, self.seconds, self.attempt = 0, 0.0, ""
        self.is_last = True
        self.common_tokens = 0
        self.keepers: list[tuple[int, int]] = []
        self.insights: dict[str, Any] = {}
        """For the first round, its `tree` and the job's `warnings`."""
        self.shards: list[Shard] = []

    def load(self) -> bool:
        """Read the plan. False if it is missing or damaged."""
        if (plan := read_json(self._folder / "plan.json")) is None or not plan.keys() >= {*_PLAN_KEYS, "shards"}:
            return False
        vars(self).update({key: plan[key] for key in _PLAN_KEYS}, shards=[Shard(*shard) for shard in plan["shards"]])
        files = [
            self._folder / _SETTLED,
            self._folder / _FOLLOWERS,
            self._traffic,
            *map(self._requests_path, self.pending),
        ]
        return all(map(is_whole_parquet, files))

    def plan(self, workload: Workload, earlier: Sequence["Round"], attempt: str, sources: Sequence[Source]) -> None:
        """The round's folder must not exist. Whatever good answers it had when it was retired are kept."""
        started = time.perf_counter()
        self._folder.mkdir()
        self.shards = []
        for begun in begun_shards(self._retired).values():
            begun.close()
        with TemporaryDirectory(prefix=".sorting-", dir=self._folder) as scratch:
            planner = Planner(workload, Path(scratch))
            salvage = Salvage(_whole_entry_files(self._retired), with_errors=False)
            follow_ups = Salvage(earlier[0]._follow_up_files() if earlier else [], with_errors=True)
            with entry_writer(self._folder / _SETTLED, salvage.efforts()) as settle:
                planner.collect([planned.entries() for planned in earlier], settle, [salvage, follow_ups, *sources])
            self._write_shards(planner, workload)
        with durable(self._traffic) as file:
            columns = {field.name: getattr(planner.traffic, field.name) for field in fields(Traffic)}
            pq.write_table(pa.table(columns), file, compression="zstd")
        if not earlier:
            self.insights = {"tree": planner.tree, "warnings": job_warnings(workload, planner.traffic, planner.rows)}
            for warning in self.insights["warnings"]:
                logger.warning("%s (%s)", warning["message"], warning["code"])
        self.rows, self.seconds, self.attempt = planner.rows, time.perf_counter() - started, attempt
        self.is_last, self.common_tokens = not (planner.note_tokens or planner.has_waiting), planner.common_tokens
        write_json(self._folder / "plan.json", {key: getattr(self, key) for key in (*_PLAN_KEYS, "shards")})
        shutil.rmtree(self._retired, ignore_errors=True)

    def retire(self) -> None:
        """Set the round aside, to be planned again."""
        if _whole_entry_files(self._folder):  # It has taken over whatever an older one had.
            shutil.rmtree(self._retired, ignore_errors=True)
            self._folder.rename(self._retired)
        else:
            shutil.rmtree(self._folder)

    @property
    def pending(self) -> list[int]:
        """The shards whose answers are not stored, or not readable."""
        return [shard for shard in range(len(self.shards)) if not is_whole_parquet(self._answers_path(shard))]

    @property
    def has_errors(self) -> bool:
        parts = [part for begun in begun_shards(self._folder).values() for part in begun.parts]
        return has_errors([*_whole_entry_files(self._folder), *parts])

    def resume(self) -> int:
        """Close the shards that lack nothing but follow-ups. Returns the number of answers that the others have."""
        kept = 0
        for shard, begun in begun_shards(self._folder).items():
            if (answered := len(begun.answered())) == self.shards[shard].requests:
                begun.close()
            else:
                kept += answered
        return kept

    def requests(self, shard: int) -> list[Planned]:
        """Those that have no stored answer."""
        requests = list(read_requests(self._requests_path(shard)))
        first = sum(before.requests for before in self.shards[:shard]) if self.keepers else 0
        for place, length in self.keepers:
            if 0 <= place - first < len(requests):
                requests[place - first].keep = length
        answered = self._answers(shard).answered()
        return [request for request in requests if request.order not in answered] if answered else requests

    def traffic(self) -> Traffic:
        with pq.ParquetFile(self._traffic) as file:
            table = file.read()
        return Traffic.of({name: table[name].to_numpy() for name in table.column_names})

    def store_part(self, shard: int, entries: Sequence[Entry], efforts: Iterable[Effort]) -> None:
        self._answers(shard).add(entries, efforts)

    def store(self, shard: int, entries: Sequence[Entry], efforts: Iterable[Effort]) -> None:
        """Takes the shard's last entries."""
        self._answers(shard).close(entries, efforts)

    def complete(self, run_id: str) -> None:
        """Once every shard is stored, give the duplicates their answers."""
        if not is_whole_parquet(self._folder / _DUPLICATES):
            answers = list(map(self._answers_path, range(len(self.shards))))
            with entry_writer(self._folder / _DUPLICATES, ()) as write:
                copies = answered_followers(self._folder / _FOLLOWERS, answers, run_id)
                for entries in counting(copies, "Answering duplicates", "shards"):
                    write(entries)

    @property
    def entry_files(self) -> list[Path]:
        return [self._folder / _SETTLED, self._folder / _DUPLICATES, *map(self._answers_path, range(len(self.shards)))]

    def efforts(self) -> list[Effort]:
        return read_efforts(self.entry_files)

    def entries(self) -> Iterator[Entry]:
        """Every entry of a finished round, back in input order."""
        return in_input_order(self.entry_files)

    def _write_shards(self, planner: Planner, workload: Workload) -> None:
        options, keepers = workload.options, Keepers(planner.unsettled)
        tokens = SHARD_SECONDS * workload.model.tokens_per_second
        most = most_requests(planner.unsettled, options.workers)
        with entry_writer(self._folder / _FOLLOWERS, ()) as follow:
            ordered = planner.ordered(follow)
            ordered = map(keepers.note, ordered) if options.cache == "all" else ordered
            for shard in cut_shards(ordered, options.shard_rows, tokens, most):
                with durable(self._requests_path(len(self.shards))) as file:
                    write_requests(file, [request for request, _ in shard])
                self.shards.append(Shard.of(shard))
        self.keepers = keepers.chosen()

    def _follow_up_files(self) -> list[Path]:
        return list(filter(is_whole_parquet, (self._answers(shard).follow_ups for shard in range(len(self.shards)))))

    def _answers(self, shard: int) -> ShardAnswers:
        return ShardAnswers(self._folder, shard)

    def _requests_path(self, shard: int) -> Path:
        return self._folder / f"requests-{shard:05}.parquet"

    def _answers_path(self, shard: int) -> Path:
        return self._answers(shard).file


def stored_rounds(work: Path) -> list[Round]:
    """The rounds that have a folder, not loaded, in order."""
    indices = sorted(int(folder.name.removeprefix("round-")) for folder in work.glob("round-[0-9]*"))
    return [Round(work, index) for index in indices]


def _whole_entry_files(folder: Path) -> list[Path]:
    paths = [folder / _SETTLED, folder / _DUPLICATES, *sorted(folder.glob("answers-*.parquet"))]
    return list(filter(is_whole_parquet, paths))
