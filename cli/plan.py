"""`prefixflow plan`."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer
from rich.table import Column

from prefixflow.cli import options
from prefixflow.cli.exits import exit_on_error, exit_on_signal
from prefixflow.cli.prices import print_prices, print_server
from prefixflow.cli.terminal import print_errors, print_figures, print_table, print_text, share, shorten
from prefixflow.pipeline.figures import duration

logger = logging.getLogger(__name__)

TREE_NODES = 12
SHOWN_LINES = 20


def plan(
    job: options.JobPath,
    as_json: options.Json = False,
    show: Annotated[
        int | None, typer.Option(metavar="ROW", help="Print this row's prompts as the model gets them. 0 is the first.")
    ] = None,
    model: options.Model = None,
    server: options.Server = None,
    input: options.Input = None,
    encoding: options.Encoding = None,
    separator: options.Separator = None,
    sheet: options.Sheet = None,
    limit: options.Limit = None,
    sample: options.Sample = None,
    max_tokens: options.MaxTokens = None,
    raw: options.Raw = False,
    date: options.Date = None,
    cache: options.Cache = None,
    cache_dir: options.CacheDir = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    price: options.Price = None,
    hourly_price: options.HourlyPrice = None,
) -> None:
    """Count a job's tokens, its reuse and its cost, without loading weights."""
    given = options.given(model=model, input=input, limit=limit, max_tokens=max_tokens, raw=raw, date=date, cache=cache)
    given |= options.given(cache_dir=cache_dir, device=device, dtype=dtype, price=price, hourly_price=hourly_price)
    given |= options.given(sample=sample, server=server, encoding=encoding, separator=separator, sheet=sheet)
    with exit_on_signal(), exit_on_error():
        from prefixflow.pipeline import plan_job

        planned = plan_job(job, show=show, **given).to_dict()
    if as_json:
        print(json.dumps(planned))
    else:
        _print_plan(planned)


def _print_plan(planned: Mapping[str, Any]) -> None:
    prompt, computed, skipped = (planned[f"{kind}_tokens"] for kind in ("prompt", "computed", "skipped"))
    reused, stored = prompt - computed - skipped, planned["stored_requests"]
    print_figures(
        f"Plan ({planned['layout'] or 'request table'})",
        [
            ("rows", f"{planned['rows']:,}", f"{planned['failed_rows']:,} will fail"),
            ("  to compute", f"{planned['computed_rows']:,}", ""),
            ("requests", f"{planned['requests']:,}", f"{stored:,} have a stored result" if stored else ""),
            ("prompt tokens", f"{prompt:,}", ""),
            ("  to compute", f"{computed:,}", share(computed, prompt)),
            ("  to reuse", f"{reused:,}", share(reused, prompt)),
            *([("  to skip", f"{skipped:,}", f"{share(skipped, prompt)}, stored or repeated")] if skipped else []),
        ],
    )
    if planned["job_changes"]:
        print_text(f"Stored answers no longer serve, since these have changed: {', '.join(planned['job_changes'])}.\n")
    if cost := planned["own_cost"]:
        from prefixflow.pipeline.prices.bills import money

        print_text(
            f"At the last run's pace: {duration(cost['seconds'])}, or {money(cost['usd'])} on {cost['priced_as']}.\n"
        )
    print_table(
        "Tasks",
        [(task["task"], _requests(task), f"{task['prompt_tokens']:,}") for task in planned["tasks"]],
        [Column("task"), Column("requests", justify="right"), Column("prompt tokens", justify="right")],
    )
    for task in (task for task in planned["tasks"] if "examples" in task):
        print_text("Examples of {task}: {examples:,} are used, and {examples_left_out:,} left out.\n".format(**task))
    _print_tree(planned["tree"])
    if footprint := planned["footprint"]:
        print_text(f"{_path(footprint)}\n{_memory(footprint, planned['kv_bytes'])}\n")
    if planned["server"]:
        print_server(planned["server"])
        print_text("Answers are assumed to fill max_tokens or a usual size.\n")
    if planned["tokenizer"] == "estimate":
        print_text("Tokens are an estimate, since the model's tokenizer is not known.\n")
    elif planned["tokenizer"] == "tiktoken":
        print_text("Tokens are counted by tiktoken.\n")
    print_prices(planned.get("prices", ()))
    if planned["overflow"]:
        print_table(
            "Rows that do not fit the window",
            [(rows["task"], f"{rows['rows']:,}", rows["action"]) for rows in planned["overflow"]],
            [Column("task"), Column("rows", justify="right"), Column("action")],
        )
    _print_places("Only validated: an answer that breaks one is tried once more", planned["only_validated"])
    _print_places("Unknown formats, which nothing checks", planned["unknown_formats"])
    if later := planned["estimated_later_tokens"]:
        print_text(
            f"These figures are for the first round. Later ones depend on its answers: an estimated {later:,} tokens "
            "more, if no task is left out and any notes are as long as they may be.\n"
        )
    print_errors(planned["errors"])
    for warning in planned["warnings"]:
        logger.warning("%s (%s)", warning["message"], warning["code"])
    for shown in planned.get("prompts", ()):
        print_text(_prompt(shown))


