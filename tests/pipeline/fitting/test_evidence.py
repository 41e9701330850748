import pytest

from prefixflow.pipeline.fitting.chunks import Span
from prefixflow.pipeline.fitting.evidence import best_passage

LEASE = "The tenant may keep pets. The rent is 1,500 dollars. Smoking is not allowed. The bank holds the deposit."


@pytest.mark.parametrize(
    ("question", "note", "sentence"),
    [
        ("May the tenant keep pets?", "Yes.", "The tenant may keep pets."),
        ("Is smoking allowed?", "No.", "Smoking is not allowed."),
        ("Is smoking allowed?", "forbidden", "Smoking is not allowed."),
        ("How much is the rent?", "$1500", "The rent is 1,500 dollars."),
        ("Is there a garage?", "Yes.", None),
        ("Is smoking allowed?", "", None),
        ("How much is the deposit?", "The deposit is not mentioned in the text.", None),
        ("How much is the rent?", "1,600 dollars", None),
    ],
)
def test_verdicts_numbers_and_refusals(question, note, sentence):
    passage = best_passage(LEASE, question, [(Span(0, len(LEASE)), note)], ["permitted", "forbidden"])
    assert (passage and passage.of(LEASE).strip()) == sentence
