"""`prefixflow doctor`."""

from typing import Annotated

from typer import Exit, Option

from prefixflow.cli import options
from prefixflow.cli.exits import Status, exit_on_signal


def doctor(
    model: Annotated[
        str | None, Option(metavar="NAME", help="A hub name or a folder. Default: random weights.")
    ] = None,
    device: options.Device = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check this machine: its device, the kernels, the engine's answers and its speed."""
    with exit_on_signal():
        from prefixflow.engine.doctor.findings import Subject
        from prefixflow.engine.doctor.report import print_report

        passed = print_report(Subject(model, device), as_json)
    if not passed:
        raise Exit(Status.RUN_FAILED)
