"""Input far past what users bring must end in a result or a clear refusal: `python -m benchmarks.extremes`.

Each case runs in a forked process, so its seconds leave out the imports, and is stopped once it is past a cap.
"""

import argparse
import gzip
import logging
import multiprocessing
import os
import random
import resource
import string
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from prefixflow.engine.native.library import build
from prefixflow.pipeline import Job, plan_job, run_job
from prefixflow.pipeline.errors import JobError

MOST_SECONDS, MOST_BYTES = 60, 2e9
_SENTENCE = "Please send the signed copy of the lease to our office before the end of next week."
_SHOWN = 170
_PLAIN = {"a": "{{ text }}"}

Case = Callable[[str], str]
"""From a model to what came of it. It runs in an empty folder."""


def planned(model: str, input: Any, **keys: Any) -> str:
    plan = plan_job(Job(model=model, input=input, **keys), cache="prefix")
    errors = "".join(f"; {error['rows']:,} rows {error['code']}: {error['example']}" for error in plan.errors)
    return f"planned {plan.requests:,} requests{errors}"


def answered(model: str, input: Any, **keys: Any) -> str:
    summary = run_job(Job(model=model, input=input, **keys), "run", cache="prefix", kv_memory="200MB").summary
    return f"answered {summary['rows']:,} rows, {summary['failed_rows']:,} failed"


def pattern(expression: str, model: str) -> str:
    texts = [f"{_SENTENCE} {number} @" for number in range(1000)]
    return planned(model, {"text": texts}, tasks=_PLAIN, sensitive=[expression])


def template(source: str, model: str) -> str:
    return planned(model, {"text": [_SENTENCE] * 1000}, tasks={"a": source})


def long_word(model: str) -> str:
    word = "".join(random.Random(0).choices(string.ascii_lowercase, k=100_000)) * 200
    return planned(model, {"text": [word]}, tasks=_PLAIN)


def packed_cell(name: str, opening: str, unit: str, model: str) -> str:
    Path(name).write_bytes(gzip.compress(opening.encode()) + gzip.compress(unit.encode() * (10**6 // len(unit))) * 1000)
    return planned(model, name, tasks=_PLAIN)


def two_loops(items: int, model: str) -> str:
    values = [f"topic {number}" for number in range(items)]
    first = {"prompt": "{{ text }} {{ item }}?", "for_each": values}
    second = {"prompt": "{{ text }} {{ item }}: {{ a[0].answer }}", "for_each": values}
    return planned(model, {"text": [_SENTENCE]}, tasks={"a": first, "b": second})


def _write(name: str, batch: pa.Table, times: int) -> str:
    with pq.ParquetWriter(name, batch.schema) as writer:
        for _ in range(times):
            writer.write_table(batch)
    return name


def rows_with_labels(model: str) -> str:
    labels = [f"code {number}" for number in range(10_000)]
    batch = pa.table({"prompt": [f"Which code is {n}?" for n in range(200)], "labels": [labels] * 200})
    return planned(model, _write("rows.parquet", batch, 20))


def many_labels(model: str) -> str:
    task = {"prompt": "{{ text }}{{ labels[:0] | join }}", "labels": [str(number) for number in range(10_000)]}
    return answered(model, {"text": [f"Repeat the number {1234 + 777 * n}." for n in range(4)]}, tasks={"a": task})


def large_rows(rows: int, model: str) -> str:
    batch = pa.table({"text": [f"{number} {_SENTENCE * 3000}" for number in range(100)]})
    return planned(model, _write("rows.parquet", batch, rows // 100), tasks={"a": "{{ text[:500] }}"})


def chain(length: int, end: Callable[..., str], model: str) -> str:
    tasks = {f"t{n}": f"Say {{{{ t{n - 1} }}}}" if n else "{{ text }}" for n in range(length)}
    return end(model, {"text": ["Hello"]}, tasks=tasks, max_tokens=1)


def tiny_penalty(model: str) -> str:
    return answered(model, {"prompt": ["Hello"]}, repetition_penalty=1e-40, max_tokens=4)


def cut_library(model: str) -> str:
    os.environ["TORCH_HOME"] = str(Path.cwd())
    library = build(os.environ.get("CC") or "cc")
    os.truncate(library, library.stat().st_size // 2)
    return answered(model, {"prompt": ["Hello"]}, max_tokens=4)


CASES: dict[str, Case] = {
    "pattern-nested": partial(pattern, r"(\w+\s?)+@"),
    "pattern-choices": partial(pattern, r"(\w|\w\w|\w\s|\s)+@"),
    "template-repeats": partial(template, "{{ text * 10**10 }}"),
    "template-loops": partial(template, "{% for a in range(100000) %}" * 2 + "{{ text[0] }}" + "{% endfor %}" * 2),
    "word-20MB": long_word,
    "csv-gz-1GB": partial(packed_cell, "rows.csv.gz", "text\n", "a"),
    "csv-gz-1GB-lines": partial(packed_cell, "rows.csv.gz", 'text\n"', "abc\n"),
    "jsonl-gz-1GB": partial(packed_cell, "rows.jsonl.gz", '{"text": "a"}\n{"text": "', "a"),
    "two-loops-1000": partial(two_loops, 1000),
    "two-loops-10000": partial(two_loops, 10_000),
    "rows-with-labels": rows_with_labels,
    "labels-10000": many_labels,
    "large-rows-600": partial(large_rows, 600),
    "large-rows-6000": partial(large_rows, 6000),
    "chain-400": partial(chain, 400, planned),
    "chain-50": partial(chain, 50, answered),
    "penalty-1e-40": tiny_penalty,
    "cut-library": cut_library,
}


def _in_child(case: Case, model: str, folder: str, pipe: Connection) -> None:
    os.chdir(folder)
    logging.disable()
    try:
        outcome = case(model)
    except JobError as error:
        outcome = f"refused: {error}"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    pipe.send((sum(os.times()[:4]), peak, outcome[:_SHOWN]))


def measure(case: Case, model: str) -> tuple[float, float, str] | None:
    """Processor seconds and peak bytes, with the making of the input, and the outcome. None if it did not end."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        child = context.Process(target=_in_child, args=(case, model, folder, theirs))
        child.start()
        with suppress(psutil.NoSuchProcess):
            watched = psutil.Process(child.pid)
            while child.is_alive():
                if watched.memory_info().rss > MOST_BYTES or sum(watched.cpu_times()[:4]) > MOST_SECONDS:
                    child.kill()
                child.join(0.05)
    return ours.recv() if ours.poll() else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    from transformers import AutoConfig, AutoTokenizer, LlamaForCausalLM  # noqa: F401  # Once, for all the cases.

    missed = 0
    for name in options.cases or CASES:
        if measured := measure(CASES[name], options.model):
            seconds, peak, outcome = measured
            print(f"{name:18} {seconds:5.1f} s {peak / 1e9:5.2f} GB  {outcome}", flush=True)
        else:
            print(f"{name:18} crashed, or was stopped past {MOST_SECONDS} s or {MOST_BYTES / 1e9:g} GB", flush=True)
        missed += not measured or measured[1] > MOST_BYTES
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
