"""A run: plan a round, answer its shards, write the results. Resuming is skipping what is stored."""

import datetime
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import cached_property, partial
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any, Self

from prefixflow.pipeline.caches.result_cache import Cascade
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.job.options import ExportFormat, Options
from prefixflow.pipeline.planning.drafts import Draft
from prefixflow.pipeline.planning.planner import Source
from prefixflow.pipeline.records import Entry, Planned
from prefixflow.pipeline.results.export import export_results, is_edited
from prefixflow.pipeline.results.merge import Merge
from prefixflow.pipeline.results.result import RunResult
from prefixflow.pipeline.results.summary import summarize
from prefixflow.pipeline.retries import retrying, writing_to
from prefixflow.pipeline.store.durable import write_json
from prefixflow.pipeline.store.fingerprint import Fingerprint
from prefixflow.pipeline.store.folder import RunFolder, default_folder, now
from prefixflow.pipeline.store.place import open_place
from prefixflow.pipeline.store.replacement import Replacement
from prefixflow.pipeline.store.rounds import Round, stored_rounds
from prefixflow.pipeline.urls import Url
from prefixflow.pipeline.run.answering import Answering
from prefixflow.pipeline.backends.engine.child_executor import ChildCrew
from prefixflow.pipeline.backends.engine.executor import OwnCrew
from prefixflow.pipeline.backends.engine.dispatcher import Dispatcher
from prefixflow.pipeline.planning.follow_ups import FollowUps
from prefixflow.pipeline.backends.engine.worker import WorkerSettings
from prefixflow.pipeline.run.checked_job import Workload

logger = logging.getLogger(__name__)


def run_job(job: Job | str | Path, output: str | Path | None = None, **options: Any) -> RunResult:
    """Run a job without Prefect. The same call again resumes it.

    Args:
        job: A `Job`, or the path of a job file or a request table.
        output: The run folder, or its URL. By default `runs/<job name>-<fingerprint>`.
        options: The options of the command, with underscores: `model`, `cache`, `kv_memory` and so on.

    Returns:
        The finished run. Failed rows raise nothing: see `RunResult.ok`.

    Raises:
        JobError: The job, its input or an option is wrong.
        RunError: The run could not finish.
    """
    with Run(job, Options.of(output=output, **options)) as run:
        for round_index, shard in run.shards():
            retrying(partial(run.answer, round_index, shard))
        return run.finish()


