"""What a run prints when it ends: its first results, what was saved, and where the results are."""

import math
import shlex
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from rich.table import Column

from prefixflow.cli.prices import print_server
from prefixflow.cli.terminal import as_text, print_errors, print_figures, print_table, print_text, share, shorten
from prefixflow.pipeline import RunResult
from prefixflow.pipeline.prices.bills import money
from prefixflow.pipeline.report.choices import own_cost
from prefixflow.pipeline.report.escalation import HEADER, escalation_rows
from prefixflow.pipeline.results.result import accuracies
from prefixflow.pipeline.tables.arrow import python_rows
from prefixflow.pipeline.urls import Url

FIRST_ROWS = 3
CONFUSIONS = 5


def print_outcome(result: RunResult) -> None:
    # Of a run that does not count them, any row may be one if the job has the key.
    if result.summary.get("sensitive_rows", "sensitive" in result.summary["job"]):
        print_text("No rows are shown, since some are sensitive.\n")
    else:
        _print_first_rows(result.results_path)
    print_errors(result.summary["errors"])
    for task, metrics in result.summary["metrics"].items():
        _print_quality(task, metrics)
    for task, own in result.summary.get("calibration", {}).items():
        print_text(f"Calibration of {task}: {own['form']}, from {own['rows']:,} rows; saved in calibration.json.\n")
    for task in result.summary.get("escalation", ()):
        columns = [Column(name, justify="right" if name else "left") for name in HEADER]
        print_table(f"Escalation of {task}", escalation_rows(result.summary, task), columns)
    for task, counts in result.summary.get("sources", {}).items():
        found = "Sources of {}: {unfound:,} of {values:,} values are not in their document, in {unfound_rows:,} rows.\n"
        print_text(found.format(task, **counts))
    _print_savings(result.summary)
    if (server := result.summary.get("server")) and server["requests"]:
        print_server(server["expected"], server["real"])
        for gap in server["gaps"]:
            print_text(f"{gap}\n")
    if publish := result.summary.get("publish"):
        changes = [(kind.replace("_", " "), f"{rows:,}", "") for kind, rows in result.summary["changes"].items()]
        print_figures("Changes against the table as it was", changes)
        print_text(f"Published: {publish['to']}" if publish["published"] else f"Not published: {publish['reason']}.")
    if result.already_finished:
        print_text("This run had already finished. Pass --overwrite to run it again.")
    print_text(f"Results: {result.results_path}")
    for file in result.exports:
        print_text(f"Exported: {file}")
    _print_next_steps(result)


def _print_next_steps(result: RunResult) -> None:
    run, summary = shlex.quote(str(result.folder)), result.summary
    looks = ["--failed"] * bool(summary["failed_rows"]) + ["--wrong"] * any(a < 1 for a in accuracies(summary).values())
    steps = [f"prefixflow show {run} {flag}".strip() for flag in looks or [""]]
    print_text("\n  ".join(["Next:", *steps, f"prefixflow report {run}"]))


def _print_first_rows(path: Path | Url) -> None:
    with pq.ParquetFile(path.open() if isinstance(path, Url) else path) as file:
        columns, batch = file.schema_arrow.names, next(file.iter_batches(FIRST_ROWS), None)
    for values in python_rows(batch) if batch else ():
        row = dict(zip(columns, values, strict=True))
        # The id, the kept columns and the answers lie between the row number and the status.
        names = [*takewhile(lambda name: name != "status", row), "error"]
        cells = [
            (name, shorten(as_text(row[name])))
            for name in names
            if name not in ("run_id", "row")
            and not name.endswith(("_finish_reason", "_sources"))
            and row[name] is not None
        ]
        print_table(f"Row {row['row']}", cells, [Column(style="cyan", overflow="fold"), Column(overflow="fold")])


def _print_quality(task: str, metrics: Mapping[str, Any]) -> None:
    if "rows" not in metrics:  # A request table that mixes kinds of answer has metrics for each.
        for kind, own in metrics.items():
            _print_quality(f"{task} ({kind})", own)
        return
    interval = metrics.get("accuracy_interval")
    remarks = {"accuracy": "95% interval: {:.1%} to {:.1%}".format(*interval)} if interval else {}
    figures = [(name, f"{v:.1%}", remarks.get(name, "")) for name, v in metrics.items() if isinstance(v, float)]
    figures += [(name, f"{value:.1%}", "a baseline") for name, value in metrics.get("baselines", {}).items()]
    figures += [(f"  {field}", f"{value:.1%}", "") for field, value in metrics.get("fields", {}).items()]
    if "example_rows" in metrics:
        figures.append(("not scored", f"{metrics['example_rows']:,}", "rows that are among the examples"))
    if "calibration_rows" in metrics:
        figures.append(("not scored", f"{metrics['calibration_rows']:,}", "rows that served for calibration"))
    print_figures(f"Quality of {task}, on {metrics['rows']:,} {'row' if metrics['rows'] == 1 else 'rows'}", figures)
    if metrics.get("accuracy", 1) <= metrics.get("baselines", {}).get("commonest_label", 0) < 1:
        print_text("That is no better than giving every row one label. Try examples and a calibration.\n")
    if thresholds := metrics.get("thresholds"):
        points = [(f"{math.floor(1000 * t['confidence']) / 1000}", t["coverage"], t["accuracy"]) for t in thresholds]
        lines = dict.fromkeys((least, f"{covered:.1%}", f"{right:.1%}") for least, covered, right in points)
        names = "confidence from", "rows covered", "right among them"
        print_table("Thresholds", lines, [Column(name, justify="right") for name in names])
    if confusions := metrics.get("confusions", [])[:CONFUSIONS]:
        rows = [(shorten(c["expected"]), shorten(c["answer"] or "(failed)"), f"{c['rows']:,}") for c in confusions]
        print_table(
            "Commonest confusions", rows, [Column("expected"), Column("answer"), Column("rows", justify="right")]
        )


def _print_savings(summary: Mapping[str, Any]) -> None:
    prompt, computed, seconds = summary["prompt_tokens"], summary["computed_tokens"], summary["seconds"]
    skipped, cut = summary["skipped_tokens"], summary.get("cut_answers")
    busy = "answering" if summary.get("server") else "in the engine"
    print_figures(
        "Summary",
        [
            ("rows", f"{summary['rows']:,}", f"{summary['failed_rows']:,} failed"),
            *([("answers cut short", f"{cut:,}", "by max_tokens")] if cut else []),
            ("prompt tokens", f"{prompt:,}", ""),
            ("  computed", f"{computed:,}", share(computed, prompt)),
            ("  saved", f"{prompt - computed:,}", share(prompt - computed, prompt)),
            *([("    by known answers", f"{skipped:,}", share(skipped, prompt))] if skipped else []),
            ("answer tokens", f"{summary['completion_tokens']:,}", ""),
            (
                "seconds",
                f"{seconds['total']:,.1f}",
                f"{seconds['engine']:,.1f} {busy}",
            ),
            *_cost(summary),
        ],
    )


def _cost(summary: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    if (cost := own_cost(summary, None)) is None or not summary["rows"]:
        return []
    each, month = cost.scaled(summary)
    return [
        ("cost", money(cost.usd), cost.name),
        ("  for 1,000 new rows", each, ""),
        ("  for 30 nights like it", month, ""),
    ]
