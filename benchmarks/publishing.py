"""The time and memory of merging some rows into a large published table, as the whole command."""

import argparse
import datetime
import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl

from benchmarks.scale import measure
from prefixflow.pipeline import Job
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.publishing.target import State, Update
from prefixflow.pipeline.run.checked_job import check_job


def write_job(folder: Path, publish: dict[str, Any], rows: int, step: int) -> Path:
    """Every answer is a correction, so that no model's time is in it."""
    pl.select(
        key=pl.format("T-{}", pl.int_range(rows) * step), topic=pl.lit("bug"), text=pl.lit("tonight")
    ).write_parquet(folder / "in.parquet")
    job = {
        "model": "none",
        "server": "http://127.0.0.1:9/v1",
        "input": "in.parquet",
        "corrections": "in.parquet",
        "id": "key",
    }
    job |= {"keep": "text"}
    (folder / "job.yaml").write_text(json.dumps(job | {"tasks": {"topic": "{{ text }}"}, "publish": publish}))
    return folder / "job.yaml"


def fill(job: Path, rows: int) -> None:
    publisher, day = check_job(Job.from_file(job), Options()).publisher(), datetime.date(2020, 1, 1)
    assert publisher
    noise = pl.Series(np.random.default_rng(0).integers(1 << 63, size=rows, dtype=np.uint64))
    table = pl.select(key=pl.format("T-{}", pl.int_range(rows)), text=noise.cast(pl.String) + " and some words" * 8)
    table = table.with_columns(topic=pl.lit("billing"), status=pl.lit("ok"), answered_on=day)
    state = table.select(
        "key",
        "answered_on",
        pl.lit(0, pl.UInt64).alias("answer topic"),
        input=noise,
        seen_on=day,
        newest=pl.lit(None, pl.String),
    )
    arrow = table.to_arrow()
    with publisher.target.locked():
        publisher.target.write(
            Update(
                arrow.schema, lambda: iter(arrow.to_batches(65536)), table["key"], True, {}, State(state, {"id": "key"})
            )
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--merged", type=int, default=1000)
    parser.add_argument("--postgres", help="the URL of an empty database, to measure that too")
    given = parser.parse_args()
    targets = {"Parquet": {"to": "table.parquet"}, "SQLite": {"to": "db.sqlite", "table": "labels"}}
    targets |= {"PostgreSQL": {"to": given.postgres, "table": "labels"}} if given.postgres else {}
    for name, keys in targets.items():
        with TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as pool:
            job = write_job(Path(folder), keys | {"mode": "merge"}, given.merged, 2 * given.rows // given.merged)
            pool.submit(fill, job, given.rows).result()
            usage, _ = measure("run", job, "-o", Path(folder, "run"), "--no-prefect", "--cache", "prefix")
            print(f"{name}: {usage}; {json.loads(Path(folder, 'run/summary.json').read_text())['changes']}")


if __name__ == "__main__":
    main()
