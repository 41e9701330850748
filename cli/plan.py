"""`prefixflow plan`."""

import json
import logging
from collections.abc import Mapping
from typing import Annotated, Any

import typer
from rich.table import Column

from prefixflow.cli import options
from prefixflow.cli.exits import exit_on_error, exit_on_signal
from prefixflow.cli.terminal import print_errors, print_figures, print_table, print_text, share

logger = logging.getLogger(__name__)


def plan(
    job: options.JobPath,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    show: Annotated[
        int | None, typer.Option(metavar="ROW", help="Print this row's prompts as the model gets them. 0 is the first.")
    ] = None,
    model: options.Model = None,
    input: options.Input = None,
    limit: options.Limit = None,
    max_tokens: options.MaxTokens = None,
    raw: options.Raw = False,
    date: options.Date = None,
    cache: options.Cache = None,
) -> None:
    """Count a job's tokens and its reuse, without loading weights."""
    given = options.given(model=model, input=input, limit=limit, max_tokens=max_tokens, raw=raw, date=date, cache=cache)
    with exit_on_signal(), exit_on_error():
        from prefixflow.pipeline import plan_job

        planned = plan_job(job, show=show, **given).to_dict()
    if as_json:
        print(json.dumps(planned))
    else:
        _print_plan(planned)


def _print_plan(planned: Mapping[str, Any]) -> None:
    prompt, computed = planned["prompt_tokens"], planned["computed_tokens"]
    print_figures(
        f"Plan ({planned['layout'] or 'request table'})",
        [
            ("rows", f"{planned['rows']:,}", f"{planned['failed_rows']:,} will fail"),
            ("requests", f"{planned['requests']:,}", ""),
            ("prompt tokens", f"{prompt:,}", ""),
            ("  to compute", f"{computed:,}", share(computed, prompt)),
            ("  to reuse", f"{prompt - computed:,}", share(prompt - computed, prompt)),
        ],
    )
    print_table(
        "Tasks",
        [(task["task"], f"{task['requests']:,}", f"{task['prompt_tokens']:,}") for task in planned["tasks"]],
        [Column("task"), Column("requests", justify="right"), Column("prompt tokens", justify="right")],
    )
    if planned["overflow"]:
        print_table(
            "Rows that do not fit the window",
            [(rows["task"], f"{rows['rows']:,}", rows["action"]) for rows in planned["overflow"]],
            [Column("task"), Column("rows", justify="right"), Column("action")],
        )
    if later := planned["estimated_later_tokens"]:
        print_text(
            f"These figures are for the first round. Later rounds read an estimated {later:,} tokens of notes.\n"
        )
    print_errors(planned["errors"])
    for warning in planned["warnings"]:
        logger.warning("%s (%s)", warning["message"], warning["code"])
    for shown in planned.get("prompts", ()):
        if shown["error"]:
            print_text(f"--- {shown['task']}: error ---\n{shown['error']}")
        else:
            print_text(f"--- {shown['task']}: {len(shown['token_ids']):,} tokens ---\n{shown['text']}")
