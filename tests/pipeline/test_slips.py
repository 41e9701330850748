"""Jobs and tables that are nearly right: each gives what its author meant, or says why not."""

import enum
import logging

import numpy as np
import polars as pl
import pytest

from prefixflow.pipeline import Job, JobError, RunError, plan_job, run_job
from prefixflow.pipeline.answers.schema import Schema

ROWS = pl.DataFrame({"text": ["one", "two"]})
LONG = {"document": "text", "long_documents": "map_reduce", "tasks": {"a": "?"}}


class Topic(enum.Enum):
    BILL = "bill"
    BUG = "bug"


@pytest.fixture
def job(tiny_model):
    return lambda table=ROWS, **keys: Job(model=tiny_model, input=table, **keys)


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("prefixflow"), "propagate", True)
    return lambda: caplog.text


def test_a_row_never_gets_the_labels_that_parquet_pads_its_struct_with(job, run):
    labels = [{"a": "?", "b": "?"}, {"the longest of labels": "?", "another long label": "?"}]
    answers = run(job(pl.DataFrame([{"prompt": "x", "labels": own} for own in labels]))).results["output"]
    assert all(answer in own for answer, own in zip(answers, labels, strict=True))


def test_a_column_may_be_named_like_a_jinja_function(job, show):
    table = pl.DataFrame({"namespace": ["kube"], "range": ["5-7"]})
    assert "kube 5-7<" in show(job(table, tasks={"a": "{{ namespace }} {{ range }}"}))["text"]
    assert "01one<" in show(job(tasks={"a": "{% for i in range(2) %}{{ i }}{% endfor %}{{ text }}"}))["text"]
    with pytest.raises(JobError, match="'self'"):
        plan_job(job(pl.DataFrame({"self": ["x"]}), tasks={"a": "{{ self }}"}))


def test_another_tasks_schema_does_not_hide_a_column(job, show):
    tasks = {"a": "DB: {{ schema }}", "b": {"prompt": "{{ text }}", "schema": {"type": "integer"}}}
    assert "DB: public<" in show(job(ROWS.with_columns(schema=pl.lit("public")), tasks=tasks))["text"]


@pytest.mark.parametrize(
    ("keys", "way"),
    [
        (
            {"tasks": {"a": "Classify: {text}"}},
            "{{ text }}. To keep the braces, write {% raw %}{text}{% endraw %}",
        ),
        ({"tasks": {"a": "{{ text }} in { Own Tone }"}}, "write {{ own_tone }}"),
        ({"tasks": {"a": "{{ text }} or {text[:5]}"}}, "write {{ text[:5] }}"),
        ({"system": "Be {own_tone}.", "tasks": {"a": "{{ text }}"}}, "system has {own_tone}"),
        ({"document": "text", "tasks": {"a": "Sum up {text}"}}, "Leave it out"),
        ({"tasks": {"a": {"prompt": "{{ text }} {labels}", "labels": ["x"]}}}, "write {{ labels }}"),
        ({"tasks": {"a": "{{ text }}", "b": "Check {a}"}}, "write {{ a }}"),
        (LONG | {"map_prompt": "Answer {prompt}"}, "write {{ prompt }}"),
    ],
)
def test_single_braces_around_a_value_are_refused(job, keys, way):
    with pytest.raises(JobError) as caught:
        plan_job(job(ROWS.with_columns(pl.lit("dry").alias("Own Tone")), **keys))
    assert way in str(caught.value)


def test_items_that_would_all_get_one_answer_are_refused(job):
    task = {"prompt": "{{ text }}", "for_each": ["Who?", "When?"]}
    with pytest.raises(JobError, match="does not use the item"):
        plan_job(job(tasks={"a": task}))
    for keys in ({"temperature": 1}, {"for_each": [{"labels": ["x"]}, {"labels": ["y"]}]}):
        assert plan_job(job(tasks={"a": task | keys})).requests == 4


def test_braces_that_are_meant_stay(job, show):
    prompt = "{{ text }} {% raw %}{text}{% endraw %} {{ '{text}' }} {other} {a} {text: string}{# {text} #}"
    assert "one {text} {text} {other} {a} {text: string}<" in show(job(tasks={"a": prompt}))["text"]


@pytest.mark.parametrize(
    ("table", "keys", "warning"),
    [
        (ROWS, {"tasks": {"a": "Say hello."}}, "reads no column"),
        (ROWS, LONG | {"truncate_keep": "head"}, "'truncate_keep' does nothing"),
        (
            ROWS,
            {"document": "text", "system": "{{ labels }}", "tasks": {"a": "?", "b": {"prompt": "?", "labels": ["x"]}}},
            "cannot share the document",
        ),
    ],
)
def test_a_job_that_can_hardly_be_meant_gets_a_warning(job, warnings, table, keys, warning):
    plan_job(job(table, **keys))
    assert warning in warnings()


