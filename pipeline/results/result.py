"""What `run_job` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl


@dataclass(frozen=True, kw_only=True)
class RunResult:
    folder: Path
    summary: dict[str, Any] = field(repr=False)
    """The contents of `summary.json`."""
    ok: bool
    """Whether no more rows failed than `max_failed` allows."""
    already_finished: bool
    """Whether the folder held the finished run, so that nothing ran."""

    @property
    def results_path(self) -> Path:
        return self.folder / "results.parquet"

    @property
    def results(self) -> pl.DataFrame:
        """One row for each input row, read from the folder."""
        return pl.read_parquet(self.results_path, glob=False)

    @property
    def ledger(self) -> pl.DataFrame:
        """One row for each model request, read from the folder."""
        return pl.read_parquet(self.folder / "ledger.parquet", glob=False)
