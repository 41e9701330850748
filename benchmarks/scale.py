"""Time and peak memory of `plan` and `run` on large made-up tables: `python -m benchmarks.scale`."""

import argparse
import json
import multiprocessing
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from benchmarks.commits import environment_of

PREFIX_CASES = ("system", "user", "examples", "requests")
CASES = (*PREFIX_CASES, "documents", "run")
MOST_SECONDS, MOST_BYTES, MOST_GROWTH, MOST_MILLISECONDS = 300, 2e9, 1.2, 0.5

_WORDS = """the a of and to in for with after before council bank customer order refund card bridge river school road
    water town year spring winter parcel invoice account payment driver market garden letter report costs rose fell
    repaired delayed charged opened closed asked answered lost found sent received twice never always late early new
    old wrong small large because while since although yesterday today"""
_EXAMPLES = 30
_DOCUMENT_WORDS = 1000
_KV_BYTES = 64_000_000


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    """Resident, in the largest process."""

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s ({self.cpu_seconds:.1f} s of CPU), {self.peak_bytes / 1e9:.2f} GB"


def _texts(seed: str, words: int) -> Iterator[str]:
    draw, known = random.Random(seed), _WORDS.split()
    while True:
        yield " ".join(draw.choices(known, k=words)).capitalize() + "."


def write_job(case: str, size: int, model: str, prefix_tokens: int, folder: Path) -> Path:
    """`size` is in rows, or for documents in bytes. Returns what the command takes as its job."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    words = " ".join(islice(_texts("prefix", 12), prefix_tokens))
    prefix = tokenizer.decode(tokenizer.encode(words, truncation=True, max_length=prefix_tokens))
    task: dict[str, Any] = {"prompt": "{{ text }}", "max_tokens": 1}
    job = {"model": model, "input": "rows.parquet", "tasks": {"answer": task}}
    column, texts = "text", _texts("rows", 16)
    if case == "user":
        task["prompt"] = f"{prefix}\n\n{{{{ text }}}}"
    elif case == "examples":
        inputs = islice(_texts("examples", max(1, prefix_tokens // _EXAMPLES - 12)), _EXAMPLES)
        task["examples"] = [{"user": text, "assistant": text.split()[0]} for text in inputs]
    elif case == "requests":
        column, texts = "prompt", (f"{prefix}\n\n{text}" for text in texts)
    elif case == "documents":
        job["document"], task["prompt"], texts = "text", "Summarize the text.", _texts("documents", _DOCUMENT_WORDS)
        size = max(1, round(size * 100 / sum(map(len, islice(texts, 100)))))
    else:
        job["system"] = prefix
    if case == "run":
        job["model"] = str(_save_tiny_model(tokenizer, 2 * prefix_tokens + 256, folder / "model"))

    with pq.ParquetWriter(folder / "rows.parquet", pa.schema([(column, pa.string())]), compression="zstd") as writer:
        texts = islice(texts, size)
        while batch := list(islice(texts, 10_000)):
            writer.write_table(pa.table({column: batch}))
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / ("rows.parquet" if case == "requests" else "job.yaml")


def _save_tiny_model(tokenizer: Any, window: int, folder: Path) -> Path:
    from transformers import AutoConfig, AutoModelForCausalLM, set_seed

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model("llama", vocab_size=len(tokenizer), max_position_embeddings=window, **sizes)
    set_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def measure(
    *arguments: object, environment: Mapping[str, str] | None = None, is_read: bool = True
) -> tuple[Usage, str]:
    """What the command took, and what it printed."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "prefixflow.cli", *map(str, arguments)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE if is_read else subprocess.DEVNULL, text=True, env=environment
    ) as child:
        printed = "".join(child.stdout or ())
        _, status, used = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"prefixflow {arguments[0]} ended with status {os.waitstatus_to_exitcode(status)}")
    peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Usage(time.perf_counter() - started, used.ru_utime + used.ru_stime, peak), printed


def _prepare(case: str, size: int, options: argparse.Namespace, folder: str) -> Path:
    # A child's peak memory starts from its parent's, so this process must stay small.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(write_job, case, size, options.model, options.prefix_tokens, Path(folder)).result()


def _plan(case: str, size: int, options: argparse.Namespace) -> Usage:
    with TemporaryDirectory() as folder:
        command = "plan", _prepare(case, size, options, folder), "--json", "--model", options.model
        usage, printed = measure(*command)
        if options.against:
            with environment_of(options.against) as earlier:
                before, _ = measure(*command, environment=earlier)
            print(f"{options.against}: {before}; this tree takes {usage.seconds / before.seconds:.0%} of its time")
    plan = json.loads(printed)
    tokens = f"{plan['computed_tokens']:,} of {plan['prompt_tokens']:,} tokens"
    print(f"{case}: {plan['rows']:,} rows, {plan['failed_rows']:,} failed, {tokens}: {usage}", flush=True)
    return usage


def _run(options: argparse.Namespace) -> None:
    with TemporaryDirectory() as folder:
        job, output = _prepare("run", options.run_rows, options, folder), Path(folder, "run")
        flags = ["--kv-memory", _KV_BYTES, "--cache", "prefix", *["--no-prefect"] * options.no_prefect]
        usage, _ = measure("run", job, "-o", output, *flags)
        summary = json.loads((output / "summary.json").read_text())
    spent = summary["seconds"]
    print(f"run: {summary['rows']:,} rows: {usage}; planning {spent['plan']:.1f} s, engine {spent['engine']:.1f} s")
    _judge("ms a row outside the engine", 1e3 * (usage.seconds - spent["engine"]) / summary["rows"], MOST_MILLISECONDS)
    _judge("GB beyond the KV pool", (usage.peak_bytes - _KV_BYTES) / 1e9, MOST_BYTES / 1e9)


def _judge(name: str, figure: float, most: float) -> None:
    print(f"  {figure:.2f} {name}; at most {most:g}: {'met' if figure <= most else 'missed'}", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="its weights are not used")
    parser.add_argument("--prefix-tokens", type=int, default=2000)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000], help="sizes to plan, rising")
    parser.add_argument("--megabytes", type=float, default=1000, help="of distinct documents")
    parser.add_argument("--run-rows", type=int, default=200_000)
    parser.add_argument("--against", metavar="COMMIT", help="plan with that commit too")
    parser.add_argument("--no-prefect", action="store_true")
    options = parser.parse_args(arguments)

    for case in options.cases:
        if case == "run":
            _run(options)
            continue
        sizes = options.rows if case in PREFIX_CASES else [round(options.megabytes * 1e6)]
        usages = [_plan(case, size, options) for size in sizes]
        _judge("GB", usages[-1].peak_bytes / 1e9, MOST_BYTES / 1e9)
        if case in PREFIX_CASES:
            _judge("s", usages[-1].seconds, MOST_SECONDS)
        if len(sizes) > 1:
            _judge("times as long", usages[-1].seconds / usages[0].seconds, MOST_GROWTH * sizes[-1] / sizes[0])


if __name__ == "__main__":
    main()
