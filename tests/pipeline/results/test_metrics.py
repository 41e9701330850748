"""Each value is worked out by hand."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prefixflow.pipeline import JobError, plan_job
from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.records import Answer
from prefixflow.pipeline.results.metrics import Outcome, Quality


def judge(decoding, *pairs):
    """Each pair is an answer, which is None for a failed row, and what was expected."""
    quality = Quality()
    for answer, expected in pairs:
        given = None if answer is None else Answer(order=0, row=0, task="", text=answer)
        quality.add(decoding, Outcome(given), expected)
    return {name: value for name, value in quality.result().items() if name != "accuracy_interval"}


def test_labels():
    pairs = [("a", "a"), ("a", "a"), ("a", "b"), ("a", "b"), ("b", "b"), (None, "a"), ("1", 1), ("b", None)]
    assert judge(Decoding(labels=("a", "b", "1", "unused")), *pairs) == {
        "rows": 7,
        "accuracy": 4 / 7,
        "macro_f1": pytest.approx((4 / 7 + 1 / 2 + 1) / 3),
        "baselines": {"commonest_label": 3 / 7},
        "confusions": [{"expected": "b", "answer": "a", "rows": 2}, {"expected": "a", "answer": None, "rows": 1}],
    }


def test_label_lists():
    pairs = [('["b", "a"]', ["a", "b"]), ('["a"]', '["a", "b"]'), ("[]", []), ('["a"]', "b"), (None, [])]
    assert judge(Decoding.of_label_list(("a", "b")), *pairs) == {
        "rows": 5,
        "accuracy": 2 / 5,
        "macro_f1": pytest.approx((4 / 5 + 1 / 2) / 2),
    }


def test_json_fields_are_judged_on_all_rows_and_a_missing_key_is_null():
    pairs = [
        ('{"city": "Bath", "rent": 7}', '{"rent": 7.0, "city": "Bath"}'),
        ('{"city": "Bath", "rent": null}', {"city": "York"}),
        ('{"city": "Bath"}', {"city": "Bath"}),
        (None, {"city": "Bath"}),
    ]
    assert judge(Decoding(json_schema={"properties": {"city": {}, "rent": {}}}), *pairs) == {
        "rows": 4,
        "accuracy": 2 / 4,
        "fields": {"city": 2 / 4, "rent": 3 / 4},
    }


def test_an_expected_string_may_look_like_other_json():
    pairs = [('"2024"', "2024"), ('"Bath"', "Bath"), ('"Bath"', '"Bath"'), ('"null"', "null"), ('"1"', "2")]
    assert judge(Decoding(json_schema={"type": "string"}), *pairs)["accuracy"] == 4 / 5


def test_text():
    pairs = [
        ("The Rent!", "rent"),
        ("red red bus", "a red car"),
        ("b c", ["x", "b c"]),
        (None, "x"),
        ("東京都", "東京"),
    ]
    assert judge(Decoding(), *pairs) == {
        "rows": 5,
        "exact_match": 2 / 5,
        "token_f1": pytest.approx((1 + 2 / 5 + 1 + 0 + 4 / 5) / 5),
    }


def test_a_run_counts_a_failed_row_as_wrong_and_skips_one_with_nothing_expected(make_job, run):
    rows = {"text": ["a", None, "c", "d"], "truth": ["x", "x", "y", None]}
    task = {"prompt": "{{ text }}", "labels": ["x"]}
    metrics = run(make_job(rows, tasks={"judged": task | {"expected": "truth"}, "other": task})).summary["metrics"]
    assert list(metrics) == ["judged"]
    assert [metrics["judged"][name] for name in ("rows", "accuracy", "macro_f1")] == [3, 1 / 3, 1 / 4]


@pytest.mark.parametrize(
    "cell", ["a, b c", "b c;a", "a | B C", "['a', 'b c']", "['a' 'b c']", "[a, b c]", '["a", "b c"]', "{'a', 'b c'}"]
)
def test_several_labels_in_a_cell(cell):
    pairs = [('["a", "b c"]', cell), ('["x, y"]', "x, y"), ('["a", "x, y"]', "x, y; a"), ("[]", ""), ("[]", "[]")]
    assert judge(Decoding.of_label_list(("a", "b c", "x, y")), *pairs)["accuracy"] == 1


@pytest.mark.parametrize(
    ("answer", "expected", "is_right"),
    [
        *[(a, e, False) for a, e in [("2.5", "25"), ("-7", "7"), ("1/2", "12"), (".5", "5"), ("1-2", "12")]],
        *[(a, e, False) for a, e in [("-$7", "$7"), ("2,5", "25"), ("+", "-"), ("", "A"), ("1:30", "130")]],
        *[(a, e, False) for a, e in [("1e-5", "1e5"), ("1", "[1, 2]"), ("red", {"text": "red", "size": 1})]],
        *[(a, e, True) for a, e in [("2.5.", 2.5), ("\u22127", -7), ("1,000", "1000"), ("12", 12.0), ("A.", "a")]],
        ("covid-19", "Covid19", True),
        ("red", {"text": ["dark red", "red"], "answer_start": [1, 6]}, True),
        ("red", [{"text": "red", "answer_start": 6}], True),
        ("red", '{"text": ["red"], "answer_start": [6]}', True),
        ("red", "['dark red', 'red']", True),
        ("red", "{'text': array(['red'], dtype=object), 'answer_start': array([6], dtype=int32)}", True),
        ("6", {"text": ["red"], "answer_start": [6]}, False),
        ("", {"text": [], "answer_start": []}, True),
    ],
)
def test_exact_match(answer, expected, is_right):
    assert judge(Decoding(), (answer, expected))["exact_match"] == is_right


@pytest.mark.parametrize("label", ["late", "1"])
def test_class_integers_are_read_by_their_names_unless_they_are_the_labels(make_job, run, tmp_path, label):
    about = {"info": {"features": {"truth": {"names": ["lost", "late"], "_type": "ClassLabel"}}}}
    table = pa.table({"text": list("abcd"), "truth": [1, 1, 0, -1]}, metadata={"huggingface": json.dumps(about)})
    pq.write_table(table, tmp_path / "a.parquet")
    task = {"prompt": "{{ text }}", "labels": [label], "expected": "truth"}
    metrics = run(make_job(tmp_path / "a.parquet", tasks={"a": task})).summary["metrics"]["a"]
    assert (metrics["rows"], metrics["accuracy"]) == (3, 2 / 3)


@pytest.mark.parametrize("multiple", [False, True])
def test_a_column_that_matches_no_label_is_refused(make_job, multiple):
    task = {"prompt": "{{ text }}", "labels": ["x", "y"], "expected": "truth", "multiple": multiple}
    with pytest.raises(JobError, match="cannot give any answer that the column 'truth' expects, as in row 1"):
        plan_job(make_job({"text": list("abc"), "truth": [None, 0, 1]}, tasks={"a": task}))


@pytest.mark.parametrize(
    ("keys", "prompt", "user"),
    [
        ({}, "Judge: {{ text }}", "It  broke"),
        ({}, "Judge: {{ text }}", "Judge: It broke"),
        ({}, "{{ truth }}: {{ text }}", "It broke"),
        ({"document": "text"}, "So?", "it broke"),
    ],
)
def test_a_row_that_is_among_the_examples_is_not_scored(make_job, run, keys, prompt, user):
    task = {"prompt": prompt, "labels": ["x"], "expected": "truth", "examples": [{"user": user, "assistant": "x"}]}
    job = make_job({"text": ["It broke", "It"], "truth": ["x", "y"]}, tasks={"a": task}, **keys)
    metrics = run(job).summary["metrics"]["a"]
    assert (metrics["rows"], metrics["example_rows"], metrics["accuracy"]) == (1, 1, 0)
