"""A run: plan a round, answer its shards, write the results. Resuming is skipping what is stored."""

import datetime
import logging
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, Self

from prefixflow.pipeline.early_stop import EarlyStop
from prefixflow.pipeline.errors import RunError
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.options import Options
from prefixflow.pipeline.progress import AnswerBar
from prefixflow.pipeline.results.merge import Merge
from prefixflow.pipeline.results.result import RunResult
from prefixflow.pipeline.results.summary import summarize
from prefixflow.pipeline.store.durable import read_json, write_json
from prefixflow.pipeline.store.fingerprint import fingerprint, short_name
from prefixflow.pipeline.store.folder import RunFolder, now
from prefixflow.pipeline.store.rounds import Round
from prefixflow.pipeline.validation import user_path
from prefixflow.pipeline.worker import Worker
from prefixflow.pipeline.workload import Workload

logger = logging.getLogger(__name__)


def run_job(job: Job | str | Path, output: str | Path | None = None, **options: Any) -> RunResult:
    """Run a job in this process, without Prefect. The same call again resumes it.

    Args:
        job: A `Job`, or the path of a job file or a request table.
        output: The run folder. By default `runs/<job name>-<fingerprint>`.
        options: The options of the command, with underscores: `model`, `cache`, `kv_memory` and so on.

    Returns:
        The finished run. Failed rows raise nothing: see `RunResult.ok`.

    Raises:
        JobError: The job, its input or an option is wrong.
        RunError: The run could not finish.
    """
    with Run(job, Options.of(output=output, **options)) as run:
        for planned in run.rounds():
            for shard in planned.pending:
                run.answer(planned.index, shard)
        return run.finish()


class Run:
    """The steps of a run, for whoever schedules them. Making one checks the job; entering it takes the folder."""

    def __init__(self, job: Job | str | Path, options: Options) -> None:
        self._started = time.perf_counter()
        self._attempt = now()
        self._workload = workload = Workload(job, options)
        self._fingerprint = fingerprint(workload)
        self.name = workload.job.name
        self.folder = user_path(options.output or Path("runs", f"{self.name}-{short_name(self._fingerprint)}"))
        self._store = RunFolder(self.folder)
        self._check_folder()
        self._rounds: list[Round] = []
        self._answering: dict[int, Generator[int]] = {}

    def __enter__(self) -> Self:
        self._store.lock()
        try:
            with self._writing():
                self._manifest = self._check_folder() or self._store.start(self._fingerprint, self._workload.chat.date)
            self._summary = read_json(self._store.summary) if self._store.has_results() else None
        except BaseException:
            self._store.unlock()
            raise
        self.run_id: str = self._manifest["run_id"]
        workload, date = self._workload, datetime.date.fromisoformat(self._manifest["date"])
        if date != workload.chat.date and (workload.chat.uses_date or any(task.uses_date for task in workload.tasks)):
            logger.warning("This run's prompts have the date %s. For another day's answers, pass --date.", date)
        workload.chat.date = date
        return self

    def __exit__(self, *_: object) -> None:
        for answering in self._answering.values():
            answering.close()
        self._store.unlock()

    def prepare(self) -> None:
        """Plan the first round and load the weights now, while the caller waits for something else."""
        if (first := next(self.rounds(), None)) and first.pending:
            self._worker  # noqa: B018

    def rounds(self) -> Iterator[Round]:
        """Each round, planned or read back. The caller answers its pending shards before asking for the next."""
        if self._summary:
            return
        for index in count():
            if index == len(self._rounds):
                self._rounds.append(self._open_round(index))
            yield self._rounds[index]
            if self._rounds[index].is_last:
                return

    def answer(self, round_index: int, shard: int) -> None:
        """Return once the shard is stored. Shards are asked for in order."""
        if round_index not in self._answering:
            self._answering[round_index] = self._answer_round(self._rounds[round_index])
        with self._writing():
            while next(self._answering[round_index]) != shard:
                pass

    def finish(self) -> RunResult:
        summary = self._summary or self._write_results()
        return RunResult(
            folder=self.folder,
            summary=summary,
            ok=self._workload.options.tolerates(summary["failed_rows"], summary["rows"]),
            already_finished=self._summary is not None,
        )

    @cached_property
    def _worker(self) -> Worker:
        return Worker(self._workload, self._attempt)

    def _check_folder(self) -> dict[str, Any] | None:
        inputs = [*self._workload.table.paths, *self._workload.files.digests]
        return self._store.check(self._fingerprint, inputs, self._workload.options.overwrite)

    def _open_round(self, index: int) -> Round:
        workload, planned = self._workload, Round(self._store.work, index)
        with self._writing():
            self._store.keep_input(workload.input_schema, workload.batches())
            workload.batches = self._store.input_batches
            if not planned.load():
                planned.plan(workload, self._rounds, self._attempt)
        return planned

    def _answer_round(self, planned: Round) -> Generator[int]:
        """Answers and stores the pending shards, and yields the number of each."""
        worker, pending, total = self._worker, planned.pending, sum(planned.shards)
        early_stop = EarlyStop(self._workload.options, planned.rows)
        done = total - sum(planned.shards[shard] for shard in pending)
        with closing(
            AnswerBar(
                total,
                done,
                "rows" if len(self._workload.tasks) == 1 and planned.is_last and not planned.index else "requests",
            )
        ) as bar:
            answered = worker.answer(map(planned.requests, pending), bar.add)
            for shard, (entries, effort) in zip(pending, answered, strict=True):
                planned.store(shard, entries, effort)
                early_stop.check(entries)
                if shard == pending[-1]:
                    bar.close()
                yield shard

    def _write_results(self) -> dict[str, Any]:
        merge = Merge(self._workload, self.run_id, self._attempt)
        with self._writing():
            merge.write(self._store, self._rounds)
            seconds = time.perf_counter() - self._started
            summary = summarize(self._workload, self._manifest, self._rounds, merge, self._attempt, seconds)
            summary = write_json(self._store.summary, summary)
            self._store.drop_input()
        return summary

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"cannot write to {self.folder}: {error.strerror or error}") from error
