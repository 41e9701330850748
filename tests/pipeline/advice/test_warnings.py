"""Each fix is made as a user would make it, in the job or the table, and must save what the warning promised."""

import json
import random
import re
from pathlib import Path

import polars as pl
import pytest

from prefixflow.pipeline import Job, plan_job
from prefixflow.pipeline.advice import sample
from tests.pipeline.oracle import turns
from tests.tiny import SENTENCES

WORDS = sorted(set(re.findall("[a-z]{3,}", " ".join(SENTENCES))))
PRICE = "openai:gpt-4"
"""Stands in for a model, and has no cache whose minimum could be missed."""


def prose(seed, sentences, separator=" "):
    draw = random.Random(seed)
    return separator.join(" ".join(draw.choices(WORDS, k=9)).capitalize() + "." for _ in range(sentences))


RULES = prose("rules", 25)
QUESTION = {"reply": "{{ question }}"}
ROWS = [
    {
        "time": f"2026-03-01 09:{row:02}:{row * 7 % 60:02}",
        "id": 1000 + row * 37,
        "question": prose(row, 1 + row % 3),
        "document": prose(f"document {row % 4}", 25, "\n"),
    }
    for row in range(24)
]


def plan(rows, price=PRICE, **keys):
    return plan_job(Job(input=pl.DataFrame(rows), max_tokens=4, **keys), price=price)


def templated(prompt, system=None, rows=ROWS):
    return plan(rows, system=system, tasks={"reply": prompt})


def table(prompt, system=None, rows=ROWS):
    """The same prompts as finished requests."""

    def fill(template, row):
        return re.sub(r"{{ (\w+) }}", lambda found: str(row[found[1]]), template)

    roles = [("system", system), ("user", prompt)]
    return plan([{"messages": turns(*((role, fill(text, row)) for role, text in roles if text))} for row in rows])


def check(before, after, code, place):
    [warning] = before.warnings
    assert warning["code"] == code
    assert place in warning["place"]
    assert before.computed_tokens - after.computed_tokens == pytest.approx(warning["wasted_tokens"], rel=0.05)
    assert not after.warnings


both_kinds = pytest.mark.parametrize("kind", [templated, table])


@both_kinds
def test_timestamp_in_the_system_turn(kind):
    before = kind("{{ question }}", "You help.\nIt is now {{ time }}.\n" + RULES)
    after = kind("{{ question }}\nIt is now {{ time }}.", "You help.\n" + RULES)
    place = "system, line 2, at {{ time }}" if kind is templated else "message 0 (system), character 34"
    check(before, after, "variable_before_static", place)


@both_kinds
def test_id_ahead_of_fixed_text(kind):
    before = kind("Ticket {{ id }}\n" + RULES + "\n{{ question }}")
    after = kind(RULES + "\n{{ question }}\nTicket {{ id }}")
    place = "tasks.reply.prompt, line 1, at {{ id }}" if kind is templated else "message 0 (user), character 8"
    check(before, after, "variable_before_static", place)


@both_kinds
@pytest.mark.parametrize("fixed", ["You read documents.", prose("short rules", 3)], ids=["a sentence", "a paragraph"])
def test_timestamp_ahead_of_fixed_text_and_a_document(kind, fixed):
    before = kind("{{ document }}\n\n{{ question }}", "It is now {{ time }}.\n" + fixed)
    after = kind("{{ document }}\n\n{{ question }}\nIt is now {{ time }}.", fixed)
    check(before, after, "variable_before_static", "{{ time }}" if kind is templated else "message 0 (system)")


def test_timestamp_ahead_of_a_jobs_document():
    [warning] = plan(ROWS, system="Now: {{ time }}\nYou read documents.", document="document", tasks=QUESTION).warnings
    assert (warning["code"], "{{ time }}" in warning["place"]) == ("variable_before_static", True)


