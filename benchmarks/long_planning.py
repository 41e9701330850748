"""How the time to plan a map-reduce job grows with its document: `python -m benchmarks.long_planning`."""

import argparse
import random
import time

from prefixflow.pipeline import Job, plan_job

QUESTIONS = (
    "Summarize the report.",
    "Which towns does it name?",
    "What was repaired, and when?",
    "Which costs rose the most over the year, and what reasons are given?",
    "What is planned next?",
)
MOST_GROWTH = 1.2
"""The time for each byte of the larger document, against the smaller."""

_WORDS = "the council repaired a bridge over river in spring while costs of roads schools and water rose by town year"
_WARM_UP_MEGABYTES = 0.02


def make_document(megabytes: float) -> str:
    draw, words = random.Random(str(megabytes)), _WORDS.split()
    sentences, size = [], 0
    while size < megabytes * 1e6:
        ending = draw.choices([". ", ".\n\n"], [5, 1])[0]
        sentences.append(" ".join(draw.choices(words, k=draw.randint(6, 24))).capitalize() + ending)
        size += len(sentences[-1])
    return "".join(sentences)


def time_plan(model: str, megabytes: float, window: int) -> tuple[float, int]:
    """The seconds that planning takes, and the requests that it makes."""
    job = Job(
        model=model,
        input={"text": [make_document(megabytes)]},
        document="text",
        long_documents="map_reduce",
        max_context=window,
        tasks={f"question_{number}": question for number, question in enumerate(QUESTIONS)},
    )
    started = time.perf_counter()
    requests = plan_job(job).requests
    return time.perf_counter() - started, requests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="only its tokenizer is used")
    parser.add_argument("--megabytes", type=float, nargs=2, default=[1, 10], metavar=("SMALL", "LARGE"))
    parser.add_argument("--max-context", type=int, default=1024)
    options = parser.parse_args()

    # The first plan pays for imports, which would flatter the ratio.
    time_plan(options.model, _WARM_UP_MEGABYTES, options.max_context)
    times = []
    for megabytes in options.megabytes:
        seconds, requests = time_plan(options.model, megabytes, options.max_context)
        print(f"{megabytes:g} MB, {len(QUESTIONS)} questions: {requests:,} requests in {seconds:.2f} s")
        times.append(seconds)
    ratio, target = times[1] / times[0], MOST_GROWTH * options.megabytes[1] / options.megabytes[0]
    print(f"Ratio {ratio:.1f}; at most {target:g}: {'met' if ratio <= target else 'missed'}")


if __name__ == "__main__":
    main()
