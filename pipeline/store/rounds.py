"""One round in the run folder: its plan, its shards of requests, and their answers."""

import json
import logging
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prefixflow.pipeline.advice.warnings import job_warnings
from prefixflow.pipeline.planning.front_coding import read_requests, with_shared, write_requests
from prefixflow.pipeline.planning.planner import Planner
from prefixflow.pipeline.planning.shards import SHARD_SECONDS, cut_shards
from prefixflow.pipeline.planning.traffic import Traffic, TrafficLog
from prefixflow.pipeline.records import Entry, Planned, from_batches, schema_of, to_table
from prefixflow.pipeline.store.durable import durable, is_whole_parquet, read_json, write_json
from prefixflow.pipeline.workload import Workload

logger = logging.getLogger(__name__)

_ENTRIES = schema_of(Entry)
_BUCKET_REQUESTS = 100_000


@dataclass(frozen=True, kw_only=True)
class Effort:
    """What a worker spent between one stored shard and the next."""

    attempt: str
    attention: str
    forward: str
    load_seconds: float
    engine_seconds: float
    decode_seconds: float
    """Of the engine's: each step is divided by its tokens."""
    discarded_tokens: int


class Round:
    """A round that has been planned. Its plan is written last, so a round without one is planned again."""

    def __init__(self, work: Path, index: int) -> None:
        self.index = index
        self._folder = work / f"round-{index}"
        self._refused = self._folder / "refused.parquet"
        self.rows, self.seconds, self.attempt = 0, 0.0, ""
        self.is_last = True
        self.insights: dict[str, Any] = {}
        """For the first round, its `tree` and the job's `warnings`."""
        self.shards: list[int] = []
        """The number of requests in each."""

    def load(self) -> bool:
        """Read the plan. False if it is missing or damaged."""
        if (plan := read_json(self._folder / "plan.json")) is None:
            return False
        self.rows, self.seconds, self.attempt, self.shards = (plan[k] for k in ("rows", "seconds", "attempt", "shards"))
        self.is_last, self.insights = plan["is_last"], plan["insights"]
        files = [self._refused, *map(self._requests_path, self.pending)]
        return all(map(is_whole_parquet, files))

    def plan(self, workload: Workload, earlier: Sequence["Round"], attempt: str) -> None:
        started = time.perf_counter()
        # Later rounds were made from this one's old answers.
        for folder in list(self._folder.parent.glob("round-*")):
            if int(folder.name.removeprefix("round-")) >= self.index:
                shutil.rmtree(folder)
        self._folder.mkdir()
        planner = Planner(workload, self._folder)
        self.shards = []
        with durable(self._refused) as refused, pq.ParquetWriter(refused, _ENTRIES, compression="zstd") as writer:
            history = [planned.entries() for planned in earlier]
            requests = planner.plan(history, lambda entries: writer.write_table(to_table(entries, _ENTRIES)))
            tokens = SHARD_SECONDS * workload.model.tokens_per_second
            for shard in cut_shards(requests, workload.options.shard_rows, tokens):
                with durable(self._requests_path(len(self.shards))) as file:
                    write_requests(file, shard)
                self.shards.append(len(shard))
        if not earlier:
            self.insights = {"tree": planner.tree, "warnings": job_warnings(workload, planner.traffic, planner.rows)}
            for warning in self.insights["warnings"]:
                logger.warning("%s (%s)", warning["message"], warning["code"])
        self.rows, self.seconds, self.attempt = planner.rows, time.perf_counter() - started, attempt
        self.is_last = planner.note_tokens == 0
        plan = {"rows": self.rows, "seconds": self.seconds, "attempt": attempt, "shards": self.shards}
        write_json(self._folder / "plan.json", plan | {"is_last": self.is_last, "insights": self.insights})

    @property
    def pending(self) -> list[int]:
        """The shards whose answers are not stored, or not readable."""
        return [shard for shard in range(len(self.shards)) if not is_whole_parquet(self._answers_path(shard))]

    @property
    def is_whole(self) -> bool:
        """Whether every shard's requests and answers are stored."""
        return not self.pending and all(is_whole_parquet(self._requests_path(s)) for s in range(len(self.shards)))

    def requests(self, shard: int) -> list[Planned]:
        return list(read_requests(self._requests_path(shard)))

    def traffic(self) -> Traffic:
        log = TrafficLog()
        for request, shared in with_shared(chain.from_iterable(map(self.requests, range(len(self.shards))))):
            log.add(request, shared)
        return log.traffic()

    def store(self, shard: int, entries: Sequence[Entry], effort: Effort) -> None:
        table = to_table(entries, _ENTRIES).replace_schema_metadata({"effort": json.dumps(asdict(effort))})
        with durable(self._answers_path(shard)) as file:
            pq.write_table(table, file, compression="zstd")

    @property
    def entry_files(self) -> list[Path]:
        return [self._refused, *map(self._answers_path, range(len(self.shards)))]

    def efforts(self) -> list[Effort]:
        return [Effort(**json.loads(pq.read_schema(path).metadata[b"effort"])) for path in self.entry_files[1:]]

    def entries(self) -> Iterator[Entry]:
        """Every entry of a finished round, back in input order. Only one bucket of them is in memory at a time."""
        with TemporaryDirectory(dir=self._folder) as scratch:
            for path in self._deal_into_buckets(Path(scratch)):
                with path.open("rb") as file:
                    bucket = pa.ipc.open_stream(file).read_all().sort_by("order")
                yield from from_batches(Entry, bucket.to_batches(1024))

    def _deal_into_buckets(self, scratch: Path) -> list[Path]:
        writers: dict[int, pa.ipc.RecordBatchStreamWriter] = {}
        with ExitStack() as stack:
            for path in self.entry_files:
                with pq.ParquetFile(path) as file:
                    for batch in file.iter_batches():
                        buckets = batch["order"].to_numpy() // _BUCKET_REQUESTS
                        for bucket in np.unique(buckets).tolist():
                            if bucket not in writers:
                                writer = pa.ipc.new_stream(str(scratch / str(bucket)), batch.schema)
                                writers[bucket] = stack.enter_context(writer)
                            writers[bucket].write_batch(batch.filter(pa.array(buckets == bucket)))
        return [scratch / str(bucket) for bucket in sorted(writers)]

    def _requests_path(self, shard: int) -> Path:
        return self._folder / f"requests-{shard:05}.parquet"

    def _answers_path(self, shard: int) -> Path:
        return self._folder / f"answers-{shard:05}.parquet"
