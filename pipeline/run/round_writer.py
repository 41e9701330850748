"""Plans a round into the run folder."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from prefixflow.pipeline.advice.warnings import job_warnings
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.planning.builder import RequestBuilder
from prefixflow.pipeline.planning.columns import RequestColumns
from prefixflow.pipeline.planning.front_coding import small_groups, with_shared
from prefixflow.pipeline.planning.kept_prefixes import PrefixPicker
from prefixflow.pipeline.planning.planner import Sinks, Source, plan_round
from prefixflow.pipeline.planning.shards import SHARD_SECONDS, Ordered, Shard, cut_shards, most_requests
from prefixflow.pipeline.planning.sorter import Sorter
from prefixflow.pipeline.planning.traffic import Traffic
from prefixflow.pipeline.prices.expectation import Expected
from prefixflow.pipeline.store.answer_files import answer_writer
from prefixflow.pipeline.store.prompts import PROMPTS, prompt_writer
from prefixflow.pipeline.store.rounds import Round, RoundFolder, StoredPlan

logger = logging.getLogger(__name__)


def write_round(
    folder: RoundFolder,
    job: Job,
    options: Options,
    builder: RequestBuilder,
    earlier: Sequence[Round],
    sources: Sequence[Source],
    attempt: str,
    expect: Callable[[Traffic], Expected | None],
) -> Round:
    """The folder must not exist."""
    started, retired, model = time.perf_counter(), folder.begin(), builder.model
    shards, keepers = list[Shard](), list[tuple[int, int]]()

    def write_shards(ordered: Iterator[Ordered], count: int) -> None:
        picker, most = PrefixPicker(count), most_requests(count, model.workers)
        ordered = _in_table_order(ordered, Path(mkdtemp(dir=scratch))) if model.in_table_order else ordered
        for shard in cut_shards(ordered, options.shard_rows, SHARD_SECONDS * model.tokens_per_second, most):
            folder.write_shard(len(shards), [request for request, _ in shard])
            shards.append(Shard.of(shard))
            picker.add(shard if options.cache == "all" else [])
        keepers.extend(picker.chosen())

    sources = [retired, *(first.follow_ups() for first in earlier[:1]), *sources]
    with (
        TemporaryDirectory(prefix=".sorting-", dir=folder.path) as scratch,
        answer_writer(folder.settled, retired.stats()) as settled,
        answer_writer(folder.unanswered_duplicates, ()) as duplicates,
        prompt_writer(folder.path / PROMPTS) as prompts,
    ):
        history = [each.answers() for each in earlier]
        plan = plan_round(builder, Path(scratch), Sinks(settled, duplicates, write_shards, prompts), sources, history)
    insights: dict[str, Any] = {}
    if not earlier:
        insights = {"tree": plan.tree, "warnings": job_warnings(job, builder, plan.traffic, plan.counts.rows)}
        for warning in insights["warnings"]:
            logger.warning("%s (%s)", warning["message"], warning["code"])
        for slip in plan.counts.schemas.slips():
            logger.warning("%s", slip)
    stored = StoredPlan(
        rows=plan.counts.rows,
        seconds=time.perf_counter() - started,
        attempt=attempt,
        is_last=plan.counts.is_last,
        common_tokens=plan.counts.common_tokens,
        keepers=keepers,
        insights=insights,
        shards=shards,
        expected=expect(plan.left),
    )
    return folder.finish(stored, plan.traffic)


def _in_table_order(ordered: Iterator[Ordered], scratch: Path) -> Iterator[Ordered]:
    sorter = Sorter(scratch, places=itemgetter("order"))
    for group in small_groups(request for request, _ in ordered):
        sorter.add(RequestColumns.of(group))
    return with_shared(request for part in sorter.sorted() for request in part.requests())