def test_a_caption_does_not_make_a_document_fixed_text():
    [warning] = templated("{{ question }}\n\nHere is the document to read:\n{{ document }}").warnings
    assert warning["code"] == "question_before_document"


def test_a_short_value_is_not_mistaken_for_the_fixed_words_that_spell_it():
    rows = [row | {"grade": "ABC"[index % 3]} for index, row in enumerate(ROWS)]
    [warning] = templated("About ticket {{ id }}\n" + RULES + "\nGrade {{ grade }}", rows=rows).warnings
    assert "{{ id }}" in warning["place"]


@both_kinds
def test_question_before_document(kind):
    before, after = kind("{{ question }}\n\n{{ document }}"), kind("{{ document }}\n\n{{ question }}")
    check(before, after, "question_before_document", "{{ question }}" if kind is templated else "message 0 (user)")


def shuffled(items, seed):
    return random.Random(seed).sample(list(items), len(items))


def facts(row):
    return dict(enumerate(row["document"].split("\n")[:12]))


MESSES = {
    "spacing": (lambda row, seed: row["document"].replace(" ", " " * (1 + seed % 5), 9), lambda row: row["document"]),
    "line ends": (
        lambda row, seed: row["document"].replace("\n", "\r\n" if seed % 3 else "\n"),
        lambda row: row["document"],
    ),
    "JSON keys": (
        lambda row, seed: json.dumps(dict(shuffled(facts(row).items(), seed))),
        lambda row: json.dumps(facts(row)),
    ),
    "examples": (
        lambda row, seed: "\n\n".join(shuffled(facts(row).values(), seed)),
        lambda row: "\n\n".join(facts(row).values()),
    ),
}


@both_kinds
@pytest.mark.parametrize("difference", MESSES)
def test_near_duplicates(kind, difference):
    messy, tidy = MESSES[difference]
    prompt, system = "{{ document }}\n\n{{ question }}", "Be  brief."
    before = kind(prompt, system, [row | {"document": messy(row, seed)} for seed, row in enumerate(ROWS)])
    after = kind(prompt, system, [row | {"document": tidy(row)} for row in ROWS])
    check(before, after, "near_duplicate_prefix", "{{ document }}" if kind is templated else "message 1")
    assert difference in before.warnings[0]["message"]


def test_line_ends_are_found_among_many_questions_on_each_document():
    texts = [ROWS[0]["document"], ROWS[0]["document"].replace("\n", "\r\n")]
    before, after = (plan([{"prompt": f"{texts[i % kinds]} {i}?"} for i in range(100)]) for kinds in (2, 1))
    check(before, after, "near_duplicate_prefix", "message 0")


def test_shuffled_example_turns():
    examples = [(("user", prose(index, 3)), ("assistant", prose(-index, 1))) for index in range(1, 7)]

    def requests(order):
        shots = ([turn for pair in order(row["id"]) for turn in pair] for row in ROWS)
        return plan(
            [{"messages": turns(*shot, ("user", row["question"]))} for shot, row in zip(shots, ROWS, strict=True)]
        )

    before, after = requests(lambda seed: shuffled(examples, seed)), requests(lambda seed: examples)
    check(before, after, "near_duplicate_prefix", "message 0")


@pytest.mark.parametrize(
    ("wrong", "right", "document", "example"),
    [("task_first", "document_first", 25, 1), ("document_first", "task_first", 1, 25)],
)
def test_other_layout(wrong, right, document, example):
    rows = [{"text": prose(row, document)} for row in range(8)]
    tasks = {
        name: {"prompt": "Why?", "examples": [{"user": prose(name, example), "assistant": "So."}]} for name in "abc"
    }
    before, after = (plan(rows, document="text", tasks=tasks, layout=layout) for layout in (wrong, right))
    check(before, after, "other_layout_cheaper", "layout")
    assert f"layout: {right}" in before.warnings[0]["message"]


