"""The engine's time in a child process, against its time in the command's own: `python -m benchmarks.isolation JOB`."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import polars as pl

from prefixflow.engine.measure.machine import describe_hardware

MOST = 1.05
"""Of the engine's time without a child."""


class Measured(NamedTuple):
    engine_seconds: float
    wall_seconds: float
    forward_tokens: int
    answers: pl.DataFrame


def measure(arguments: list[str], isolate: str) -> Measured:
    """Each run is a new command, so that neither way inherits a warm process."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "run")
        fixed = ["-o", str(output), "--cache", "prefix", "--no-prefect", "--isolate", isolate]
        command = [sys.executable, "-m", "prefixflow.cli", "run", *arguments, *fixed]
        started = time.perf_counter()
        ended = subprocess.run(command, capture_output=True, text=True, check=False)
        wall = time.perf_counter() - started
        if ended.returncode:
            sys.exit(ended.stderr.strip() or f"prefixflow run ended with status {ended.returncode}")
        summary = json.loads((output / "summary.json").read_text())
        request = ["row", "task", "item", "choice"]
        answers = pl.read_parquet(output / "ledger.parquet").filter(stage="answer").sort(request)
        return Measured(summary["seconds"]["engine"], wall, summary["forward_tokens"], answers.select(*request, "text"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to prefixflow run.")
    parser.add_argument("job", help="a job file or a request table")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each way")
    given, options = parser.parse_known_args()
    if given.rounds < 1:
        parser.error("--rounds must be at least 1")

    runs: dict[str, list[Measured]] = {"off": [], "on": []}
    for number in range(given.rounds):
        for way in ("on", "off") if number % 2 else ("off", "on"):
            runs[way].append(measure([given.job, *options], way))

    print(describe_hardware())
    engine = {way: statistics.median(run.engine_seconds for run in own) for way, own in runs.items()}
    for way, own in runs.items():
        each = ", ".join(f"{run.engine_seconds:.2f}" for run in own)
        wall, tokens = statistics.median(run.wall_seconds for run in own), max(run.forward_tokens for run in own)
        print(f"--isolate {way}: engine {engine[way]:.2f} s ({each}), command {wall:.1f} s, {tokens:,} tokens")
    ratio, first = engine["on"] / engine["off"], runs["off"][0].answers
    print(f"Engine time, on against off: {ratio:.3f}; at most {MOST}: {'met' if ratio <= MOST else 'missed'}")
    same = min(first.join(run.answers, first.columns, "semi", nulls_equal=True).height for run in runs["on"])
    print(f"Same answers: {same:,} of {first.height:,}")


if __name__ == "__main__":
    main()
