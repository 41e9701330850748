"""How often a planted fact is found in a long document, and how often a missing one is invented."""

import argparse
import json
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl

from benchmarks.tasks.facts import TEST, TUNING, Fact
from prefixflow.pipeline import Job, run_job

WINDOW, CHARACTERS = 1000, 14_000
PLACES = (0.02, 0.5, 0.97)
ASKED = ("own", "reworded", "absent")
WAYS: dict[str, dict[str, Any]] = {
    "default": {"long_documents": "map_reduce"},
    "all": {"long_documents": "map_reduce", "reduce": "all"},
    "retrieve": {"long_documents": "retrieve"},
}
_SCHEMA_WORDS = r'"(type|properties|required)"'


def planted(text: str, facts: list[Fact]) -> str:
    """The text's first `CHARACTERS`, with a fact after the sentence nearest to each of `PLACES`."""
    ends = [found.end() for found in re.finditer(r"[a-z][.!?](?= [A-Z])", text[:CHARACTERS])]
    document = text[: ends[-1]]
    for place, fact in reversed(list(zip(PLACES, facts, strict=True))):
        at = min(ends, key=lambda end: abs(end - place * ends[-1]))
        document = f"{document[:at]} {fact.sentence}{document[at:]}"
    return document


def build_table(texts: list[str], facts: list[Fact]) -> pl.DataFrame:
    """A row for each question. A document's absent facts are those of the next one."""
    rows = []
    for first, text in zip(range(0, len(facts), len(PLACES)), texts, strict=False):
        document = planted(text, facts[first : first + len(PLACES)])
        for index in range(first, first + len(PLACES)):
            fact, absent = facts[index], facts[(index + len(PLACES)) % len(facts)]
            questions = (fact.question, fact.answer), (fact.reworded, fact.answer), (absent.question, absent.answer)
            rows += [(document, asked, *question) for asked, question in zip(ASKED, questions, strict=True)]
    table = pl.DataFrame(rows, ["document", "asked", "question", "fact"], orient="row")
    return table.with_columns(is_number=pl.col("fact").str.contains(r"^\d+$"))


def under_schema(kind: str, when: str) -> dict[str, Any]:
    schema = {"type": "object", "properties": {"answer": {"type": [kind, "null"]}}, "required": ["answer"]}
    return {"prompt": "{{ question }}", "schema": schema, "when": when}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("documents", type=Path, help="Parquet with long texts in `text`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tuning", action="store_true", help="use the tuning facts, in the table's last documents")
    parser.add_argument("--way", choices=WAYS, default="default")
    parser.add_argument("--asked", action="append", choices=ASKED, help="default: all")
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the run")
    arguments = parser.parse_args()

    texts = pl.read_parquet(arguments.documents)["text"].to_list()
    table = build_table(texts[::-1], TUNING) if arguments.tuning else build_table(texts, TEST)
    job = Job(
        model=arguments.model,
        input=table.filter(pl.col("asked").is_in(arguments.asked or ASKED)),
        keep=["asked", "question", "fact"],
        document="document",
        max_context=WINDOW,
        tasks={
            "text": "{{ question }}",
            "words": under_schema("string", "not is_number"),
            "number": under_schema("integer", "is_number"),
        },
        **WAYS[arguments.way],
    )
    with TemporaryDirectory() as folder:
        result = run_job(job, arguments.keep or Path(folder, "run"), cache_dir=Path(folder, "cache"))
        results, notes = result.results, result.ledger.filter(stage="map")["text"]
    in_schema = pl.coalesce(pl.col("words", "number").struct.field("answer").cast(pl.String))
    for (asked,), rows in results.with_columns(schema=in_schema).group_by("asked", maintain_order=True):
        for form in ("text", "schema"):
            given = [(answer, fact) for answer, fact in rows.select(form, "fact").rows() if answer is not None]
            right = 0 if asked == "absent" else sum(_has(answer, fact) for answer, fact in given)
            counts = {"right": right, "wrong": len(given) - right, "no_answer": len(rows) - len(given)}
            print(json.dumps({"asked": asked, "as": form, "questions": len(rows), **counts}))
    copies = int(notes.str.contains(_SCHEMA_WORDS).sum())
    print(json.dumps({"notes": len(notes), "repeat_the_schema": copies, "failed_rows": results["error"].count()}))


def _has(answer: str, fact: str) -> bool:
    return re.search(rf"\b{fact}s?\b", answer.replace(",", ""), re.IGNORECASE) is not None


if __name__ == "__main__":
    main()
