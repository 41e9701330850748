"""The run folder: its layout, its lock, and whose run it holds."""

import datetime
import glob
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import pyarrow as pa
from filelock import FileLock, Timeout

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.job.options import ExportFormat
from prefixflow.pipeline.store.durable import durable, is_whole_parquet, read_json, write_json
from prefixflow.pipeline.store.fingerprint import Fingerprint

LOCK, MANIFEST = ".lock", "run.json"
NEXT = ".next"
"""The folder of a run that is to replace this one."""
SPENDING, BATCHES = "spending.json", "batches"
_LOOK_SECONDS = 0.5
"""Whoever asks whether the run is alive holds its lock for a moment."""
_GROUP_AND_OTHERS = 0o077
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")


def spent_at_most(work: Path) -> float:
    """The dollars that servers can have billed, with each request whose reply was lost at its worst."""
    return float((read_json(work / SPENDING) or {}).get("usd_at_most", 0))


def default_folder(name: str, fingerprint: Fingerprint) -> Path:
    """Named for the fingerprint, unless the run is in another: it began on an earlier day, or in an earlier release."""
    own = Path("runs", f"{name}-{fingerprint.short_name}")
    for other in [] if own.exists() else sorted(own.parent.glob(f"{glob.escape(name)}-{'[0-9a-f]' * 8}")):
        with suppress(JobError, OSError):
            if RunFolder(other).check(fingerprint, overwrite=False):
                return other
    return own


class RunFolder:
    def __init__(self, path: Path, name: str | None = None) -> None:
        """`name` is what messages call it."""
        self.path, self.name = path, name or str(path)
        self.results = path / "results.parquet"
        self.ledger = path / "ledger.parquet"
        self.summary = path / "summary.json"
        self.report = path / "report.html"
        self.costs = path / "costs.parquet"
        self.exports = {kind: path / f"results.{kind}" for kind in get_args(ExportFormat)}
        self.batch_output = path / "output.jsonl"
        self.batch_errors = path / "errors.jsonl"
        self.work = path / "work"
        self.manifest = path / MANIFEST
        self.calibration = path / "calibration.json"
        self.changes = path / "changes.parquet"
        derived = self.report, self.costs, self.changes, self.calibration, self.batch_output, self.batch_errors
        self.outputs = self.results, self.ledger, *derived, self.manifest, self.summary
        """What belongs to one run's results, with the summary last."""
        self.input, self.verdicts = self.work / "input.arrows", self.work / "verdicts.parquet"
        self.settings = self.work / "settings.json"
        """What the summary will say of how the run was made."""
        self._lock = FileLock(path / LOCK, timeout=_LOOK_SECONDS, thread_local=False)

    def read_manifest(self) -> dict[str, Any] | None:
        manifest = read_json(self.manifest)
        return manifest if manifest and "fingerprint" in manifest else None

    def read_summary(self) -> dict[str, Any] | None:
        """None unless the run is finished, and its results are whole."""
        return read_json(self.summary) if self.has_results() else None

    def check_is_ours(self) -> None:
        if self.read_manifest() is None and self.path.exists() and not self._is_ours():
            raise JobError(f"{self.name} exists and is not a run folder: choose another with --output")

    def check(self, fingerprint: Fingerprint, overwrite: bool) -> dict[str, Any] | None:
        """The manifest of the run to resume, or None to start one. Raises `JobError` if the folder may not be used."""
        if (manifest := self.read_manifest()) is None:
            if (self.work.exists() or self.results.exists()) and not overwrite:
                raise JobError(f"{self.name}/run.json is damaged, so the run is unknown: start again with --overwrite")
            return None
        if overwrite:
            return None
        if changed := fingerprint.differences(manifest, self.summary.exists()):
            raise JobError(
                f"{self.name} holds another run; what changed: {', '.join(changed)}. "
                "Choose another folder with --output, or replace that run with --overwrite."
            )
        return manifest

    def check_has_no_batches(self) -> None:
        """Ahead of replacing its run."""
        if not self.summary.exists() and any((batches := self.work / BATCHES).glob("*.json")):
            raise JobError(
                f"{self.name} has batches at a provider, which are paid for. Collect them with the same command "
                f"without --overwrite, or give them up by deleting {batches}."
            )

    def lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise JobError(f"another run is writing to {self.name}") from None
        except OSError as error:
            raise JobError(f"cannot write to {self.name}: {error.strerror}") from None

    def is_locked(self) -> bool:
        try:
            with FileLock(self.path / LOCK, blocking=False):
                return False
        except OSError as error:  # A folder that cannot be written to cannot be asked.
            return isinstance(error, Timeout)

    def make_private(self) -> None:
        try:
            if (mode := self.path.stat().st_mode) & _GROUP_AND_OTHERS:
                self.path.chmod(mode & ~_GROUP_AND_OTHERS)
        except OSError as error:
            raise JobError(
                f"the job has sensitive rows, but {self.name} cannot be closed to other users ({error.strerror}): "
                "choose a folder of your own with --output"
            ) from None

    def unlock(self) -> None:
        self._lock.release()

    def start(self, fingerprint: Fingerprint) -> dict[str, Any]:
        """Returns the new run's manifest."""
        manifest = {"run_id": uuid.uuid4().hex[:12], "started_at": now(), "date": fingerprint.date}
        return write_json(self.manifest, manifest | {"fingerprint": fingerprint.parts})

    def drop_leftovers(self) -> None:
        """Remove the scratch folders of a process that was killed."""
        for scratch in list(self.work.glob("*/.sorting-*")):
            shutil.rmtree(scratch)

    def has_results(self) -> bool:
        return is_whole_parquet(self.results) and is_whole_parquet(self.ledger)

    def keep_input(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch], *, compress: bool) -> None:
        if self._has_input():
            return
        self.work.mkdir(exist_ok=True)
        options = pa.ipc.IpcWriteOptions(compression="zstd" if compress else None)
        with durable(self.input) as file, pa.ipc.new_stream(file, schema, options=options) as writer:
            for batch in batches:
                writer.write_batch(batch)

    def input_batches(self) -> Iterator[pa.RecordBatch]:
        with self.input.open("rb") as file:
            yield from pa.ipc.open_stream(file)

    def mapped_input(self) -> pa.Table:
        """For reading rows in any order. Unless the copy is compressed, it stays on the disk."""
        return pa.ipc.open_stream(pa.memory_map(str(self.input))).read_all()

    def _has_input(self) -> bool:
        """Arrow reads a stream that was cut between two batches as a shorter table, so its end marker is checked."""
        try:
            with self.input.open("rb") as file:
                file.seek(-len(_END_OF_STREAM), os.SEEK_END)
                return file.read() == _END_OF_STREAM
        except OSError:
            return False

    def _is_ours(self) -> bool:
        """Whether it is empty or has our lock file, which is the first thing that a run makes."""
        return self.path.is_dir() and (
            {file.name for file in self.path.iterdir()} <= {LOCK, f".{MANIFEST}.partial"}
            or (self.manifest.exists() and (self.path / LOCK).exists())
        )
