"""The list of commands."""

import atexit
import gc
from importlib import metadata
from typing import Annotated

import typer

from prefixflow.cli.cache import cache
from prefixflow.cli.compare import compare
from prefixflow.cli.diff import diff
from prefixflow.cli.doctor import doctor
from prefixflow.cli.exits import skip_teardown
from prefixflow.cli.init import init
from prefixflow.cli.plan import plan
from prefixflow.cli.report import report
from prefixflow.cli.run import run
from prefixflow.cli.schedule import schedule
from prefixflow.cli.schema import schema
from prefixflow.cli.show import show
from prefixflow.cli.status import status
from prefixflow.cli.terminal import set_up_streams

_OBJECTS_BETWEEN_COLLECTIONS = 200_000

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command()(init)
app.command()(run)
app.command()(plan)
app.command()(show)
app.command()(diff)
app.command()(status)
app.command()(compare)
app.command()(report)
app.add_typer(cache, name="cache")
app.command()(schedule)
app.command()(schema)
app.command()(doctor)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"prefixflow {metadata.version('prefixflow')}")
        raise typer.Exit


@app.callback()
def prefixflow(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Batch LLM inference over tables that pays for each shared token once."""


def start() -> None:
    # At Python's default, collecting takes a fifth of importing torch and of planning, and finds almost nothing.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(skip_teardown)  # Before any heavy import, so that it runs after their handlers.
    set_up_streams()
    app(prog_name="prefixflow")
