"""Closing a thought, with scripted picks in place of a model."""

import numpy as np
import pytest

from prefixflow.engine import Request
from prefixflow.engine.decoding.decoder import AS_PROMISED, Reading
from prefixflow.engine.request import Generation
from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.answers.thoughts import ThoughtFitter
from prefixflow.pipeline.backends.engine.decoders import Decoders
from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.prompts.chat import ModelChat
from prefixflow.pipeline.records import Answer
from tests.tiny import ALWAYS_THINKS, build_tokenizer

MARKS = {"one token": ["</think>"], "several tokens": [], "a token that runs past it": [">The"]}


def chat_with(added=(), kind="byte_level", special=False):
    source = build_tokenizer(kind, chat_template=ALWAYS_THINKS)
    source.add_tokens(list(added), special_tokens=special)
    return ModelChat(source, {}, raw=False), source.eos_token_id


def play(chat, end, decoding, picks):
    """The outcome, and the text that was fed."""
    fitted, (max_tokens, _) = ThoughtFitter(chat, 512).fit(decoding, 1)
    decoders = Decoders(chat.tokenizer, {end})
    generation = Generation(Request(0, np.int32([5]), decoders.decoder(fitted.stored, max_tokens, 0)), 0)
    fed, feed, picks, pick = [], generation.start(), iter(picks), None
    while feed:
        fed += [pick] if feed is AS_PROMISED else feed.tokens
        feed = generation.advance([Reading(pick := next(picks))])
    answer = decoders.read(fitted.stored, generation.completion, Answer(order=0, row=0, task="t"))
    return answer, chat.tokenizer.decode(fed, control_tokens=True)


@pytest.mark.parametrize(("added", "special"), [*((added, False) for added in MARKS.values()), (["</think>"], True)])
def test_the_mark_closes_the_thought_and_stop_strings_wait_for_it(added, special):
    chat, end = chat_with(added, special=special)
    encode = chat.tokenizer.encode
    thought = encode("Is 1 < 2? Yes.\n</think>" + ("The" if ">The" in added else ""))
    outcome, fed = play(chat, end, Decoding(thinking=50, stop="."), [*thought, *encode("It is. So")])
    assert (outcome.reasoning, outcome.text, fed) == ("Is 1 < 2? Yes.", "It is", "Is 1 < 2? Yes.\n</think>\n\nIt is")


def test_an_end_token_closes_the_thought_and_is_not_fed():
    chat, end = chat_with()
    encode = chat.tokenizer.encode
    outcome, fed = play(chat, end, Decoding(thinking=True), [*encode("Well"), end, *encode("No"), end])
    assert (outcome.reasoning, outcome.text, fed) == ("Well", "No", "Well\n</think>\n\nNo")


@pytest.mark.parametrize("kind", ["byte_level", "metaspace"])
@pytest.mark.parametrize("added", [["</think>"], []])
def test_labels_have_the_tokens_that_they_have_behind_the_closing(kind, added):
    chat, _ = chat_with(added, kind)
    fitted, _ = ThoughtFitter(chat, 512).fit(Decoding(labels=("The tenant", "No"), thinking=9), 1)
    for label, tokens in zip(fitted.labels, fitted.label_tokens, strict=True):
        whole = chat.tokenizer.encode(f"the sea\n</think>\n\n{label}")
        assert [*chat.tokenizer.encode("the sea"), *fitted.thought.closings[0], *tokens] == whole


def test_the_default_budget_shrinks_and_a_given_one_does_not():
    chat, _ = chat_with(["</think>"])

    def shares(window, **keys):
        fitted, (total, _) = ThoughtFitter(chat, window).fit(Decoding(**keys), 100)
        assert 100 + total <= window
        return fitted.thought.budget, total - fitted.thought_tokens

    closing = ThoughtFitter(chat, 512).reserved(Decoding(thinking=1)) - 1
    assert shares(10_000, thinking=True) == (2048, 4096)
    assert shares(300 + closing, thinking=True) == (100, 100)
    assert shares(300 + closing, thinking=True, max_tokens=10) == (190, 10)
    assert shares(300 + closing, thinking=150) == (150, 50)
    with pytest.raises(RowError, match="thinking of 191, its closing and max_tokens of 10"):
        shares(300 + closing, thinking=191, max_tokens=10)
