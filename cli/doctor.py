"""`prefixflow doctor`."""

from typing import Annotated

from typer import Exit, Option

from prefixflow.cli.exits import Status, exit_on_signal
from prefixflow.engine.doctor.findings import Subject
from prefixflow.engine.doctor.report import DEVICE_HELP, JSON_HELP, MODEL_HELP, print_report


def doctor(
    model: Annotated[str | None, Option(metavar="NAME", help=MODEL_HELP)] = None,
    device: Annotated[str | None, Option(metavar="NAME", help=DEVICE_HELP)] = None,
    as_json: Annotated[bool, Option("--json", help=JSON_HELP)] = False,
) -> None:
    """Check this machine: its device, the kernels, the engine's answers and its speed."""
    with exit_on_signal():
        passed = print_report(Subject(model, device), as_json)
    if not passed:
        raise Exit(Status.RUN_FAILED)
