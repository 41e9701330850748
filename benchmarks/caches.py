"""How fast stored results are found and a stored prefix is restored: `python -m benchmarks.caches [TABLE]`."""

import argparse
import hashlib
import random
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from prefixflow.pipeline import Job, RunResult, run_job
from prefixflow.pipeline.caches.database import CacheSettings, Database
from prefixflow.pipeline.caches.results import ResultStore
from prefixflow.pipeline.records import KEY_BYTES, Answer

_BATCH = 2048


def time_lookups(results: int, folder: Path) -> None:
    """In another order than they were stored in, through a new connection, and marking each as used."""
    keys = [hashlib.sha256(str(number).encode()).digest()[:KEY_BYTES] for number in range(results)]
    settings, started = CacheSettings(folder, 10**12), time.perf_counter()
    store = ResultStore(Database(folder), settings, "model")
    for first in range(0, results, _BATCH):
        own = enumerate(keys[first : first + _BATCH], first)
        store.add([Answer(order=row, row=row, task="t", key=key, text=key.hex() * 3) for row, key in own], "run")
    print(f"stored {results:,} results in {time.perf_counter() - started:.1f} s")

    random.Random(0).shuffle(keys)
    store, found, started = ResultStore(Database(folder), settings, "model"), 0, time.perf_counter()
    for first in range(0, results, _BATCH):
        for [answer] in store.find(keys[first : first + _BATCH]).values():
            store.use(answer)
            found += 1
    store.flush()
    print(f"found {found:,} of {results:,} in {time.perf_counter() - started:.1f} s")


def time_prefix(table: Path, model: str, folder: Path) -> None:
    """Some rows store their prefix. Others then run with and without the store."""
    rows, cache = pl.read_parquet(table), folder / "cache"

    def run(name: str, part: pl.DataFrame, mode: str, max_tokens: int | None = None) -> RunResult:
        return run_job(Job(model=model, input=part), folder / name, cache=mode, cache_dir=cache, max_tokens=max_tokens)

    prefix = run("first", rows[:16], "all").summary["tree"][0]["tokens"]
    computed, restored = (run(f"rows-{mode}", rows[16:32], mode) for mode in ("prefix", "all"))
    saved = computed.summary["computed_tokens"] - restored.summary["computed_tokens"]
    is_same = computed.results["output"].equals(restored.results["output"])
    print(f"prefix of {prefix:,} tokens: new rows computed {saved:,} fewer; same answers: {is_same}")

    slow, fast = (run(f"one-{mode}", rows[32:33], mode, 1).summary["seconds"]["engine"] for mode in ("prefix", "all"))
    print(f"one new row's first token: {slow:.2f} s computed, {fast:.2f} s restored: {slow / fast:.1f} times as fast")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", type=Path, help="a request table of 33 or more rows with a long prefix")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--results", type=int, default=1_000_000)
    options = parser.parse_args(arguments)
    with TemporaryDirectory() as folder:
        time_lookups(options.results, Path(folder, "results"))
        if options.table:
            time_prefix(options.table, options.model, Path(folder))


if __name__ == "__main__":
    main()
