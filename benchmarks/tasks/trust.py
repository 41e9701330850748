"""Calibration, nearest examples and escalation, on a labelled data set. Only `test` rows are scored."""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import polars as pl

from benchmarks.tasks.labels import classification_job
from prefixflow.pipeline import Job, plan_job, run_job
from prefixflow.pipeline.tasks import nearest as nearest_module

_MODEL = "HuggingFaceTB/SmolLM2-{}-Instruct"
_DRAWS = 4


def _with(job: Job, **keys: Any) -> Job:
    task = {key: getattr(job.tasks["answer"], key) for key in job.tasks["answer"].model_fields_set} | keys
    return Job(model=job.model, input=job.input, system=job.system, tasks={"answer": task})


def _report(name: str, job: Job, cache: Path | None = None) -> dict[str, Any]:
    """Without a `cache`, nothing stored can answer, so that tokens and seconds count."""
    with TemporaryDirectory() as folder:
        run = run_job(job, folder, cache="all" if cache else "prefix", cache_dir=cache)
    summary, metrics = run.summary, run.summary["metrics"]["answer"]
    shown = {key: metrics.get(key) for key in ("rows", "accuracy", "calibration_error", "baselines")}
    shown |= {key: summary[key].get("answer") for key in ("calibration", "escalation")}
    shown |= {} if cache else {"engine_seconds": summary["seconds"]["engine"]}
    print(json.dumps({"job": name} | {key: value for key, value in shown.items() if value is not None}), flush=True)
    return summary


def _skewed(rows: pl.DataFrame, label: str, count: int) -> pl.DataFrame:
    """The first row's label in nine rows of ten."""
    is_common = pl.col(label) == rows.sort(label)[label][0]
    return pl.concat([rows.filter(is_common).head(count * 9 // 10), rows.filter(~is_common).head(count // 10)])


def calibration(model: str, train: pl.DataFrame, test: pl.DataFrame, label: str, cache: Path) -> None:
    job = classification_job(model, train, test, label, 4, scores=True)
    _report("none", job, cache)
    _report("balanced", _with(job, calibration="balanced"), cache)
    for draw in range(_DRAWS):
        known = train.slice(100 * draw, 100)
        _report(f"100 known rows, draw {draw}", _with(job, calibration=known), cache)
        _report("  and the examples' vote", _with(job, calibration=known, embedder=nearest_module.EMBEDDER), cache)
    job = classification_job(model, train, _skewed(test, label, 110), label, 4, scores=True)
    _report("skewed, none", job, cache)
    _report("skewed, 100 known rows", known_job := _with(job, calibration=_skewed(train, label, 100)), cache)
    _report("  and the examples' vote", _with(known_job, embedder=nearest_module.EMBEDDER), cache)


def nearest(model: str, train: pl.DataFrame, test: pl.DataFrame, label: str, rows: int) -> None:
    fixed = classification_job(model, train, test.head(rows), label, 1)
    _report("one fixed example a label", fixed)
    _report("nearest_examples: 16", shared := _with(fixed, examples_per_label=10, nearest_examples=16))
    ours = plan_job(shared, input=test, cache="prefix").computed_tokens
    with patch.object(nearest_module, "OWN_EXAMPLES", 16), patch.object(nearest_module, "OWN_SHARE", 1):
        each = plan_job(_with(shared, nearest_examples=8), input=test, cache="prefix").computed_tokens
    print(
        f"tokens a row, over {len(test):,}: {ours / len(test):.0f}, and {each / len(test):.0f} with its own nearest 8"
    )


def escalation(large: str, train: pl.DataFrame, test: pl.DataFrame, label: str, below: float) -> None:
    small = classification_job(_MODEL.format("135M"), train, test, label, 4)
    small = _with(small, calibration=train.head(100), embedder=nearest_module.EMBEDDER)
    alone = _report("the large model alone", classification_job(large, train, test, label, 4))
    mix = _report("the mix", _with(small, escalate={"below": below, "model": large}))
    print(f"the mix takes {mix['seconds']['engine'] / alone['seconds']['engine']:.2f} of the engine time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=("calibration", "nearest", "escalation"))
    parser.add_argument("train", type=Path, help="Parquet with `text` and the label column, shuffled")
    parser.add_argument("test", type=Path)
    parser.add_argument("--label", required=True, help="the label column")
    parser.add_argument("--size", default="360M", choices=("135M", "360M", "1.7B"), help="of SmolLM2")
    parser.add_argument("--rows", type=int, default=700, help="of the test rows")
    parser.add_argument("--below", type=float, default=0.85, help="for escalation")
    parser.add_argument("--cache-dir", type=Path, default=Path("runs/scores"), help="keeps calibration's raw scores")
    given = parser.parse_args()
    model, train, test = _MODEL.format(given.size), pl.read_parquet(given.train), pl.read_parquet(given.test)
    if given.trial == "calibration":
        calibration(model, train, test.head(given.rows), given.label, given.cache_dir)
    elif given.trial == "nearest":
        nearest(model, train, test, given.label, given.rows)
    else:
        escalation(model, train, test.head(given.rows), given.label, given.below)


if __name__ == "__main__":
    main()
