"""With the default embedder and verifier, which load once."""

import pytest

from benchmarks.semantic import look_up
from prefixflow.pipeline.caches.semantic.embedder import Embedder
from prefixflow.pipeline.caches.semantic.matcher import Matcher
from prefixflow.pipeline.caches.semantic.trial import Example
from prefixflow.pipeline.caches.semantic.verifiers import load_cross_encoder
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.job.semantic import SemanticSettings

SETTINGS = SemanticSettings()
QUESTION, REWORDED = "How do I reset my password?", "How can I reset my password?"
SENTENCE = (
    "After a long call about the order that we placed for the office last spring, the manager said that the "
    "service was {} and that she would write to the rest of the department about it soon."
)
LETTER = "I ordered a desk from your shop. It came on time and the driver was kind. The box had all of the parts.\n"


@pytest.fixture(scope="module")
def matcher():
    return Matcher(Embedder(SETTINGS.embedder), load_cross_encoder(SETTINGS.verifier))


def match(matcher, stored, cells, are_labels=False):
    return matcher.matches(look_up(stored, [cells], matcher.embedder, SETTINGS.neighbors, are_labels), SETTINGS)[0]


@pytest.mark.parametrize(
    ("stored", "asked"),
    [
        ((QUESTION,), (REWORDED,)),
        (("phone", QUESTION), ("phone", REWORDED)),
        ((SENTENCE.format("excellent"),), (SENTENCE.format("superb"),)),
        ((LETTER + QUESTION,), (LETTER + REWORDED,)),
    ],
)
def test_a_rewording_hits(matcher, stored, asked):
    assert match(matcher, [Example(stored, "")], asked).cells == stored


@pytest.mark.parametrize(
    ("stored", "asked"),
    [
        (("Refund approved",), ("refund not approved",)),
        (("Please send 100 to my account",), ("Please send 1000 to my account",)),
        (("phone", QUESTION), ("laptop", QUESTION)),
        (("How do I reset my phone?",), ("How do I reset my laptop?",)),
        (("Alice paid Bob for the tickets",), ("Bob paid Alice for the tickets",)),
        ((SENTENCE.format("fast"),), (SENTENCE.format("slow"),)),
        ((LETTER * 5 + "Please send an invoice.",), (LETTER * 5 + "Please send a catalogue.",)),
        ((LETTER * 5,), (LETTER * 5 + "please take it back",)),
        ((LETTER * 20 + QUESTION,), (LETTER * 20 + REWORDED,)),
    ],
    ids=["negation", "number", "column", "product", "parties", "opposite", "last line", "added line", "overflow"],
)
def test_a_near_miss_does_not_hit(matcher, stored, asked):
    assert match(matcher, [Example(stored, "")], asked) is None


@pytest.mark.parametrize(("other", "hits"), [("login", True), ("billing", False)])
def test_neighbors_must_agree_on_a_label(matcher, other, hits):
    stored = [Example((QUESTION,), "login"), Example(("I need to reset my password",), other)]
    assert (match(matcher, stored, (REWORDED,), are_labels=True) is not None) == hits


def test_a_pair_that_overflows_the_verifier_is_doubted():
    assert load_cross_encoder(SETTINGS.verifier)([(LETTER * 20, LETTER * 20)]) == [1.0]


def test_a_verifier_that_knows_no_contradiction_is_refused():
    with pytest.raises(JobError, match="no 'contradiction' class"):
        load_cross_encoder(SETTINGS.embedder)
