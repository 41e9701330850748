"""How often each way of reading a long document finds a planted fact, and how often it invents one."""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl
from transformers import AutoTokenizer

from benchmarks.tasks.facts import TEST, TUNING, Fact
from prefixflow.pipeline import Job, run_job
from prefixflow.pipeline.fitting.chunks import SENTENCE_END, split
from prefixflow.pipeline.prompts.tokenizer import ModelTokenizer

CHUNKS, CHUNK_TOKENS, WINDOW = 20, 200, 512
PLACES = (0.02, 0.5, 0.97)
WAYS: dict[str, dict[str, Any]] = {
    "best": {"long_documents": "map_reduce", "reduce": "best", "chunk_tokens": CHUNK_TOKENS},
    "all": {"long_documents": "map_reduce", "chunk_tokens": CHUNK_TOKENS},
    "retrieve": {"long_documents": "retrieve"},
}
TRIALS = ("best own", "retrieve own", "all own", "best reworded", "retrieve reworded", "best absent")


def planted(tokenizer: ModelTokenizer, text: str, facts: list[Fact]) -> str:
    """A document of `CHUNKS` chunks, with a fact after the sentence nearest to each of `PLACES`."""
    for length in range(CHUNKS * CHUNK_TOKENS * 6, 0, -100):
        ends = [found.end() for found in SENTENCE_END.finditer(text, 0, length)]
        document = text[: ends[-1]]
        for place, fact in reversed(list(zip(PLACES, facts, strict=True))):
            at = min(ends, key=lambda end: abs(end - place * ends[-1]))
            document = f"{document[:at]} {fact.sentence}{document[at:]}"
        if len(list(split(tokenizer, document, CHUNK_TOKENS))) <= CHUNKS:
            return document
    raise ValueError("the text has no sentences")


def build_table(tokenizer: ModelTokenizer, texts: list[str], facts: list[Fact]) -> pl.DataFrame:
    """A row for each document. Its absent facts are those of the next one."""
    rows = []
    for first, text in zip(range(0, len(facts), len(PLACES)), texts, strict=False):
        row = {"text": planted(tokenizer, text, facts[first : first + len(PLACES)])}
        for index in range(len(PLACES)):
            fact, absent = facts[first + index], facts[(first + len(PLACES) + index) % len(facts)]
            row |= {f"own{index}": fact.question, f"reworded{index}": fact.reworded, f"absent{index}": absent.question}
            row[f"answer{index}"] = fact.answer
        rows.append(row)
    return pl.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("documents", type=Path, help="Parquet with long texts in `text`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tuning", action="store_true", help="use the tuning facts, in the table's last documents")
    parser.add_argument("--trial", action="append", choices=TRIALS, help="default: all")
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the run")
    arguments = parser.parse_args()

    texts, facts = pl.read_parquet(arguments.documents)["text"].to_list(), TUNING if arguments.tuning else TEST
    tokenizer = ModelTokenizer(AutoTokenizer.from_pretrained(arguments.model).backend_tokenizer, ())
    table = build_table(tokenizer, texts[::-1] if arguments.tuning else texts, facts)
    trials = arguments.trial or TRIALS
    tasks = {
        f"{trial} {index}": {"prompt": f"{{{{ {trial.split()[1]}{index} }}}}", **WAYS[trial.split()[0]]}
        for trial in trials
        for index in range(len(PLACES))
    }
    job = Job(
        model=arguments.model,
        input=table,
        keep=["text"],
        system="Answer the question about the text.",
        document="text",
        max_context=WINDOW,
        max_tokens=32,
        tasks=tasks,
    )
    with TemporaryDirectory() as folder:
        results = run_job(job, arguments.keep or folder, cache="prefix").results
    for trial in trials:
        pairs = [
            pair for i in range(len(PLACES)) for pair in zip(results[f"{trial} {i}"], table[f"answer{i}"], strict=True)
        ]
        given = [(answer, fact) for answer, fact in pairs if answer is not None]
        right = 0 if "absent" in trial else sum(fact in answer.casefold() for answer, fact in given)
        counts = {"right": right, "wrong": len(given) - right, "not_found": len(pairs) - len(given)}
        print(json.dumps({"trial": trial, "questions": len(pairs), **counts}))


if __name__ == "__main__":
    main()