def _path(model: Mapping[str, Any]) -> str:
    if model["shares"] is None:
        return f"Only the loaded model can tell whether it shares prefixes, so no reuse is counted ({model['reason']})."
    if not model["shares"]:
        return f"The model cannot share prefixes: {model['reason']}. Requests run one at a time through transformers."
    limit = f" Requests of over {longest:,} tokens run alone." if (longest := model["shares_up_to"]) else ""
    return f"The model shares prefixes, on the {model['forward']} forward.{limit}"


def _memory(model: Mapping[str, Any], kv: Mapping[str, int]) -> str:
    lines = []
    if weights := model["weight_bytes"]:
        packed = f" unpacked, and less where {method} stays packed" if (method := model["quantization"]) else ""
        lines.append(f"Weights: {_size(weights)}{packed}.")
    state = f" Recurrent state: {_size(size)} a sequence." if (size := model["state_bytes"]) else ""
    lines.append(f"KV: {_size(model['kv_bytes_per_token'])} a token.{state}")
    name, least, full = "KV and state memory" if state else "KV memory", _size(kv["least"]), _size(kv["full_batch"])
    batch = f"at least {least}, and {full} for a full batch" if model["shares"] else f"{least} for the longest request"
    return "\n".join([*lines, f"{name}: {batch}. Many labels need more."])


def _size(count: int) -> str:
    """Rounded up, so that it is enough as `--kv-memory`."""
    unit, size = ("MB", 1e6) if count >= 1e7 else ("kB", 1e3) if count >= 1e4 else ("bytes", 1)
    return f"{math.ceil(count / size):,} {unit}"


def _print_places(title: str, places: Sequence[Mapping[str, str]]) -> None:
    if places:
        rows = [tuple(place.values()) for place in places[:SHOWN_LINES]]
        print_table(title, rows, [Column(name, overflow="fold") for name in places[0]])
    if len(places) > SHOWN_LINES:
        print_text(f"--json lists the other {len(places) - SHOWN_LINES:,} too.\n")


def _requests(task: Mapping[str, Any]) -> str:
    later = task.get("estimated_later_requests")
    return f"{task['requests']:,}" + (f", and up to {later:,} later" if later else "")


def _prompt(shown: Mapping[str, Any]) -> str:
    name = shown["task"] + ("" if shown["item"] is None else f", item {shown['item']}")
    if shown["error"]:
        return f"--- {name}: error ---\n{shown['error']}"
    if shown["stage"] == "waiting":
        return f"--- {name}: waits for other tasks; their answers are stand-ins here ---\n{shown['text'] or ''}"
    return f"--- {name}: {len(shown['token_ids']):,} tokens ---\n{shown['text']}"


def _print_tree(nodes: Sequence[Mapping[str, Any]]) -> None:
    largest = sorted(nodes, key=lambda node: (1 - node["requests"]) * node["tokens"])[:TREE_NODES]
    rows, ends = [], list[int]()
    for node in (node for node in nodes if node in largest):
        ends = [end for end in ends if end > node["first_request"]]
        branch = "  " * (len(ends) - 1) + "+ " if ends else ""
        rows.append((f"{node['requests']:,}", f"{node['tokens']:,}", branch + shorten(node["text"], 54 - len(branch))))
        ends.append(node["first_request"] + node["requests"])
    if rows:
        columns = [Column("requests", justify="right"), Column("tokens", justify="right"), Column("text", no_wrap=True)]
        print_table("The shared prefixes that save most", rows, columns)
