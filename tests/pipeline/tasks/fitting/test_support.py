import json

import pytest

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.tasks.fitting.support import supports_answer

PASSAGE = "On 4 March 1902 the mill paid $12,480.50 to forty-two weavers in Leeds, out of a fund of 3 million."
SCHEMA = {"properties": {"value": {}, "unit": {"enum": ["yen", "euro"]}}}


@pytest.mark.parametrize(
    ("value", "holds"),
    [
        *((value, True) for value in (12480.5, 42, 3_000_000, "Leeds", "1902-03-04", "$12480.50", ["mill", 42], "yen")),
        *((value, False) for value in (12, 12480, 1, 0, "York", "1902-05-04", ["mill", 43], None, "", [], "N/A")),
    ],
)
def test_a_value_counts_however_it_is_written_but_only_whole(value, holds):
    assert supports_answer(PASSAGE, json.dumps({"value": value}), Decoding(json_schema=SCHEMA), "") == holds


@pytest.mark.parametrize(
    ("answer", "holds"),
    [
        ("The wages in quarter 7 came to $12,480.50.", True),
        ("The wages in quarter 7 came to $12,48", False),
        ("The wages in quarter 7", False),
        ("The text does not say.", False),
    ],
)
def test_text_may_repeat_the_question_but_must_add_something(answer, holds):
    assert supports_answer(PASSAGE, answer, Decoding(), "What came of the wages in quarter 7?") == holds
