import pyarrow as pa

from prefixflow.pipeline.store.version_1 import upgraded


def upgrade(*rows):
    common = {"order": 5, "row": 5, "task": "output", "choice": 0, "scores": None, "cache": "none"}
    common |= {"matched_run_id": None, "matched_row": None}
    return upgraded(pa.RecordBatch.from_pylist([common | row for row in rows])).to_pydict()


def test_every_choice_of_an_unanswered_duplicate_finds_the_request_that_it_repeats():
    answered = {"cache": "duplicate", "matched_run_id": "run", "matched_row": 2}
    found = upgrade({"cache": "duplicate", "matched_row": 0}, {"choice": 1, "matched_row": 1}, answered, {})
    assert found["repeats"] == [0, 1, None, None]
    assert found["matched_row"] == [None, None, 2, None]


def test_an_order_below_zero_marks_a_follow_up():
    assert upgrade({"order": -1}, {"order": 0})["is_follow_up"] == [True, False]
