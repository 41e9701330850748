"""`prefixflow status`."""

import json

from prefixflow.cli import options
from prefixflow.cli.exits import exit_on_error, exit_on_signal
from prefixflow.cli.terminal import print_figures, print_text
from prefixflow.pipeline.figures import duration


def status(run: options.RunPath, as_json: options.Json = False) -> None:
    """Say whether a run is running, stopped or finished, and how far it is."""
    with exit_on_signal(), exit_on_error():
        from prefixflow.pipeline.looking.stored_run import open_stored

        with open_stored(run, with_rows=False) as stored:
            found = stored.status()
    if as_json:
        print(json.dumps(found))
        return
    figures = [("rows", "", "not yet planned") if found["rows"] is None else ("rows", f"{found['rows']:,}", "")]
    figures += [("answered", f"{found['answered_rows']:,}", ""), ("failed", f"{found['failed_rows']:,}", "")]
    figures += [(f"  {error['code']}", f"{error['rows']:,}", "") for error in found["errors"]]
    figures += (
        [("time left", duration(left), "in this round, at the pace so far")] if (left := found["seconds_left"]) else []
    )
    print_figures(f"{stored.place}: {found['state']}", figures)
    if found["state"] == "stopped":
        print_text("The command that started it resumes it.")
