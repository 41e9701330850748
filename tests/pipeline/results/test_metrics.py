"""Each value is worked out by hand."""

import pytest

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.results.metrics import Quality


def judge(decoding, *pairs):
    """Each pair is an answer, which is None for a failed row, and what was expected."""
    quality = Quality()
    for answer, expected in pairs:
        quality.add(decoding, answer, expected)
    return quality.result()


def test_labels():
    pairs = [("a", "a"), ("a", "a"), ("a", "b"), ("a", "b"), ("b", "b"), (None, "a"), ("1", 1), ("b", None)]
    assert judge(Decoding(labels=("a", "b", "1", "unused")), *pairs) == {
        "rows": 7,
        "accuracy": 4 / 7,
        "macro_f1": pytest.approx((4 / 7 + 1 / 2 + 1) / 3),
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
