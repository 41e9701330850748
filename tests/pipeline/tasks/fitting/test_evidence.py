import pytest

from prefixflow.pipeline.tasks.fitting.chunks import Span
from prefixflow.pipeline.tasks.fitting.evidence import Evidence

LEASE = "The tenant may keep pets. The rent is 1,500 dollars. Smoking is not allowed. The bank holds the deposit."


@pytest.mark.parametrize(
    ("question", "note", "sentence"),
    [
        ("May the tenant keep pets?", "Yes.", "The tenant may keep pets."),
        ("Is smoking allowed?", "No.", "Smoking is not allowed."),
        ("Is smoking allowed?", "forbidden", "Smoking is not allowed."),
        ("How much is the monthly rent?", "$1500", "The rent is 1,500 dollars."),
        ("How much is the monthly rent?", "$1600", None),
        ("How much is the rent?", "$1600", "The rent is 1,500 dollars."),
        ("Is there a garage?", "Yes.", None),
        ("Who owns the garage?", "The bank.", None),
        ("How much is the deposit?", "The deposit is not mentioned in the text.", None),
    ],
)
def test_a_passage_concerns_the_question_and_needs_less_of_it_if_a_note_points_there(question, note, sentence):
    passages = Evidence(LEASE, [(Span(0, len(LEASE)), note)], question).passages(question)
    assert [passage.of(LEASE).strip() for passage in passages] == ([sentence] if sentence else [])


@pytest.mark.parametrize(("refusal", "kept"), [("", ""), ("Garage: not mentioned", "Keep pets: the bank")])
def test_a_blind_note_on_what_another_chunk_answers_is_dropped(refusal, kept):
    notes = [(Span(0, 52), f"Rent: 1500\nKeep pets: 3\n{refusal}"), (Span(52, len(LEASE)), "Keep pets: the bank")]
    evidence = Evidence(LEASE, notes, "rent, keep pets")
    assert evidence.sound_notes(["rent", "tenant may keep pets"]) == ["Rent: 1500\n", kept]


@pytest.mark.parametrize(("elsewhere", "found"), [("It is not mentioned.", [Span(25, 52)]), ("$900", [])])
def test_a_model_that_says_where_the_answer_is_not_needs_no_word_of_the_question(elsewhere, found):
    notes = [(Span(0, 25), elsewhere), (Span(25, 52), "$1500"), (Span(52, len(LEASE)), elsewhere)]
    assert Evidence(LEASE, notes, "What does it cost?").passages("What does it cost?") == found
