"""What the command takes for one row, and for rows that are all stored: `python -m benchmarks.start_up`."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.commits import environment_of

_ROWS = 100
_BARE = """
import sys, torch, transformers
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
"""


def write_job(folder: Path, model: str) -> Path:
    rows = [{"text": f"I was charged twice for order {1000 + row}. Please refund one payment."} for row in range(_ROWS)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tasks = {"topic": {"prompt": "{{ text }}", "labels": ["billing", "bug", "other"]}}
    (job := folder / "job.yaml").write_text(json.dumps({"model": model, "input": "rows.jsonl", "tasks": tasks}))
    return job


def seconds(arguments: list[str], environment: Mapping[str, str]) -> float:
    """By the wall clock, in an empty folder, as an installed package with no Prefect server of its own."""
    own = {name: value for name, value in environment.items() if not name.startswith(("PREFECT_", "PYTHONDONTWRITE"))}
    with TemporaryDirectory() as folder:
        started, own["PREFECT_HOME"] = time.perf_counter(), f"{folder}/prefect"
        ended = subprocess.run(
            [sys.executable, *arguments], cwd=folder, env=own, capture_output=True, text=True, check=False
        )
        if ended.returncode:
            sys.exit(ended.stderr)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name, or an absolute path"
    )
    parser.add_argument("--against", default="457fd3c", metavar="COMMIT")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    with TemporaryDirectory() as folder, environment_of(given.against) as earlier:
        run = ["-m", "prefixflow.cli", "run", str(write_job(Path(folder), given.model)), "--cache-dir"]
        ways = {
            "a script that loads the model": (["-c", _BARE, given.model], os.environ),
            "one row, --no-prefect": (
                [*run, f"{folder}/now", "--limit", "1", "--cache", "prefix", "--no-prefect"],
                os.environ,
            ),
            "one row, with Prefect": ([*run, f"{folder}/now", "--limit", "1", "--cache", "prefix"], os.environ),
            f"all stored, --no-prefect, {given.against}": ([*run, f"{folder}/earlier", "--no-prefect"], earlier),
            "all stored, --no-prefect": ([*run, f"{folder}/now", "--no-prefect"], os.environ),
        }
        # The first round fills the caches, and compiles the bytecode and the kernels.
        _, *rounds = ([seconds(*way) for way in ways.values()] for _ in range(1 + given.repeats))
    bare, one, _, before, now = medians = list(map(statistics.median, zip(*rounds, strict=True)))
    for name, median in zip(ways, medians, strict=True):
        print(f"{name}: {median:.2f} s")
    print(f"One row takes {one - bare:.2f} s more than the script. Stored rows take {now / before:.0%} of the time.")


if __name__ == "__main__":
    main()
