import pytest

from prefixflow.pipeline.caches.semantic.guards import difference
from prefixflow.pipeline.caches.semantic.matcher import differing_parts


@pytest.mark.parametrize(
    ("first", "second", "guard"),
    [
        ("Send 100 to my account", "Send 1000 to my account", "numbers"),
        ("The balance is 5", "The balance is -5", "numbers"),
        ("It costs 1.50", "It costs 150", "numbers"),
        ("Book it for two people", "Book it for six people", "numbers"),
        ("It is 3 days late", "It is 3 weeks late", "numbers"),
        ("change 10 into 20", "change 20 into 10", "numbers"),
        ("come on monday", "come on friday", "numbers"),
        ("Send $5", "Send €5", "symbols"),
        ("The service 👍", "The service 👎", "symbols"),
        ("Refund approved", "refund not approved", "negation"),
        ("It does work", "It doesn\u2019t work", "negation"),
        ("it does work", "it doesnt work", "negation"),
        ("Please lock my card", "Please unlock my card", "negation"),
        ("Maria has a question", "Marta has a question", "names"),
        ("Ship it to the US", "Ship it to the UK", "names"),
        ("write to ann@example.com", "write to anna@example.com", "names"),
        ("退款已批准", "退款未批准", "names"),
        ("Alice paid Bob", "Bob paid Alice", "parties"),
        ("Alice paid Bob", "Alice was paid by Bob", "parties"),
        ("the tenant owes the landlord", "the landlord owes the tenant", "parties"),
        ("I sent him the money", "He sent me the money", "parties"),
        ("move it from savings to checking", "move it to savings from checking", "parties"),
        ("I want chocolate milk", "I want milk chocolate", "word order"),
        ("How do I reset my password?", "how can i reset my password", None),
        ("My card has not arrived yet.", "My card still hasn't arrived.", None),
        ("Send 1,000 to Paris", "Please send 1000 to paris", None),
        ("", "", None),
    ],
)
def test_a_difference_is_found_from_either_side(first, second, guard):
    assert difference(first, second) == difference(second, first) == guard


def test_shared_sentences_are_left_out_of_a_comparison():
    assert differing_parts("Hello. It broke.\nThanks", "Hello. It works.\nThanks") == ("It broke.", "It works.")


def test_a_long_sentence_is_cut_to_the_words_around_its_difference():
    first, second = ("x " * 50 + word + " y" * 50 for word in ("up", "down"))
    assert differing_parts(first, second) == ("x " * 8 + "up" + " y" * 8, "x " * 8 + "down" + " y" * 8)
