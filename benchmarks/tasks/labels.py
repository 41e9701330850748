"""Classification on a labelled table: accuracy, and the tokens that the search runs against scoring every label."""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl

from prefixflow.pipeline import Job, run_job


def measure(arguments: argparse.Namespace, scores: bool) -> dict[str, Any]:
    examples = pl.read_parquet(arguments.train).select(user="text", assistant=arguments.label)
    labels = sorted(set(examples["assistant"]))
    task = {"prompt": "{{ text }}", "labels": labels, "expected": arguments.label, "scores": scores}
    job = Job(
        model=arguments.model,
        input=arguments.test.absolute(),
        system="Classify the intent of the user's message.",
        tasks={"answer": task | {"examples": examples, "examples_per_label": arguments.examples}},
    )
    with TemporaryDirectory() as folder:
        run = run_job(job, folder, cache="prefix", limit=arguments.limit)
        rows, metrics = run.summary["rows"], run.summary["metrics"]["answer"]
        return {
            "scores": scores,
            "rows": rows,
            "accuracy": metrics["accuracy"],
            "macro_f1": metrics["macro_f1"],
            "outside_labels": rows - run.results["answer"].is_in(labels).sum(),
            "decode_tokens_a_row": run.summary["decode_tokens"] / rows,
            "decode_steps_a_row": run.ledger["decode_steps"].mean(),
            "engine_seconds": run.summary["seconds"]["engine"],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="Parquet with `text` and the label column; examples come from it")
    parser.add_argument("test", type=Path)
    parser.add_argument("--label", required=True, help="the label column")
    parser.add_argument("--examples", type=int, default=4, help="for each label")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--scores", action="store_true", help="also run with scores: true")
    arguments = parser.parse_args()
    for scores in (False, True) if arguments.scores else (False,):
        print(json.dumps(measure(arguments, scores)), flush=True)


if __name__ == "__main__":
    main()
