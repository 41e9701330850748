"""`prefixflow init`."""

import shlex
from typing import Annotated

from typer import Argument, Option

from prefixflow.cli import options
from prefixflow.cli.exits import exit_on_error, exit_on_signal
from prefixflow.cli.terminal import print_text


def init(
    table: Annotated[str, Argument(metavar="TABLE", help="A file, folder, glob or URL.")],
    output: Annotated[str, Option("-o", "--output", metavar="FILE", help="The job file to write.")] = "job.yaml",
    model: Annotated[
        str | None, Option(metavar="NAME", help="A hub name or a folder. Default: a model small enough for a CPU.")
    ] = None,
    encoding: options.Encoding = None,
    separator: options.Separator = None,
    sheet: options.Sheet = None,
    query: Annotated[str | None, Option(metavar="SQL", help="The rows to read, if TABLE is a database.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the job file if it exists.")] = False,
) -> None:
    """Write a commented job file to start from, by a table's columns."""
    with exit_on_signal(), exit_on_error():
        from prefixflow.pipeline.commands.init import write_starter
        from prefixflow.pipeline.job.options import Options
        from prefixflow.pipeline.validation import user_path

        reading = options.given(encoding=encoding, separator=separator, sheet=sheet, query=query)
        given = Options.of(model=model, overwrite=overwrite, **reading)
        write_starter(table, user_path(output), given)
    print_text(f"Wrote {output}. Check its guesses and its prompts, then: prefixflow plan {shlex.quote(output)}")
