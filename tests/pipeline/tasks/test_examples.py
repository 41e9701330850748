import re
from collections import Counter

import polars as pl
import pytest

from prefixflow.pipeline import JobError, plan_job

LABELS = ["bill", "bug", "late"]
POOL = pl.DataFrame({"user": [f"ticket {n}" for n in range(30)], "assistant": ["bill"] * 20 + ["bug", "late"] * 5})


@pytest.fixture
def shots(make_job, show):
    """The examples in a row's prompt, as pairs."""

    def shots(row=0, **task):
        text = show(make_job({"text": ["a", "b"]}, tasks={"t": {"prompt": "{{ text }}", **task}}), row)["text"]
        return re.findall(r"user\n(.*)<\|im_end\|>\n<\|im_start\|>assistant\n(.*)<\|im_end\|>", text)

    return shots


def test_a_table_in_memory_or_in_a_file_is_shown_whole(shots, tmp_path):
    POOL.write_parquet(tmp_path / "pool.parquet")
    POOL.write_ndjson(tmp_path / "pool.jsonl")
    for examples in (POOL.with_row_index(), tmp_path / "pool.parquet", tmp_path / "pool.jsonl"):
        assert shots(labels=LABELS, examples=examples) == POOL.rows()


def test_the_pick_is_balanced_and_depends_on_the_seed_alone(shots):
    task = {"labels": LABELS, "examples_per_label": 2}
    picked = shots(examples=POOL, **task)
    assert Counter(label for _, label in picked) == dict.fromkeys(LABELS, 2)
    assert set(picked) <= set(POOL.rows())
    assert shots(1, examples=POOL.reverse(), **task) == picked
    assert set(shots(examples=POOL, seed=1, **task)) != set(picked)


def test_a_label_with_too_few_examples_is_named(shots, caplog):
    picked = shots(labels=[*LABELS, "other"], examples=POOL, examples_per_label=6)
    assert Counter(label for _, label in picked) == {"bill": 6, "bug": 5, "late": 5}
    assert "fewer than 6 examples of: bug, late, other" in caplog.text


def test_label_lists_are_spelled_as_json(shots):
    examples = [{"user": "x", "assistant": answer} for answer in (["bug", "bill"], "late", '["bug"]', [])]
    answers = [answer for _, answer in shots(labels=LABELS, multiple=True, examples=examples)]
    assert answers == ['["bug", "bill"]', '["late"]', '["bug"]', "[]"]


def test_json_is_respelled_in_the_schemas_order_at_every_depth(shots):
    party = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
    parties = {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/party"}}, {"type": "null"}]}
    schema = {"$defs": {"party": party}, "type": "object", "properties": {"z": {"type": "integer"}, "all": parties}}
    examples = [{"user": "x", "assistant": '{"all":[{"age":3,"name":"é"}],\n"z":1}'}]
    assert shots(schema=schema, examples=examples) == [("x", '{"z": 1, "all": [{"name": "é", "age": 3}]}')]


def test_nulls_that_a_table_adds_are_dropped_and_required_ones_stay(shots):
    properties = {"city": {"type": ["string", "null"]}, "rent": {"type": "integer"}}
    table = pl.DataFrame({"user": ["x", "y"], "assistant": [{"city": "Bath", "rent": 7}, {"city": None, "rent": None}]})
    shown = shots(schema={"type": "object", "properties": properties, "required": ["city"]}, examples=table)
    assert shown == [("x", '{"city": "Bath", "rent": 7}'), ("y", '{"city": null}')]


@pytest.mark.parametrize(
    ("task", "answer", "cause"),
    [
        ({"labels": LABELS}, "bil", "'bil' is not one of the labels.*bill"),
        ({"labels": LABELS, "multiple": True}, ["bug", "x"], "'x' is not one of the labels"),
        ({"schema": {"type": "integer"}}, [1], "breaks the schema"),
        ({"schema": {"type": "object"}}, "{", "is not JSON"),
        ({}, None, "must be text"),
    ],
)
def test_a_wrong_example_is_named(shots, task, answer, cause):
    with pytest.raises(JobError, match=rf"tasks\.t\.examples, example 0: .*{cause}"):
        shots(examples=[{"user": "x", "assistant": answer}], **task)


@pytest.mark.parametrize(
    ("document", "task", "given", "shown"),
    [
        ("text", {"prompt": "Good?"}, "Cold soup.", "Cold soup.\n\nGood?"),
        ("text", {"prompt": "Good?\n"}, "Cold soup. Good?", "Cold soup. Good?"),
        ("text", {"prompt": "{{ labels }}?", "labels": ["y", "n"]}, "Cold soup.", "Cold soup.\n\ny, n?"),
        (None, {"prompt": "Review: {{ text }} Good?"}, "Cold soup.", "Review: Cold soup. Good?"),
        (None, {"prompt": "Review: {{ text }} Good?"}, "Review: Cold soup.", "Review: Cold soup. Good?"),
        (None, {"prompt": "{{ text }}\n"}, "Cold soup.", "Cold soup."),
        ("text", {"prompt": "{{ ask }}?"}, "Cold soup. Hot?", "Cold soup. Hot?"),
        (None, {"prompt": "{{ text }}: {{ item }}?", "for_each": ["Good"]}, "Soup: Hot?", "Soup: Hot?"),
    ],
)
def test_an_example_looks_like_the_real_turn(make_job, show, document, task, given, shown):
    tasks = {"t": {**task, "examples": [{"user": given, "assistant": "n"}]}}
    job = make_job([{"text": "Fine pie.", "ask": "Tasty"}], document=document, tasks=tasks)
    assert f"user\n{shown}<|im_end|>\n<|im_start|>assistant\nn<" in show(job)["text"]


@pytest.mark.parametrize("prompt", ["Judge: {{ text }}", "{{ title }}: {{ text }}"])
def test_tables_with_their_own_columns_stand_beside_listed_examples(make_job, tmp_path, prompt):
    own = pl.DataFrame({"title": "Judge", "text": [f"own {n}" for n in range(5)], "truth": ["X", "x", "y", "y", None]})
    own.write_csv(tmp_path / "own.csv")
    other = {"table": pl.DataFrame({"q": ["Judge: other"], "a": ["z"]}), "user": "q", "assistant": "a"}
    examples = [tmp_path / "own.csv", {"user": "Judge: listed", "assistant": "x"}, other]
    task = {"prompt": prompt, "labels": list("xyz"), "expected": "truth", "examples": examples, "examples_per_label": 1}
    plan = plan_job(make_job([{"title": "a", "text": "b", "truth": "x"}], tasks={"a": task}), show=0)
    assert [plan.prompts[0]["text"].count(f"user\nJudge: {word}") for word in ("own", "other", "listed")] == [2, 1, 1]
    assert (plan.tasks[0]["examples"], plan.tasks[0]["examples_left_out"]) == (4, 3)
