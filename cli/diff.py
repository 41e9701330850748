"""`prefixflow diff`."""

import json
from typing import TYPE_CHECKING, Annotated

from rich.table import Column
from typer import Argument

from prefixflow.cli import options
from prefixflow.cli.exits import exit_on_error, exit_on_signal
from prefixflow.cli.terminal import print_figures, print_table, print_text, shorten

if TYPE_CHECKING:
    from prefixflow.pipeline.looking.diff import Diff, TaskChange

SHOWN_ROWS, CHANCE = 5, 0.05


def diff(
    before: Annotated[str, Argument(metavar="BEFORE", help="A run folder or URL.")],
    after: Annotated[str, Argument(metavar="AFTER", help="Another.")],
    as_json: options.Json = False,
) -> None:
    """Compare two runs: what changed in the job, and which rows were fixed or broken."""
    with exit_on_signal(), exit_on_error():
        from prefixflow.pipeline.looking import diff as looking
        from prefixflow.pipeline.looking.rows import Rows
        from prefixflow.pipeline.looking.stored_run import open_stored

        with open_stored(before) as first, open_stored(after) as second:
            found = looking.diff(Rows(first), Rows(second))
    if as_json:
        print(json.dumps(found.to_dict()))
    else:
        _print_diff(found)


def _print_diff(found: "Diff") -> None:
    changes = [
        (c["key"], *(shorten(c[side] or "", 120) for side in ("before", "after")))
        if c["before"] or c["after"]
        else (c["key"], "", "(differs)")
        for c in found.job
    ]
    if changes:
        print_table("Changes to the job", changes, [Column(name, overflow="fold") for name in ("", "before", "after")])
    else:
        print_text("The job is the same.\n")
    for task in found.tasks:
        _print_task(task, found.paired)
    for title, verdict in (("Fixed", "fixed"), ("Broken", "broken"), ("Changed otherwise", None)):
        if len(rows := found.rows.filter(found.rows["verdict"].eq_missing(verdict))):
            first = rows.head(SHOWN_ROWS).select("row", "task", "before", "after").rows()
            cells = [
                (str(row), task, *(shorten("(none)" if a is None else a, 80) for a in both))
                for row, task, *both in first
            ]
            columns = [Column(name, overflow="fold") for name in ("row", "task", "before", "after")]
            print_table(f"{title}: {len(first)} of {len(rows):,}", cells, columns)
    if found.only_before or found.only_after:
        print_text(f"Not compared: {found.only_before:,} rows of the first run and {found.only_after:,} of the second.")


def _print_task(task: "TaskChange", paired: int) -> None:
    figures = [("changed", f"{task.changed:,}", f"of {paired:,} rows")]
    if task.p_value is not None:
        figures += [("fixed", f"{task.fixed:,}", ""), ("broken", f"{task.broken:,}", "")]
        figures += [
            (
                "accuracy",
                f"{task.accuracy_before:.1%} to {task.accuracy_after:.1%}",
                f"on {task.scored:,} rows that both scored",
            )
        ]
    print_figures(task.task, figures)
    if task.p_value is not None:
        way = "better" if task.fixed > task.broken else "worse"
        finding = (
            f"The second run is {way}, by more than chance" if task.p_value < CHANCE else "The difference may be chance"
        )
        print_text(f"{finding} (paired test, p = {task.p_value:.2g}).\n")
