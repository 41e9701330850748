"""What `prefixflow run` takes beyond the engine's own time, on ten rows: `python -m benchmarks.start_up`."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from prefixflow.engine.measure.machine import describe_hardware, library_versions

ROWS, REPEATS = 10, 3
WAYS = {"With Prefect": ([], 15), "--no-prefect": (["--no-prefect"], 8)}
"""The command's flags, and the most seconds that it may add."""


def write_job(folder: Path, model: str) -> Path:
    rows = [{"text": f"I was charged twice for order {1000 + row}. Please refund one payment."} for row in range(ROWS)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tasks = {"topic": {"prompt": "{{ text }}", "labels": ["billing", "bug", "other"]}}
    job = folder / "job.yaml"
    job.write_text(json.dumps({"model": model, "input": "rows.jsonl", "tasks": tasks}))
    return job


def added_seconds(job: Path, flags: list[str]) -> float:
    """The command's wall time less the engine's, as an installed package with no Prefect server of its own."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name != "PYTHONDONTWRITEBYTECODE" and not name.startswith("PREFECT_")
    } | {"PREFECT_HOME": str(job.with_name("prefect"))}
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "run")
        command = [sys.executable, "-m", "prefixflow.cli", "run", str(job), "-o", str(output), "--cache", "prefix"]
        started = time.perf_counter()
        ended = subprocess.run([*command, *flags], env=environment, capture_output=True, text=True, check=False)
        wall = time.perf_counter() - started
        if ended.returncode:
            sys.exit(ended.stderr.strip() or f"prefixflow run ended with status {ended.returncode}")
        engine: float = json.loads((output / "summary.json").read_text())["seconds"]["engine"]
    return wall - engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    model = parser.parse_args().model

    times: dict[str, list[float]] = {way: [] for way in WAYS}
    with tempfile.TemporaryDirectory() as folder:
        job = write_job(Path(folder), str(Path(model).resolve()) if Path(model).is_dir() else model)
        added_seconds(job, [])  # Downloads the model, and compiles the bytecode and the kernels.
        for _ in range(REPEATS):
            for way, (flags, _most) in WAYS.items():
                times[way].append(added_seconds(job, flags))

    versions = library_versions("torch", "transformers", "prefect")
    print(describe_hardware())
    print(", ".join(f"{library} {version}" for library, version in versions.items()))
    print(f"{model}, {ROWS} rows: wall time less the engine's, median of {REPEATS}")
    for way, (_flags, most) in WAYS.items():
        median, each = statistics.median(times[way]), ", ".join(f"{seconds:.1f}" for seconds in times[way])
        print(f"{way}: {median:.1f} s ({each}); at most {most}: {'met' if median <= most else 'missed'}")


if __name__ == "__main__":
    main()
