"""A run: plan a round, answer its shards, write the results. Resuming is skipping what is stored."""

import datetime
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from prefixflow.pipeline.backends.backend import Attempt, Backend, Workers
from prefixflow.pipeline.backends.choosing import Kept
from prefixflow.pipeline.caches.result_cache import ResultCache
from prefixflow.pipeline.errors import JobError, RunError
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.looking.stored_run import StoredRun
from prefixflow.pipeline.planning.builder import RequestBuilder
from prefixflow.pipeline.planning.follow_ups import FollowUps, with_their_dependents
from prefixflow.pipeline.planning.planner import Source
from prefixflow.pipeline.publishing.checks import failed_checks
from prefixflow.pipeline.publishing.publisher import Publisher
from prefixflow.pipeline.records import Answer, Request
from prefixflow.pipeline.results.merge import Merge
from prefixflow.pipeline.results.result import RunResult
from prefixflow.pipeline.results.summary import on_labels, on_servers, settings, totals
from prefixflow.pipeline.retries import writing_to
from prefixflow.pipeline.run.answering import Answering
from prefixflow.pipeline.run.calibrating import fit_calibrations, write_calibrations
from prefixflow.pipeline.run.checked_job import CheckedJob, check_job, models_of
from prefixflow.pipeline.run.early_stop import EarlyStop
from prefixflow.pipeline.run.output import Output, open_output
from prefixflow.pipeline.run.round_writer import write_round
from prefixflow.pipeline.run.watch import Watch
from prefixflow.pipeline.store.folder import default_folder, now, spent_at_most
from prefixflow.pipeline.store.place import open_place
from prefixflow.pipeline.store.rounds import Round, RoundFolder

logger = logging.getLogger(__name__)


class _Lane(NamedTuple):
    """What a run has for each of its models. Rounds take them in turn."""

    backend: Backend
    builder: RequestBuilder
    cache: ResultCache | None

    def sources(self, round_index: int) -> list[Source]:
        return self.cache.sources(round_index) if self.cache else []


@contextmanager
def open_run(
    job: Job | str | Path, options: Options, before_model: Callable[[], None] = lambda: None, kept: Kept | None = None
) -> Iterator["Run"]:
    """Checks the job, and then takes its folder.

    `before_model` is called once the job and its input have passed, ahead of the seconds that the model takes.
    """
    started, checked = time.perf_counter(), check_job(job, options)
    publisher = None if checked.is_trial else checked.publisher()
    if publisher:
        publisher.check()  # A table that cannot be written to is refused now, and not after the night's work.
    before_model()
    backends = checked.backends(kept)
    fingerprint = checked.fingerprint(checked.builders(models_of(backends)))
    place = open_place(options.output or str(default_folder(checked.job.name, fingerprint)), checked.date)
    for file in filter(place.contains, [*checked.input.table.paths, *checked.files.digests]):
        raise JobError(f"the output folder {place.shown} holds the input {file}: choose another with --output")
    if publisher and place.contains(publisher.place):
        raise JobError(f"publish: the output folder {place.shown} is one run's, so the table belongs outside of it")
    with open_output(place, fingerprint, options, checked.privacy.has_sensitive) as output, ExitStack() as stack:
        date = datetime.date.fromisoformat(output.manifest["date"])
        if date != checked.date and fingerprint.shows_date:
            logger.warning("Resuming the unfinished run of %s, whose prompts keep that date.", date)
        made = settings(checked.job, options, checked.input.table, backends[checked.tasks.in_order[0].name].model)
        classes = {task.name: checked.input.table.class_names(task.expected) for task in checked.tasks if task.expected}
        copy = output.keep(checked.input, made | {"classes": classes}, compress=not checked.tasks.needed)
        yield Run(replace(checked, date=date, input=copy), backends, output, started, stack, publisher)