class Run:
    """The steps of a run, for whoever schedules them. Making one checks the job; entering it takes the folder."""

    def __init__(
        self, job: Job | str | Path, options: Options, before_model: Callable[[], None] = lambda: None
    ) -> None:
        if options.uses_ray and find_spec("ray") is None:
            raise JobError("--workers and --ray-address need Ray: pip install 'prefixflow[ray]'")
        self._started = time.perf_counter()
        self._attempt = now()
        self._workload = workload = Workload(job, options, before_model=before_model)
        self._fingerprint = Fingerprint(workload)
        self.name = workload.job.name
        output = options.output or str(default_folder(self.name, self._fingerprint))
        self._place = open_place(output, workload.chat.date)
        self.folder = self._place.shown
        for file in filter(self._place.holds, [*workload.table.paths, *workload.files.digests]):
            raise JobError(f"the output folder {self.folder} holds the input {file}: choose another with --output")
        self._rounds: list[Round] = []
        self._answering: dict[int, Answering] = {}
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self._place.held())
            self._home = RunFolder(self._place.path, self._place.name)
            self._home.check_is_ours()  # The lock would leave its file in a folder that is not.
            self._home.lock()
            stack.callback(self._home.unlock)
            self._replacement = Replacement(self._home, partial(retrying, self._publish))
            with writing_to(self._place.name):
                self._take_folder()
            self._resources = stack.pop_all()
        self.run_id: str = self._manifest["run_id"]
        workload, date = self._workload, datetime.date.fromisoformat(self._manifest["date"])
        if date != workload.chat.date and workload.shows_date:
            logger.warning("Resuming the unfinished run of %s, whose prompts keep that date.", date)
        workload.chat.date = date
        self._cascade = None
        if workload.options.cache == "all" and not self.is_finished:
            self._cascade = self._resources.enter_context(closing(Cascade(workload, self.run_id)))
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    @property
    def is_finished(self) -> bool:
        """Whether the folder already held the finished run."""
        return self._summary is not None

    def prepare(self) -> None:
        """Plan the first round and load the weights now, ahead of the first shard."""
        if (first := next(self._each_round(), None)) and first.pending:
            self._dispatcher.wait_for_load()

    def shards(self) -> Iterator[tuple[int, int]]:
        """The round and number of each shard to be answered. The caller answers one before asking for the next."""
        for planned in self._each_round():
            if planned.pending:
                self._dispatcher.wait_for_load()
                follow_ups = self._follow_ups() if self._workload.needed and not planned.index else None
                answering = Answering(
                    self._workload, planned, self._dispatcher, self._cascade, follow_ups, self._publish
                )
                self._answering[planned.index] = self._resources.enter_context(closing(answering))
                yield from ((planned.index, shard) for shard in answering.order)

    def answer(self, round_index: int, shard: int) -> None:
        """Return once the shard is stored. After a `TransientError` it can be called again."""
        with writing_to(self._place.name):
            self._answering[round_index].wait_for(shard)
        self._publish()

    def share_done(self, round_index: int) -> float:
        return self._answering[round_index].share_done

    def finish(self) -> RunResult:
        summary = self._summary or self._write_results()
        return RunResult(
            folder=self.folder,
            summary=summary,
            ok=self._workload.options.tolerates(summary["failed_rows"], summary["rows"]),
            already_finished=self.is_finished,
            exports=tuple(map(self._export, dict.fromkeys(self._workload.options.export))),
        )

    @cached_property
    def _dispatcher(self) -> Dispatcher:
        options = self._workload.options
        settings = WorkerSettings.of(
            self._workload, self._attempt, self._cascade.for_workers if self._cascade else None
        )
        if not options.uses_ray:
            crew = ChildCrew(settings) if options.isolates(settings.device) else OwnCrew(settings)
            self._resources.callback(crew.close)
            return Dispatcher(crew)
        from prefixflow.pipeline.backends.engine.ray_executor import ray_crew

        logger.info("Starting %d workers on Ray.", options.workers)
        return Dispatcher(self._resources.enter_context(ray_crew(settings, options.workers, options.ray_address)))

    def _sources(self, round_index: int) -> list[Source]:
        workload, sources = self._workload, self._cascade.sources(round_index) if self._cascade else []
        has_child = not workload.options.uses_ray and workload.options.isolates(workload.model.device)
        # The KV pool takes the memory that is free, so models that help to plan must have had their share first.
        return [*sources, self._load_ahead] if has_child and not workload.job.plans_with_models else sources

    def _load_ahead(self, requests: list[Planned], _: Mapping[int, Draft]) -> list[Entry]:
        """The last source. What reaches it needs the model, which can therefore load while planning goes on."""
        if requests:
            self._dispatcher  # noqa: B018
        return []

    def _follow_ups(self) -> FollowUps:
        return FollowUps(self._workload, self._store.mapped_input(), self._cascade.sources(1) if self._cascade else ())

    def _take_folder(self) -> None:
        """Sets `_store`, where the work is done: the folder itself, or its replacement."""
        options, replacement = self._workload.options, self._replacement
        if replacement.is_whole:
            self._replace()
        elif replacement.folder.read_manifest() is None:
            replacement.discard()
        is_replacing = not options.overwrite and replacement.is_of(self._fingerprint)
        self._store = replacement.folder if is_replacing else self._home
        manifest = self._store.check(self._fingerprint, options.overwrite)
        if manifest is None and self._home.manifest.exists():
            self._store = replacement.begin(with_work=False)
        self._manifest = manifest or self._store.start(self._fingerprint, self._workload.chat.date)
        if self._workload.privacy.has_sensitive:
            self._home.make_private()
        self._summary = self._store.read_summary()
        if options.retry_failed:
            self._set_failures_aside()
        if not self._summary:
            if self._store is self._home:
                replacement.discard()  # Or it could later replace results that are newer than its --overwrite.
                self._drop_exports(even_edited=False)
            self._store.drop_leftovers()
            retrying(self._publish)

    def _set_failures_aside(self) -> None:
        if self._summary and self._summary["failed_rows"]:
            self._summary, self._store = None, self._replacement.begin(with_work=True)
            self._retire(0)
            write_json(self._store.manifest, self._manifest)
        elif not self._summary and any(planned.has_errors for planned in stored_rounds(self._store.work)):
            self._retire(0)

    def _replace(self) -> None:
        self._drop_exports(even_edited=self._replacement.is_another_run)
        self._replacement.move_in()

    def _drop_exports(self, *, even_edited: bool) -> None:
        home = self._home
        for kind, file in home.exports.items():
            if not file.exists():
                continue
            if even_edited or (home.has_results() and not is_edited(home.results, file, kind)):
                file.unlink()
            else:
                logger.warning("%s may have been edited, so it stays as it is.", self.folder / file.name)

    def _each_round(self) -> Iterator[Round]:
        """Each round, planned or read back once the one before is answered."""
        if self._summary:
            return
        for index in count():
            if index == len(self._rounds):
                with writing_to(self._place.name):
                    self._rounds.append(self._open_round(index))
            yield self._rounds[index]
            with writing_to(self._place.name):
                self._rounds[index].complete(self.run_id)
            if self._rounds[index].is_last:
                return

    def _open_round(self, index: int) -> Round:
        workload, planned = self._workload, Round(self._store.work, index)
        self._store.keep_input(workload.input_schema, workload.batches(), compress=not workload.needed)
        workload.batches = self._store.input_batches
        if not planned.load():
            self._retire(index)
            planned.plan(workload, self._rounds, self._attempt, self._sources(index))
            retrying(self._publish)
        elif planned.pending:
            self._retire(index + 1)  # They were made from answers that have been lost.
        return planned

    def _retire(self, first: int) -> None:
        if rounds := [planned for planned in stored_rounds(self._store.work) if planned.index >= first]:
            for planned in reversed(rounds):
                planned.retire()
            retrying(self._publish)

    def _write_results(self) -> dict[str, Any]:
        merge = Merge(self._workload, self.run_id, self._attempt)
        with writing_to(self._place.name):
            merge.write(self._store, self._rounds)
            seconds = time.perf_counter() - self._started
            summary = summarize(self._workload, self._manifest, self._rounds, merge, self._attempt, seconds)
            summary = write_json(self._store.summary, summary)
            self._store.drop_input()
            retrying(self._publish)
            if self._store is not self._home:
                self._replace()
        if self._cascade:
            self._cascade.finish()
        return summary

    def _export(self, kind: ExportFormat) -> Path | Url:
        file = self._home.exports[kind]
        with writing_to(f"{file.name} in the finished run {self._place.name}"):
            if not file.exists():
                export_results(self._home.results, file, kind)
            elif is_edited(self._home.results, file, kind):
                raise JobError(
                    f"the run is finished, but {self.folder / file.name} has been edited, and is not replaced. "
                    "Move or delete it, then run the same command again."
                )
        retrying(self._publish)
        return self.folder / file.name

    def _publish(self) -> None:
        with writing_to(self._place.name):
            self._place.publish()
