"""Time classification and extraction beside vLLM's structured outputs, on the same token ids, in float32 on the CPU."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import polars as pl

from benchmarks.contenders.vllm_peer import MODES, VllmPeer
from benchmarks.errors import BenchmarkError
from benchmarks.options import positive
from benchmarks.tasks.constrained_race import Contest, run_contest
from benchmarks.tasks.labels import classification_job
from benchmarks.tasks.slots import parsed, request_table, score_slots
from prefixflow.engine import EngineError
from prefixflow.engine.measure.machine import describe_hardware, library_versions
from prefixflow.engine.models.config import context_window
from prefixflow.engine.models.loading import load_config
from prefixflow.pipeline import Job, JobError, RunError

_LABEL_ROWS, _SLOT_ROWS = 70, 35
_EXAMPLES = 4
_JSON_TOKENS = 192
_WINDOW = 4096
_LINE = "{:<14}{:>9}{:>15}{:>10}{:>7}{:>14}  {}"
_LEGEND = """\
seconds: the median, without loading or tokenising; prefixflow compiles its grammars within them, and vLLM before.
computed: prompt tokens run through the model. ratio: seconds over prefixflow's.
same answers: the share that equal prefixflow's, spacing aside, in the round that agreed least."""


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse_options(arguments)
    try:
        report = _benchmark(options)
    except (BenchmarkError, EngineError, JobError, RunError) as error:
        sys.exit(f"error: {error}")
    print("\n".join(_lines(report)))
    if options.json:
        options.json.write_text(json.dumps(report, indent=2) + "\n")


def _parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tasks.structured", description=__doc__)
    add = parser.add_argument
    add("train", type=Path, help="Parquet with `text`, `intent`, and `slots` as JSON; examples come from it")
    add("test", type=Path)
    add("--vllm", type=Path, metavar="PYTHON", help="a Python that has vLLM, to time it eager and compiled")
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a hub name or folder (default: %(default)s)")
    add(
        "--limit",
        type=positive,
        metavar="N",
        help=f"rows, spread over the intents (default: {_LABEL_ROWS} to classify, {_SLOT_ROWS} to extract from)",
    )
    add("--repeats", type=positive, default=3, metavar="N", help="rounds to take the median of (default: %(default)s)")
    add("--skip", action="append", default=[], choices=MODES, help="leave a mode of vLLM out")
    add("--kv-gib", type=positive, default=4, metavar="N", help="KV memory for each engine (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="also write the figures and the answers there")
    options = parser.parse_args(arguments)
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    return options


def _benchmark(options: argparse.Namespace) -> dict[str, Any]:
    train, test = _read(options.train), _read(options.test)
    if unknown := sorted(set(test["intent"]) - set(train["intent"])):
        raise BenchmarkError(f"{options.train} has no examples of {', '.join(unknown)}")
    contests = [
        classification(options.model, train, spread(test, options.limit or _LABEL_ROWS)),
        extraction(options.model, train, spread(test, options.limit or _SLOT_ROWS)),
    ]
    window = min(_WINDOW, context_window(load_config(options.model, None)) or _WINDOW)
    versions = library_versions("prefixflow", "torch", "transformers", "llguidance")
    with ExitStack() as stack:
        peers = []
        for mode in MODES:
            if options.vllm and mode not in options.skip:
                print(f"Loading {mode}", file=sys.stderr)
                peer = VllmPeer(mode, options.vllm, options.model, window, options.kv_gib, tokenizer=True)
                peers.append(stack.enter_context(closing(peer)))
                versions["vLLM"] = peer.version()
        tasks = [run_contest(contest, peers, options.repeats, options.kv_gib) for contest in contests]
    setting = {"model": options.model, "hardware": describe_hardware(), "versions": versions}
    return setting | {"repeats": options.repeats, "tasks": tasks}


def _read(path: Path) -> pl.DataFrame:
    try:
        table = pl.read_parquet(path, columns=["text", "intent", "slots"]).drop_nulls()
    except (OSError, pl.exceptions.PolarsError) as error:
        raise BenchmarkError(f"cannot read {path}: {str(error).splitlines()[0]}") from error
    if table.is_empty():
        raise BenchmarkError(f"{path} has no rows")
    return table


def spread(test: pl.DataFrame, limit: int) -> pl.DataFrame:
    """The first row of each intent, then the second of each, and so on. No text comes twice: it would run once."""
    rows = test.unique("text", keep="first", maintain_order=True)
    return rows.sort(pl.int_range(pl.len()).over("intent"), maintain_order=True).head(limit)


def classification(model: str, train: pl.DataFrame, test: pl.DataFrame) -> Contest:
    def score(answers: list[str | None]) -> dict[str, float]:
        return {"accuracy": sum(a == b for a, b in zip(answers, test["intent"], strict=True)) / len(test)}

    job = classification_job(model, train, test, "intent", _EXAMPLES)
    return Contest("classification", job, "answer", score, lambda answer: answer)


def extraction(model: str, train: pl.DataFrame, test: pl.DataFrame) -> Contest:
    requests = request_table(train, test, _EXAMPLES)

    def score(answers: list[str | None]) -> dict[str, float]:
        scores = score_slots(answers, requests["schema"], test["slots"])
        return {"valid JSON": scores["valid"] / len(test), "slot F1": scores["slot_f1"]}

    return Contest("extraction", Job(model=model, input=requests, max_tokens=_JSON_TOKENS), "output", score, parsed)


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"Model     {report['model']}, float32, greedy"
    yield f"Hardware  {report['hardware']}"
    yield f"Software  {', '.join(f'{name} {version}' for name, version in report['versions'].items())}"
    yield f"Rounds    {report['repeats']}"
    for task in report["tasks"]:
        yield f"\n{task['task']}: {task['rows']:,} rows, {task['prompt_tokens']:,} prompt tokens"
        yield _LINE.format("", "seconds", "range", "computed", "ratio", "same answers", "quality")
        for standing in task["standings"]:
            yield _LINE.format(
                standing["contender"],
                f"{standing['seconds']:,.2f}",
                f"{min(standing['timed_seconds']):,.2f}-{max(standing['timed_seconds']):,.2f}",
                f"{standing['computed_tokens']:,}",
                f"{standing['ratio']:.2f}",
                f"{standing['same_answers']:.1%}",
                ", ".join(f"{measure} {value:.3f}" for measure, value in standing["quality"].items()),
            )
        if ratio := task["ratio_to_best_vllm"]:
            yield f"prefixflow ran at {ratio:.2f} times the speed of the best vLLM mode timed."
    yield f"\n{_LEGEND}"


if __name__ == "__main__":
    main()
