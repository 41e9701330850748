"""The host benchmark's command: `python -m benchmarks.host --help`."""

import json
import os
import statistics
import subprocess
import sys
from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.commits import environment_of
from benchmarks.errors import BenchmarkError
from prefixflow.engine.measure.machine import describe_hardware

_CASES = ("7 labels", "77 labels", "text", "JSON")
_TARGET = 0.4
_LINE = "{:<12}{:>14}{:>14}{:>8}{:>15}  {}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(prog="python -m benchmarks.host", description="A run's time a row, with a free model.")
    parser.add_argument("--against", default="457fd3c", metavar="COMMIT", help="default: %(default)s")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args(arguments)
    print(describe_hardware())
    print(_LINE.format("", f"{options.against:.7}, µs", "this tree, µs", "ratio", "tokens a row", "").rstrip())
    with environment_of(options.against) as earlier:
        for case in _CASES:
            trial = [options.tokenizer, case, str(options.rows)]
            rounds = [[_run(trial, side) for side in (earlier, os.environ)] for _ in range(options.repeats)]
            print(_line(case, rounds, options.rows), flush=True)


def _run(trial: list[str], environment: Mapping[str, str]) -> dict[str, Any]:
    command = [sys.executable, str(Path(__file__).with_name("trial.py")), *trial]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BenchmarkError(done.stderr)
    return dict(json.loads(done.stdout))


def _line(case: str, rounds: list[list[dict[str, Any]]], rows: int) -> str:
    before, now = (1e6 * statistics.median(run["seconds"] for run in side) / rows for side in zip(*rounds, strict=True))
    answers = "the same answers" if len({run["answers"] for runs in rounds for run in runs}) == 1 else "OTHER ANSWERS"
    verdict = f"{answers}; at most {_TARGET:.0%}: {'met' if now <= _TARGET * before else 'missed'}"
    tokens = rounds[0][1]["decode_tokens"] / rows
    return _LINE.format(case, f"{before:,.0f}", f"{now:,.0f}", f"{now / before:.0%}", f"{tokens:.1f}", verdict)


if __name__ == "__main__":
    main()
