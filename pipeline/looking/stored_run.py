"""A run in its folder or its object store, read without a model."""

import datetime
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl
from tenacity import retry, retry_if_exception_type, stop_after_attempt

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.looking.so_far import SoFar, read_so_far
from prefixflow.pipeline.results.result import RunResult
from prefixflow.pipeline.store import lease
from prefixflow.pipeline.store.durable import read_json
from prefixflow.pipeline.store.folder import MANIFEST, NEXT, RunFolder
from prefixflow.pipeline.store.mirror import Mirror
from prefixflow.pipeline.store.prompts import PROMPTS
from prefixflow.pipeline.templates.paths import locate
from prefixflow.pipeline.urls import Url

_as_files_come_and_go = retry(retry=retry_if_exception_type(OSError), stop=stop_after_attempt(4), reraise=True)


class StoredRun:
    def __init__(self, path: Path, place: Path | Url) -> None:
        """`path` has the files of the run at `place`."""
        self.folder, self.place = RunFolder(path), place
        if (manifest := self.folder.read_manifest()) is None:
            raise JobError(f"{place} is not a run folder: it has no run.json")
        self.manifest, self.summary = manifest, self.folder.read_summary()
        self.settings: dict[str, Any] = (read_json(self.folder.settings) or {}) | (self.summary or {})
        """Empty for an unfinished run of an earlier release."""
        self.job: dict[str, Any] = self.settings.get("job", {})

    @cached_property
    def so_far(self) -> SoFar:
        return _as_files_come_and_go(read_so_far)(self.folder.work)

    def status(self) -> dict[str, Any]:
        """Of the run that is replacing this one, if there is one."""
        run = self
        with suppress(JobError):
            run = StoredRun(self.folder.path / NEXT, self.place)
        if summary := run.summary:
            counts = {"rows": summary["rows"], "answered_rows": summary["rows"], "failed_rows": summary["failed_rows"]}
            errors = [{"code": error["code"], "rows": error["rows"]} for error in summary["errors"]]
            return {"state": "finished", **counts, "errors": errors, "seconds_left": 0}
        so_far = run.so_far
        failed = so_far.answers.filter(pl.col("row") < (so_far.rows or 0)).drop_nulls("error_code").unique("row")
        errors = (
            failed.group_by(code="error_code")
            .agg(rows=pl.len())
            .sort("rows", "code", descending=[True, False])
            .to_dicts()
        )
        counts = {"rows": so_far.rows, "answered_rows": len(so_far.answered), "failed_rows": len(failed)}
        is_alive = lease.is_held(self.place) if isinstance(self.place, Url) else self.folder.is_locked()
        return {
            "state": "running" if is_alive else "stopped",
            **counts,
            "errors": errors,
            "seconds_left": so_far.seconds_left,
        }

    @cached_property
    def sensitive_rows(self) -> pl.Series | None:
        """None where any row may be one."""
        if self.summary is None:
            has_patterns = (self.job.get("sensitive") or {}).get("patterns")  # An answer may match them.
            is_unmarked = not self.settings and "the job's 'sensitive'" in self.manifest["fingerprint"]
            return None if has_patterns or is_unmarked else self.so_far.answers.filter("is_sensitive")["row"]
        if "sensitive_rows" not in self.summary and "sensitive" in self.job:
            return None
        if not self.summary.get("sensitive_rows"):
            return pl.Series("row", [], pl.Int64)
        rows = pl.scan_parquet(self.folder.ledger, glob=False).filter("is_sensitive").select("row").collect()["row"]
        return rows if rows.n_unique() >= self.summary["sensitive_rows"] else None  # A row may have had no request.


@contextmanager
def open_stored(name: str | Path | Url, *, with_rows: bool = True) -> Iterator[StoredRun]:
    """Raises `JobError`."""
    if not isinstance(place := locate(name, datetime.date.today()), Url):
        yield StoredRun(place, place)
        return
    with TemporaryDirectory(prefix="prefixflow-look-") as copy:
        with place.reaching("read"):
            names = place.names()

            def is_wanted(name: str) -> bool:
                if name.endswith((PROMPTS, ".arrows")):
                    return with_rows
                is_done = "summary.json" in names and name.startswith("work/round-")
                return MANIFEST in names and "/requests-" not in name and not is_done

            _as_files_come_and_go(Mirror(place, Path(copy)).download)(is_wanted)
        yield StoredRun(Path(copy), place)


def read_run(folder: str | Path | Url) -> RunResult:
    """A run of any release. Of an unfinished one, the rows that are answered so far, and its status as `summary`.

    Raises:
        JobError: The folder holds no run.
    """
    with open_stored(folder, with_rows=False) as run:
        if run.summary:
            return RunResult(
                folder=run.place, summary=run.summary, ok=not run.summary["failed_rows"], already_finished=True
            )
        sensitive, status = run.sensitive_rows, run.status()
        summary = {"job": run.job, **status, "rows": status["rows"] or 0}
        summary["sensitive_rows"] = summary["rows"] if sensitive is None else sensitive.n_unique()
        frames = run.so_far.results(), run.so_far.answers.drop("order", "is_waiting").sort("row", maintain_order=True)
        return RunResult(folder=run.place, summary=summary, ok=False, already_finished=False, so_far=frames)