def test_other_layout_is_found_when_the_sample_fills_up(monkeypatch):
    monkeypatch.setattr(sample, "_CHARACTERS", 20_000)
    tasks = {name: {"prompt": "Why?", "examples": [{"user": name, "assistant": "So."}] * 9} for name in "abc"}
    rows = [{"text": prose(row, 25)} for row in range(12)]
    for layout, codes in (("task_first", ["other_layout_cheaper"]), ("document_first", [])):
        warnings = plan(rows, document="text", tasks=tasks, layout=layout).warnings
        assert [warning["code"] for warning in warnings] == codes


@pytest.fixture
def rates(tmp_path):
    """A dollar for each token that is not read from the cache."""

    def write(minimum, cache_read=0):
        path = tmp_path / f"{minimum}.json"
        path.write_text(json.dumps({"input": 10**6, "output": 0, "cache_read": cache_read, "minimum_tokens": minimum}))
        return str(path)

    return write


def test_provider_minimum(rates):
    def priced(minimum, more=0):
        return plan(ROWS, rates(minimum), system=RULES + " and" * more, tasks={"reply": "{{ question }}"})

    before = priced(400)
    [warning] = before.warnings
    assert (warning["code"], warning["place"]) == ("below_provider_minimum", rates(400))
    more = int(re.search(r"(\d+) tokens more", warning["message"])[1])
    for after, added in ((priced(100), 0), (priced(400, more), more)):
        saved = before.prices[0]["usd_planned_order"] - after.prices[0]["usd_planned_order"]
        assert saved + added == pytest.approx(warning["wasted_tokens"], rel=0.05)
        assert not after.warnings


def test_lengthening_is_not_advised_where_it_would_cost_more(rates):
    [warning] = plan(ROWS, rates(4096, cache_read=10**5), system=RULES, tasks={"reply": "{{ question }}"}).warnings
    assert "would cost more" in warning["message"]


@pytest.mark.parametrize("space", [" ", " \t  "])
def test_prompts_that_share_nothing_get_little_reuse_alone(space):
    unshared = plan([{"prompt": prose(row, 10).replace(" ", space)} for row in range(12)])
    [warning] = unshared.warnings
    assert warning["code"] == "little_reuse"
    assert f"only {1 - unshared.computed_tokens / unshared.prompt_tokens:.0%}" in warning["message"]


@both_kinds
@pytest.mark.parametrize("prompt", ["{{ question }}\nAnswer briefly.", "{{ document }}\n\n{{ question }} ({{ time }})"])
def test_a_well_laid_out_job_gets_no_warning(kind, prompt):
    assert kind(prompt, RULES).warnings == []


def test_first_rows_whose_documents_return_later_are_not_misjudged(monkeypatch):
    monkeypatch.setattr(sample, "_REQUESTS", 8)
    rows = [{"prompt": f"{prose(text, 20)}\n\n{prose(-question, 5)}"} for question in range(1, 7) for text in range(8)]
    assert plan(rows).warnings == []


def test_a_saving_found_in_the_first_rows_says_so(monkeypatch):
    monkeypatch.setattr(sample, "_REQUESTS", 8)
    [warning] = table("{{ id }}\n" + RULES).warnings
    assert "first 8 of 24 rows" in warning["message"]


def test_rows_too_long_to_run_add_nothing_to_the_promise():
    rows = [row | {"question": prose(index, 60)} if index % 2 else row for index, row in enumerate(ROWS)]
    prompts = ("{{ id }}\n" + RULES + "\n{{ question }}", RULES + "\n{{ question }}\n{{ id }}")
    before, after = (plan(rows, max_context=500, tasks={"reply": prompt}) for prompt in prompts)
    assert before.failed_rows == 12
    check(before, after, "variable_before_static", "{{ id }}")


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[3].glob("sample_jobs/*/job.yaml")), ids=lambda path: path.parent.name
)
def test_sample_jobs_get_no_warning(path):
    assert plan_job(path).warnings == []
