"""prefixflow beside a plain concurrent client, on a running server: `python -m benchmarks.server --help`."""

import argparse
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import polars as pl

from prefixflow.pipeline import Job, plan_job, run_job

_SYSTEM, _ANSWER_TOKENS = "Answer the question about the article in a few words.", 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="Parquet with `document` and `question`, such as XQuAD's articles")
    parser.add_argument("urls", nargs="+", help="each replica's, as in http://127.0.0.1:8000/v1")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--documents", type=int, help="only the first so many")
    parser.add_argument("--questions", type=int, help="only the first so many of each")
    parser.add_argument("--concurrency", type=int, default=32, help="the plain client's")
    options = parser.parse_args()
    asked = pl.read_parquet(options.table).group_by("document", maintain_order=True).agg("question")
    asked = asked[: options.documents].with_columns(pl.col("question").list.slice(0, options.questions))
    rows = asked.explode("question").sample(fraction=1, shuffle=True, seed=0)

    system, task = _fresh_system(), {"prompt": "{{ question }}", "max_tokens": _ANSWER_TOKENS}
    job = Job(model=options.model, input=rows, system=system, document="document", tasks={"answer": task})
    tree = plan_job(job, cache="prefix").computed_tokens
    with TemporaryDirectory() as folder:
        ours = run_job(job, folder, server={"url": options.urls, "tokenizer": options.model}, cache="prefix").summary
    seconds, computed = _plain_client(rows, options.urls, options.model, options.concurrency)
    print(f"{len(rows):,} rows, {ours['prompt_tokens']:,} prompt tokens, {tree:,} in their tree")
    figures = {"prefixflow": (ours["seconds"]["engine"], ours["computed_tokens"]), "plain client": (seconds, computed)}
    for name, (took, tokens) in figures.items():
        print(f"{name:14}{took:8.1f} s {tokens:10,} computed, {tokens / tree:.2f} times the tree")
    print(f"prefixflow is {seconds / ours['seconds']['engine']:.2f} times as fast")


def _fresh_system() -> str:
    return f"[{secrets.randbelow(10**8):08}] {_SYSTEM}"


def _plain_client(rows: pl.DataFrame, urls: list[str], model: str, concurrency: int) -> tuple[float, int]:
    """Table order, with the replicas in turn. Returns the seconds and the computed tokens."""
    system = {"role": "system", "content": _fresh_system()}

    def ask(url: str, row: tuple[Any, ...]) -> int:
        messages = [system, {"role": "user", "content": "\n\n".join(row)}]
        body = {"model": model, "messages": messages, "max_tokens": _ANSWER_TOKENS, "temperature": 0}
        usage = http.post(f"{url}/chat/completions", json=body).raise_for_status().json()["usage"]
        return int(usage["prompt_tokens"] - (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0))

    started = time.perf_counter()
    with httpx.Client(timeout=None) as http, ThreadPoolExecutor(concurrency) as pool:
        computed = sum(pool.map(ask, cycle(urls), rows.select("document", "question").iter_rows()))
    return time.perf_counter() - started, computed


if __name__ == "__main__":
    main()