class Run:
    """The steps of a run, for whoever schedules them."""

    def __init__(
        self,
        checked: CheckedJob,
        backends: Mapping[str, Backend],
        output: Output,
        started: float,
        stack: ExitStack,
        publisher: Publisher | None,
    ) -> None:
        self._checked, self._output, self._resources = checked, output, stack
        self._attempt, self._start_time, self._publisher = now(), started, publisher
        self.name, self.folder = checked.job.name, output.place.shown
        self.run_id: str = output.manifest["run_id"]
        self.is_finished = output.summary is not None
        """Whether the folder already held the finished run."""
        self._writing = partial(writing_to, output.place.name)
        in_order = dict.fromkeys(backends[task.name] for task in checked.tasks)
        self._models = models_of(backends)
        self._lanes = list(map(self._lane, in_order, checked.builders(self._models)))
        self._rounds: list[Round] = []
        self._answering: dict[int, Answering] = {}
        self._started: dict[Backend, Workers] = {}
        self._running = stack.enter_context(ExitStack())

    def prepare(self) -> None:
        """Plan the first round and load the weights now, ahead of the first shard."""
        if (first := next(self._each_round(), None)) and first.pending:
            self._workers(self._lanes[0]).wait_until_ready()

    def shards(self) -> Iterator[tuple[int, int]]:
        """The round and number of each shard to be answered. The caller answers one before asking for the next."""
        for round_ in self._each_round():
            if round_.pending:
                self._answering[round_.index] = answering = self._resources.enter_context(closing(self._begin(round_)))
                yield from ((round_.index, shard) for shard in answering.order)

    def answer(self, round_index: int, shard: int) -> None:
        """Return once the shard is stored. After a `TransientError` it can be called again."""
        with self._writing():
            self._answering[round_index].wait_for(shard)
        self._output.try_to_sync()

    def share_done(self, round_index: int) -> float:
        return self._answering[round_index].share_done

    def finish(self) -> RunResult:
        summary, options = self._output.summary or self._write_results(), self._checked.options
        is_good = options.tolerates(summary["failed_rows"], summary["rows"])
        self._publish(summary, is_good)
        return RunResult(
            folder=self.folder,
            summary=summary,
            ok=is_good and not summary.get("failed_checks"),
            already_finished=self.is_finished,
            index=self._checked.index,
            exports=tuple(self._output.export(kind, options.flat) for kind in dict.fromkeys(options.export)),
        )

    def _publish(self, summary: dict[str, Any], is_good: bool) -> None:
        checked, record = self._checked, partial(self._output.amend, summary)
        if not self._publisher:
            if (
                failed := list(failed_checks(checked.job, summary, None, checked.is_trial))
            ) or "failed_checks" in summary:
                record({"failed_checks": failed})
            if checked.job.publish:
                logger.warning("Nothing is published, since --limit or --sample runs only some of the rows.")
            return
        try:
            self._publisher.publish(StoredRun(self._output.folder.path, self.folder), checked.input, is_good, record)
        except JobError as error:
            raise RunError(
                f"{str(error).rstrip('.')}. The run is finished, and the same command publishes it."
            ) from None

    def _lane(self, backend: Backend, builder: RequestBuilder) -> _Lane:
        checked = self._checked
        if checked.options.cache != "all" or self.is_finished:
            return _Lane(backend, builder, None)
        cache = ResultCache(checked.job, builder, checked.cache_settings, backend.answer_alone)
        return _Lane(backend, builder, self._resources.enter_context(closing(cache)))

    def _workers(self, lane: _Lane) -> Workers:
        """One model's at a time, since each may take all the memory that is free."""
        if lane.backend not in self._started:
            self._stop_workers()
            prefixes = lane.cache.prefix_settings if lane.cache else None
            attempt = Attempt(self._attempt, self._output.folder.work, self._output.sync, prefixes)
            self._started[lane.backend] = self._running.enter_context(lane.backend.start(attempt))
        return self._started[lane.backend]

    def _stop_workers(self) -> None:
        self._started.clear()
        self._running.close()

    def _begin(self, round_: Round) -> Answering:
        checked, lane, follow_ups = self._checked, self._lanes[round_.index % len(self._lanes)], None
        (workers := self._workers(lane)).wait_until_ready()
        if checked.tasks.needed and not round_.index:
            follow_ups = FollowUps(lane.builder, self._output.folder.mapped_input(), lane.sources(1))
        early_stop = EarlyStop(checked.options, checked.privacy, round_.plan.rows)
        unit = "rows" if len(checked.tasks.in_order) == 1 and round_.plan.is_last and not round_.index else "requests"
        remember = partial(lane.cache.remember, run_id=self.run_id) if lane.cache else lambda _: None
        watch = Watch(checked.tasks, checked.input, checked.privacy, round_)
        return Answering(round_, workers, follow_ups, remember, early_stop, self._output.try_to_sync, unit, watch)

    def _each_round(self) -> Iterator[Round]:
        """Each round, planned or read back once the one before is answered."""
        for index in () if self.is_finished else count():
            if index == len(self._rounds):
                with self._writing():
                    self._rounds.append(self._open_round(index))
            yield self._rounds[index]
            with self._writing():
                self._rounds[index].complete(self.run_id)
                fitted = self._output.folder.work / self._output.folder.calibration.name
                fit_calibrations(self._checked.tasks, self._models, self._rounds[: index + 1], fitted)
            if self._rounds[index].is_last:
                return

    def _open_round(self, index: int) -> Round:
        folder, lane = RoundFolder(self._output.folder.work, index), self._lanes[index % len(self._lanes)]
        if round_ := folder.load():
            if round_.pending:
                self._output.retire_rounds(index + 1)  # They were made from answers that have been lost.
            return round_
        self._output.retire_rounds(index)
        job, options, sources = self._checked.job, self._checked.options, lane.sources(index)
        sources += [with_their_dependents] if self._checked.tasks.needed else []
        # The KV pool takes the memory that is free, so models that help to plan must have had their share first.
        sources += [] if job.plans_with_models else [partial(self._start_ahead, lane)]
        round_ = write_round(
            folder, job, options, lane.builder, self._rounds, sources, self._attempt, lane.backend.expect
        )
        self._output.sync()
        return round_

    def _start_ahead(self, lane: _Lane, requests: list[Request], _: object) -> list[Answer]:
        """What reaches this last source needs the model. Workers in other processes can load while planning goes on."""
        if requests:
            self._workers(lane)
        return []

    def _write_results(self) -> dict[str, Any]:
        checked, output, model = self._checked, self._output, self._lanes[0].builder.model
        merge = Merge(checked.tasks, self._models, checked.input, checked.privacy, self.run_id, self._attempt)
        with self._writing():
            merge.write(output.folder, self._rounds, checked.options.model or checked.job.model)
            write_calibrations(checked.tasks, output.folder.calibration)
            seconds = time.perf_counter() - self._start_time
            summary = {"run_id": self.run_id, "started_at": output.manifest["started_at"], "finished_at": now()}
            summary |= totals(merge, self._rounds, self._attempt, seconds, model.workers)
            self._stop_workers()  # They settle what they have spent.
            summary["server"] = on_servers(merge, self._rounds, spent_at_most(output.folder.work))
            summary |= on_labels(merge, checked.tasks, self._models, self._rounds)
            summary |= settings(checked.job, checked.options, checked.input.table, model)
            stored = output.finish(summary | self._rounds[0].plan.insights)
        for cache in filter(None, (lane.cache for lane in self._lanes)):
            cache.finish()
        return stored
