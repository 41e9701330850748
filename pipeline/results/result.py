"""What `run_job` returns."""

import html
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from prefixflow.pipeline.figures import share
from prefixflow.pipeline.urls import Url


@dataclass(frozen=True, kw_only=True)
class RunResult:
    folder: Path | Url
    """A URL prints without its credentials."""
    summary: dict[str, Any] = field(repr=False)
    """The contents of `summary.json`."""
    ok: bool
    """Whether the run met its `checks`, and no more rows failed than `max_failed` allows."""
    already_finished: bool
    """Whether the folder held the finished run, so that nothing ran."""
    exports: tuple[Path | Url, ...] = ()
    """The files that `export` asked for."""
    index: Any = field(default=None, repr=False, compare=False)
    """The rows' index, if the input was a pandas table."""
    so_far: tuple[pl.DataFrame, pl.DataFrame] | None = field(default=None, repr=False, compare=False)
    """Of an unfinished run: what stands for its results and its ledger."""

    @property
    def results_path(self) -> Path | Url:
        return self.folder / "results.parquet"

    @property
    def results(self) -> pl.DataFrame:
        """One row for each input row. A pandas index that is more than the rows' numbers comes as the last columns."""
        results = self._stored_results()
        if self.index is None or (self.index.names == [None] and self.index.tolist() == list(range(len(results)))):
            return results
        levels = self.index.to_frame(index=False)
        levels.columns = [str(name or "index" + "_" * at) for at, name in enumerate(self.index.names)]
        return results.hstack(pl.from_pandas(levels).drop(results.columns, strict=False))

    @property
    def ledger(self) -> pl.DataFrame:
        """One row for each model request, read from the folder."""
        return self.so_far[1] if self.so_far else _read(self.folder / "ledger.parquet")

    def to_pandas(self) -> Any:
        """The results, under the index of a pandas input."""
        results = self._stored_results().to_pandas()
        return results if self.index is None else results.set_axis(self.index)

    def _stored_results(self) -> pl.DataFrame:
        return self.so_far[0] if self.so_far else _read(self.results_path)

    def _repr_html_(self) -> str:
        summary = self.summary
        facts = [f"{summary['rows']:,} rows", f"{summary['failed_rows']:,} failed"]
        facts += [f"{task}: {share(found)} right" for task, found in accuracies(summary).items()]
        facts.append("unfinished" if self.so_far else f"{summary['seconds']['total']:,.1f} s")
        heading = f"<p><b>{html.escape(str(self.folder))}</b>: {html.escape(', '.join(facts))}</p>"
        if summary.get("sensitive_rows", "sensitive" in summary["job"]):
            return f"{heading}<p>No rows are shown, since some are sensitive.</p>"
        unshown = pl.selectors.ends_with("_tokens", "_scores") | pl.selectors.by_name(
            "run_id", "usd", "cache", require_all=False
        )
        return heading + self.results.drop(unshown)._repr_html_()


def accuracies(summary: Mapping[str, Any]) -> dict[str, float]:
    """By task. For free text it is the exact match."""
    found = {task: own.get("accuracy", own.get("exact_match")) for task, own in summary.get("metrics", {}).items()}
    return {task: value for task, value in found.items() if value is not None}


def _read(file: Path | Url) -> pl.DataFrame:
    return pl.read_parquet(file.read_bytes() if isinstance(file, Url) else file, glob=False)
