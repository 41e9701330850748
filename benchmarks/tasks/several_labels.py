"""`multiple: true` on pairs of joined requests, beside unconstrained text from the same prompts, parsed as JSON."""

import argparse
import json
import random
from collections.abc import Iterable, Sequence
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl

from benchmarks.tasks.slots import parsed
from prefixflow.pipeline import Job, run_job
from prefixflow.pipeline.job.files import JobFiles
from prefixflow.pipeline.job.task import Task
from prefixflow.pipeline.tasks.kinds import kind_of

_MAX_TOKENS = 64


def joined_pairs(rows: pl.DataFrame, count: int, seed: int) -> pl.DataFrame:
    """Each has two requests of different intents."""
    draws, pairs = random.Random(seed), list[dict[str, Any]]()
    while len(pairs) < count:
        first, second = (rows.row(index, named=True) for index in draws.sample(range(len(rows)), 2))
        if first["intent"] != second["intent"]:
            text = f"{first['text'].strip().rstrip('.?!')}, and {second['text'].strip()}"
            pairs.append({"text": text, "intents": [first["intent"], second["intent"]]})
    return pl.DataFrame(pairs)


def score(answers: Iterable[Any], expected: Sequence[list[str]]) -> dict[str, float]:
    """The F1 is over all labels of all rows. An answer that is not a list gives none, and is not an empty list."""
    empty = right = mentioned = 0
    for answer, wanted in zip(answers, expected, strict=True):
        given = set(map(str, answer)) if isinstance(answer, list) else set()
        empty += answer == []
        right += len(given & set(wanted))
        mentioned += len(given) + len(wanted)
    return {"empty_lists": empty / len(expected), "f1": round(2 * right / mentioned, 3)}


def measure(model: str, labels: list[str], examples: pl.DataFrame, pairs: pl.DataFrame) -> dict[str, dict[str, float]]:
    shots = [{"user": text, "assistant": json.dumps(intents)} for text, intents in examples.iter_rows()]
    free = {"prompt": "{{ text }}", "examples": shots, "max_tokens": _MAX_TOKENS}
    # The condition places the labels, so that both tasks have the same system turn: the one that `multiple` writes.
    listing = free | {"prompt": "{{ text }}{% if false %}{{ labels }}{% endif %}", "labels": labels, "multiple": True}
    system = kind_of("multiple", Task.model_validate(listing), {}, JobFiles(Path(), date.today()), "").guide
    job = Job(model=model, input=pairs, system=system, tasks={"multiple": listing, "free": free})
    with TemporaryDirectory() as folder:
        run = run_job(job, folder, cache="prefix")
        results, lengths = run.results, run.ledger.group_by("row").agg(pl.col("prompt_tokens").n_unique())
    if (lengths["prompt_tokens"] > 1).any():
        raise SystemExit("error: the two tasks did not get the same prompts")
    answers = {"multiple": results["multiple"].to_list(), "free text": list(map(parsed, results["free"]))}
    return {name: score(own, pairs["intents"].to_list()) for name, own in answers.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="Parquet with `text` and `intent`; examples come from it")
    parser.add_argument("test", type=Path)
    parser.add_argument("--pairs", type=int, default=100)
    parser.add_argument("--examples", type=int, default=12)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    arguments = parser.parse_args()
    train, test = pl.read_parquet(arguments.train), pl.read_parquet(arguments.test)
    examples, pairs = joined_pairs(train, arguments.examples, seed=0), joined_pairs(test, arguments.pairs, seed=1)
    for name, figures in measure(arguments.model, sorted(set(train["intent"])), examples, pairs).items():
        print(json.dumps({"answer": name} | figures))


if __name__ == "__main__":
    main()
