"""Three fields from 20-page PDFs: how many are extracted, and whether `sources` gives each its page."""

import argparse
import datetime
import json
import random
import textwrap
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl
from reportlab.pdfgen.canvas import Canvas

from prefixflow.pipeline import Job, run_job

PAGES, LINES = 20, 24
_FIRMS = ("Halloran", "Brightwell", "Okafor", "Lindqvist", "Marchetti", "Tanaka", "Ferreira", "Kowalczyk", "Duval")
_TRADES = ("Freight", "Masonry", "Timber", "Optics", "Textiles")
_FIELDS = {
    "contractor": {"type": "string", "maxLength": 60},
    "completion_date": {"type": "string", "format": "date"},
    "deposit": {"type": "integer"},
}


def planted(seed: int) -> dict[str, tuple[Any, str, int]]:
    """For each field: its value, its sentence and its page."""
    own = random.Random(seed)
    firm, deposit = f"{own.choice(_FIRMS)} {own.choice(_TRADES)}", own.randrange(1200, 99_000)
    day = datetime.date(2024, 1, 1) + datetime.timedelta(own.randrange(1000))
    spelled = own.choice([f"{day.day} {day:%B %Y}", f"{day:%B} {day.day}, {day.year}"])
    sentences = (
        (
            firm,
            own.choice(["The contractor for these works is {}.", "{} has been appointed as contractor."]).format(firm),
        ),
        (str(day), own.choice(["The completion date is {}.", "Completion is due by {}."]).format(spelled)),
        (
            deposit,
            own.choice(["A deposit of ${:,} is payable.", "The deposit amounts to {:,} dollars."]).format(deposit),
        ),
    )
    return {field: (*each, own.randint(1, PAGES)) for field, each in zip(_FIELDS, sentences, strict=True)}


def write_pdf(file: Path, text: str, facts: dict[int, list[str]]) -> None:
    """`facts` has sentences by their page."""
    canvas, sentences = Canvas(str(file), invariant=True), iter(text.split(". ") * PAGES)
    for page in range(1, PAGES + 1):
        own: list[str] = []
        while sum(map(len, own)) < 85 * LINES:
            own.append(f"{next(sentences)[:600]}.")
        own[len(own) // 2 : len(own) // 2] = facts.get(page, [])
        for line, words in enumerate(textwrap.wrap(" ".join(own), 90)):
            canvas.drawString(40, 800 - 16 * line, words)
        canvas.showPage()
    canvas.save()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="Parquet with long texts in `text`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--way", choices=("retrieve", "map_reduce"), default="retrieve")
    parser.add_argument("--documents", type=int, default=12)
    parser.add_argument("--first", type=int, default=0, help="the first text; settings were chosen on those from 20")
    arguments = parser.parse_args()
    texts, seeds = (
        pl.read_parquet(arguments.texts)["text"],
        range(arguments.first, arguments.first + arguments.documents),
    )
    schema = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS)}
    task = {"prompt": "Extract the contractor, the completion date and the deposit.", "schema": schema, "sources": True}
    task["max_tokens"] = 100
    with TemporaryDirectory() as scratch:
        (folder := Path(scratch, "pdfs")).mkdir()
        for seed in seeds:
            facts: dict[int, list[str]] = {}
            for _, sentence, page in planted(seed).values():
                facts.setdefault(page, []).append(sentence)
            write_pdf(folder / f"{seed:03}.pdf", texts[seed], facts)
        keys = {"document": "text", "max_context": 2000, "long_documents": arguments.way, "tasks": {"terms": task}}
        results = run_job(
            Job(model=arguments.model, input=folder, **keys), Path(scratch, "run"), cache="prefix"
        ).results
    counts = Counter(fields=3 * len(seeds), extracted=0, right_page=0, wrong=0, wrong_and_found=0)
    for seed, (answer, sources, error) in zip(seeds, results["terms", "terms_sources", "error"].rows(), strict=True):
        if error:
            print(error)
        for source in sources or ():
            (value, _, page), given = planted(seed)[source["field"]], answer[source["field"]]
            if given == value:
                counts.update(extracted=1, right_page=source["page"] == page)
            else:  # It may be a wrong value of the document's own, which its quote shows.
                counts.update(wrong=1, wrong_and_found=source["found"])
                print(f"{source['field']}: {given!r} for {value!r}; quote {source['quote']!r}")
    print(json.dumps(counts))


if __name__ == "__main__":
    main()
