"""What a run prints when it ends: its first results, what was saved, and where the results are."""

from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

import polars as pl
from rich.table import Column

from prefixflow.cli.terminal import print_errors, print_figures, print_table, print_text, share, shorten
from prefixflow.pipeline import RunResult

FIRST_ROWS = 3


def print_outcome(result: RunResult) -> None:
    _print_first_rows(result.results_path)
    print_errors(result.summary["errors"])
    _print_savings(result.summary)
    if result.already_finished:
        print_text("This run had already finished. Pass --overwrite to run it again.")
    print_text(f"Results: {result.results_path}")


def _print_first_rows(path: Path) -> None:
    for row in pl.scan_parquet(path, glob=False).head(FIRST_ROWS).collect().iter_rows(named=True):
        # The id, the kept columns and the answers lie between the row number and the status.
        names = [*takewhile(lambda name: name != "status", row), "error"]
        cells = [
            (name, shorten(str(row[name])))
            for name in names
            if name not in ("run_id", "row") and not name.endswith("_finish_reason") and row[name] is not None
        ]
        print_table(f"Row {row['row']}", cells, [Column(style="cyan", overflow="fold"), Column(overflow="fold")])


def _print_savings(summary: Mapping[str, Any]) -> None:
    prompt, computed, seconds = summary["prompt_tokens"], summary["computed_tokens"], summary["seconds"]
    print_figures(
        "Summary",
        [
            ("rows", f"{summary['rows']:,}", f"{summary['failed_rows']:,} failed"),
            ("prompt tokens", f"{prompt:,}", ""),
            ("  computed", f"{computed:,}", share(computed, prompt)),
            ("  saved", f"{prompt - computed:,}", share(prompt - computed, prompt)),
            ("answer tokens", f"{summary['completion_tokens']:,}", ""),
            ("seconds", f"{seconds['total']:,.1f}", f"{seconds['engine']:,.1f} in the engine"),
        ],
    )
