"""`prefixflow cache calibrate`."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated, Any

import typer
from rich.table import Column

from prefixflow.cli import options
from prefixflow.cli.exits import exit_on_error, exit_on_signal
from prefixflow.cli.terminal import print_table, print_text, share

SAMPLE_ROWS = 5000


def calibrate(
    job: options.JobPath,
    target: Annotated[
        float | None, typer.Option(metavar="SHARE", help="The share of hits that may be wrong. Default: 0.02.")
    ] = None,
    lowest: Annotated[
        float | None, typer.Option(metavar="SIMILARITY", help="The lowest threshold to try. Default: 0.9.")
    ] = None,
    limit: Annotated[int, typer.Option(metavar="N", help="The sample is the first N rows.")] = SAMPLE_ROWS,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    model: options.Model = None,
    input: options.Input = None,
    date: options.Date = None,
    cache_dir: options.CacheDir = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    kv_memory: options.KvMemory = None,
) -> None:
    """Measure the semantic cache's hits and wrong hits on a sample, and propose its settings."""
    given = options.given(target=target, lowest=lowest, limit=limit, model=model, input=input, date=date)
    given |= options.given(cache_dir=cache_dir, device=device, dtype=dtype, kv_memory=kv_memory)
    with exit_on_signal(), exit_on_error():
        from prefixflow.pipeline.caches.semantic.subjects import check_packages

        check_packages()
        from prefixflow.pipeline.commands import calibrate as calibration

        found = asdict(calibration.calibrate(job, **given))
    if as_json:
        print(json.dumps(found))
    else:
        _print_calibration(found, calibration.CONFIDENCE)


def _print_calibration(found: Mapping[str, Any], confidence: float) -> None:
    names = ("threshold", "hits", "of rows", "wrong", "of hits", "at most")
    for task in found["tasks"]:
        rows = [
            (
                *(f"{trial['threshold']:g}", f"{trial['hits']:,}", share(trial["hits"], task["rows"])),
                *(f"{trial['wrong']:,}", share(trial["wrong"], trial["hits"]), f"{trial['bound']:.1%}"),
            )
            for trial in task["trials"]
        ]
        source = "their expected answers" if task["labelled_by"] == "expected" else "the model's answers"
        title = f"Task '{task['task']}': {task['rows']:,} distinct rows, against {source}"
        print_table(title, rows, [Column(name, justify="right") for name in names])
    goal = f"at most {100 * found['target']:g}% wrong hits, with {confidence:.0%} confidence"
    if found["proposal"]:
        print_text(f"For {goal}, put this in the job:\n  semantic_cache: {json.dumps(found['proposal'])}")
    else:
        print_text(
            f"No setting is shown to be safe: none has {goal}.\n"
            "Leave semantic_cache off or, if few of the hits were wrong, try a larger sample with --limit."
        )