@pytest.mark.parametrize(
    ("label", "column"), [(1, [1.0, float("nan")]), ("True", [True, None]), (Topic.BILL, ["bill", None])]
)
def test_expected_values_match_labels_by_value(job, run, label, column):
    task = {"prompt": "{{ text }}", "labels": [label], "expected": "known"}
    metrics = run(job(ROWS.with_columns(known=pl.Series(column)), tasks={"a": task})).summary["metrics"]["a"]
    assert (metrics["rows"], metrics["accuracy"]) == (1, 1.0)


def test_expected_values_that_are_no_labels_get_a_warning(job, run, warnings):
    run(job(tasks={"a": {"prompt": "{{ text }}", "labels": ["one"], "expected": "text"}}))
    assert '1 rows expect an answer that it cannot give, such as "two"' in warnings()


@pytest.mark.parametrize(
    "labels",
    [Topic, {"bug", "bill"}, pl.Series(["bill", "bug"]), np.array(["bill", "bug"])],
    ids=["enum", "set", "series", "array"],
)
def test_labels_may_be_any_collection(job, show, labels):
    assert "labels: bill, bug<" in show(job(tasks={"a": {"prompt": "{{ text }}", "labels": labels}}))["text"]


def test_labels_may_be_records(job, show):
    labels = [{"label": "a", "description": "first"}, {"label": "b", "description": "second"}]
    assert "- a: first\n- b: second" in show(job(tasks={"a": {"prompt": "{{ text }}", "labels": labels}}))["text"]


def test_multiples_are_checked_in_decimal():
    cents = Schema({"type": "number", "multipleOf": 0.01})
    assert [cents.fault(text) for text in ("19.99", "37.48", "5")] == [None] * 3
    assert "not a multiple" in cents.fault("19.995")


def test_an_example_under_a_string_schema_needs_no_json_quotes(job, show):
    task = {"prompt": "{{ text }}", "schema": {"enum": ["a"]}, "examples": [{"user": "?", "assistant": "a"}]}
    assert 'assistant\n"a"<' in show(job(tasks={"t": task}))["text"]


def test_yaml_nulls_in_a_task(tmp_path, tiny_model, show):
    path = tmp_path / "job.yaml"
    path.write_text("tasks:\n  a:\n    prompt: '{{ text }}'\n    schema: {type: [integer, null]}\n")
    assert '["integer", "null"]' in show(path, model=tiny_model, input=ROWS)["text"]
    path.write_text("tasks:\n  a:\n    prompt: '{{ text }}'\n    labels:\n")
    with pytest.raises(JobError, match="labels: it is empty"):
        plan_job(path, model=tiny_model, input=ROWS)


@pytest.mark.parametrize(("label", "answer"), [("null", "null"), ("NULL", "NULL"), ("null", "[null]")])
def test_an_examples_null_is_the_label_of_that_name(tmp_path, tiny_model, show, label, answer):
    path, is_list = tmp_path / "job.yaml", answer != label
    keys = f"labels: [{label}, ok], multiple: {is_list}, examples: [{{user: x, assistant: {answer}}}]"
    path.write_text(f"tasks:\n  a: {{prompt: '{{{{ text }}}}', {keys}}}")
    shown = f'["{label}"]' if is_list else label
    assert f"assistant\n{shown}<" in show(path, model=tiny_model, input=ROWS)["text"]


def test_one_task_that_always_fails_stops_the_run_early(job, run):
    tasks = {"good": "?", "bad": {"prompt": "!", "schema": {"type": "string", "minLength": 50}}}
    rows = pl.DataFrame({"text": [str(number) for number in range(260)]})
    with pytest.raises(RunError, match=r"stopped early.*json_cut_off"):
        run(job(rows, document="text", max_tokens=1, tasks=tasks), shard_rows=40)


def test_a_folder_of_input_does_not_take_in_its_own_runs(job, run, tmp_path):
    pl.DataFrame({"prompt": ["x"]}).write_parquet(tmp_path / "rows.parquet")
    first, again = (run(job(tmp_path, max_tokens=1), tmp_path / "runs" / "a") for _ in range(2))
    assert (again.already_finished, again.summary) == (True, first.summary)
    assert plan_job(job(str(tmp_path / "runs/*/results.parquet"), tasks={"a": "{{ output }}"})).rows == 1


def test_a_tilde_is_the_home_folder_only_where_it_can_be(job, run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert run(job(tasks={"a": "{{ text }}"}, max_tokens=1), "~/out").folder == tmp_path / "out"
    with pytest.raises(JobError, match="does not exist"):
        plan_job(job("~$rows.parquet"))


def test_a_table_in_place_of_a_job_is_refused():
    with pytest.raises(JobError, match=r"Job\(input="):
        run_job(ROWS)


def test_a_document_that_is_cut_may_not_also_be_placed_whole(job):
    with pytest.raises(JobError, match="already stands before the prompt"):
        plan_job(job(**LONG, map_prompt="Summarize {{ text }}"))
