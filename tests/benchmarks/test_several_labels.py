import polars as pl

from benchmarks.tasks.several_labels import joined_pairs, measure, score

ROWS = pl.DataFrame({"text": ["Pay the rent.", "Dry the roof.", "Pay the bill?"], "intent": ["pay", "dry", "pay"]})


def test_an_empty_list_and_text_that_is_no_list_both_lose_their_labels():
    answers, expected = [["a", "c"], [], None, "a"], [["a", "b"]] * 4
    assert score(answers, expected) == {"empty_lists": 0.25, "f1": 0.2}


def test_both_kinds_of_answer_are_scored_on_pairs_of_different_intents(tiny_model):
    pairs = joined_pairs(ROWS, 4, seed=0)
    assert all(sorted(intents) == ["dry", "pay"] for intents in pairs["intents"])
    figures = measure(str(tiny_model), ["dry", "pay"], pairs.head(1), pairs)
    assert figures["multiple"]["f1"] > figures["free text"]["f1"] == 0
