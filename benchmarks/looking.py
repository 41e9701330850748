"""The time and memory of `show`, `status` and `diff`, on a small run whose rows are repeated to any number."""

import argparse
import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from benchmarks.scale import measure
from prefixflow.pipeline.store.folder import RunFolder


def grown(source: Path, target: Path, rows: int, seed: int) -> Path:
    """With the answers of other rows, so that two of them differ."""
    copy = RunFolder(Path(shutil.copytree(source, target)))
    picks, number = pl.int_range(rows, eager=True).shuffle(seed), pl.int_range(pl.len()).alias("row")
    for file in (copy.results, copy.ledger, copy.verdicts):
        table = pl.read_parquet(file)
        table[picks % len(table)].with_columns(number).write_parquet(file)
    cells = RunFolder(source).mapped_input()
    copy.input.unlink()
    copy.keep_input(cells.schema, cells.take(picks.to_numpy() % len(cells)).to_batches(8192), compress=True)
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run with `expected` and no `id`")
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 1_000_000])
    given = parser.parse_args()
    for rows in given.rows:
        # In another process, since a child's peak memory starts from its parent's.
        with TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as pool:
            first, second = (
                pool.submit(grown, given.run, Path(folder, str(seed)), rows, seed).result() for seed in (1, 2)
            )
            for command in ("status", "show --wrong", "show --json", "diff"):
                runs = [first, second] if command == "diff" else [first]
                print(f"{rows:,} rows, {command}: {measure(*command.split(), *runs, is_read=False)[0]}")


if __name__ == "__main__":
    main()
