"""`prefixflow show`."""

import sys
from collections.abc import Mapping
from typing import Annotated, Any

from rich.table import Column
from typer import Option

from prefixflow.cli import options
from prefixflow.cli.exits import exit_on_error, exit_on_signal
from prefixflow.cli.terminal import as_text, print_table, print_text, printable_json, shorten

SHOWN_ROWS = 20


def show(
    run: options.RunPath,
    wrong: Annotated[bool, Option("--wrong", help="Only rows whose answer is not the expected one.")] = False,
    failed: Annotated[bool, Option("--failed", help="Only rows that failed.")] = False,
    below: Annotated[float | None, Option(metavar="P", help="Only rows with a label of less confidence.")] = None,
    row: Annotated[int | None, Option(metavar="N", help="One row, whole, with its prompts. 0 is the first.")] = None,
    task: Annotated[str | None, Option(metavar="NAME", help="Only this task's answers.")] = None,
    limit: Annotated[
        int | None, Option(metavar="N", min=0, help=f"The most rows. Default: {SHOWN_ROWS}, and all with --json.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object a line.")] = False,
) -> None:
    """Print a run's rows with their input, answers and expected values."""
    with exit_on_signal(), exit_on_error():
        import polars as pl

        from prefixflow.pipeline.looking.rows import ID, Rows
        from prefixflow.pipeline.looking.showing import INPUT, pick_rows, prompts_of, with_inputs
        from prefixflow.pipeline.looking.stored_run import open_stored

        with open_stored(run) as stored:
            rows = Rows(stored)
            picked = pick_rows(rows, task, wrong=wrong, failed=failed, below=below, row=row)
            shown = picked[: SHOWN_ROWS if limit is None and not as_json else limit]
            prompts = [] if row is None or shown.is_empty() else prompts_of(rows, row, task)
            for part in with_inputs(rows, shown):
                names = {INPUT: "input_" if "input" in (*part.columns, rows.id) else "input", ID: rows.id or ""}
                if as_json:
                    part = part if row is None else part.with_columns(pl.Series("prompts", [prompts]))
                    names |= {
                        f"{t} {end}": f"{t}_{end.replace(' ', '_')}"
                        for t in rows.tasks
                        for end in ("expected", "is right")
                    }
                    sys.stdout.write(printable_json(part.rename(names, strict=False).write_ndjson()))
                    continue
                for cells in part.iter_rows(named=True):
                    first = {rows.id: cells.pop(ID, None), **cells.pop(INPUT, {})}
                    _print_row(first, cells, sys.maxsize if row is not None else 240)
    if as_json:
        return
    for prompt in prompts:
        item = "" if prompt["item"] is None else f", item {prompt['item']}"
        print_text(f"--- {prompt['task']}{item}: {prompt['stage']} ---\n{prompt['text']}")
    if row is None:
        more = f" The first {len(shown):,} are shown; --limit shows more." if len(shown) < len(picked) else ""
        print_text(
            f"{len(picked):,} of {len(rows.results):,} rows{'' if stored.summary else ' answered so far'}.{more}"
        )


def _print_row(inputs: Mapping[str, Any], cells: dict[str, Any], length: int) -> None:
    number, _ = cells.pop("row"), cells.pop("status")
    pairs = [(name, as_text(value)) for name, value in (*inputs.items(), *cells.items()) if value is not None]
    columns = [Column(style="cyan", overflow="fold"), Column(overflow="fold")]
    print_table(f"Row {number}", [(name, shorten(text, length)) for name, text in pairs], columns)
