"""Takes the output folder for a run: to start it, to resume it, or to replace what is there."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.job.options import ExportFormat, Options
from prefixflow.pipeline.results.export import export_results, is_edited, is_export
from prefixflow.pipeline.retries import retrying, writing_to
from prefixflow.pipeline.store.durable import FORMAT_VERSION, write_json
from prefixflow.pipeline.store.fingerprint import Fingerprint
from prefixflow.pipeline.store.folder import RunFolder
from prefixflow.pipeline.store.place import Place
from prefixflow.pipeline.store.replacement import Replacement
from prefixflow.pipeline.store.rounds import round_folders
from prefixflow.pipeline.tasks.input import Input
from prefixflow.pipeline.urls import Url

logger = logging.getLogger(__name__)


@contextmanager
def open_output(place: Place, fingerprint: Fingerprint, options: Options, is_private: bool) -> Iterator["Output"]:
    with place.opened():
        home = RunFolder(place.path, place.name)
        home.check_is_ours()  # The lock would leave its file in a folder that is not.
        home.lock()
        try:
            with writing_to(place.name):
                output = Output(place, home, fingerprint, options, is_private)
            yield output
        finally:
            home.unlock()


class Output:
    def __init__(
        self, place: Place, home: RunFolder, fingerprint: Fingerprint, options: Options, is_private: bool
    ) -> None:
        self.place, self._home = place, home
        self._replacement = replacement = Replacement(home, self.sync)
        if replacement.is_whole:
            self._replace()
        elif replacement.folder.read_manifest() is None:
            replacement.discard()
        for folder in (home, replacement.folder) if options.overwrite else ():
            folder.check_has_no_batches()
        self.folder = replacement.folder if not options.overwrite and replacement.is_of(fingerprint) else home
        """Where the work is done: the output folder itself, or its replacement."""
        manifest = self.folder.check(fingerprint, options.overwrite)
        if manifest is None and home.manifest.exists():
            self.folder = replacement.begin(with_work=False)
        self.manifest = manifest or self.folder.start(fingerprint)
        if is_private:
            home.make_private()
        self.summary = self.folder.read_summary()
        """That of the finished run which was found there."""
        if options.retry_failed:
            self._set_failures_aside()
        if not self.summary:
            if self.folder is home:
                replacement.discard()  # Or it could later replace results that are newer than its --overwrite.
                self._drop_exports(even_edited=False)
            if self.manifest["format_version"] < FORMAT_VERSION:  # Older releases cannot read what is added now.
                write_json(self.folder.manifest, self.manifest)
            self.folder.drop_leftovers()
            self.sync()

    def keep(self, input: Input, settings: Mapping[str, Any], *, compress: bool) -> Input:
        """The run's own copy, so that a table replaced during the night cannot mix into it."""
        if not self.summary:
            with writing_to(self.place.name):
                self.folder.keep_input(input.schema, input.batches(), compress=compress)
                write_json(self.folder.settings, settings)
        # The folder is looked up late, since a replacement moves in.
        return replace(input, batches=lambda: self.folder.input_batches()) if self.folder.input.exists() else input

    def sync(self) -> None:
        retrying(self.try_to_sync)

    def try_to_sync(self) -> None:
        with writing_to(self.place.name):
            self.place.sync()

    def retire_rounds(self, first: int) -> None:
        if rounds := [each for each in round_folders(self.folder.work) if each.index >= first]:
            for each in reversed(rounds):
                each.retire()
            self.sync()

    def finish(self, summary: dict[str, Any]) -> dict[str, Any]:
        """Once the results are written. Returns the summary as it is stored."""
        summary = write_json(self.folder.summary, summary)
        self.sync()
        if self.folder is not self._home:
            self._replace()
            self.folder = self._home
        return summary

    def amend(self, summary: dict[str, Any], keys: Mapping[str, Any]) -> None:
        """Adds to the finished run's `summary`, in its file too."""
        if any(summary.get(key) != value for key, value in keys.items()):
            summary |= keys
            with writing_to(self.place.name):
                write_json(self._home.summary, summary)
            self.sync()

    def export(self, kind: ExportFormat, flat: bool) -> Path | Url:
        file = self._home.exports[kind]
        with writing_to(f"{file.name} in the finished run {self.place.name}"):
            results = self._home.results
            is_stale = file.exists() and not is_export(results, file, kind, flat)
            if is_stale and not is_export(results, file, kind, not flat):
                raise JobError(
                    f"the run is finished, but {self.place.shown / file.name} has been edited, and is not replaced. "
                    "Move or delete it, then run the same command again."
                )
            if is_stale or not file.exists():
                export_results(results, file, kind, flat)
        self.sync()
        return self.place.shown / file.name

    def _set_failures_aside(self) -> None:
        if self.summary and self.summary["failed_rows"]:
            self.summary, self.folder = None, self._replacement.begin(with_work=True)
            self.retire_rounds(0)
            write_json(self.folder.manifest, self.manifest)
        elif not self.summary and any(each.has_errors for each in round_folders(self.folder.work)):
            self.retire_rounds(0)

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
                logger.warning("%s may have been edited, so it stays as it is.", self.place.shown / file.name)
