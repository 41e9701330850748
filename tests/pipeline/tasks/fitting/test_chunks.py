from itertools import pairwise

import pytest

from prefixflow.pipeline.prompts.chat import ModelChat
from prefixflow.pipeline.tasks.fitting.chunks import Span, sentences, split
from tests.pipeline.tasks.fitting.texts import assert_covers, report, text_of


@pytest.fixture
def cut(tokenizer):
    return lambda *arguments: list(split(ModelChat(tokenizer, {}, False).tokenizer, *arguments))


@pytest.mark.parametrize(("kind", "pieces"), [("chinese", 2000), ("emoji", 500), ("one line", 25_000)])
def test_chunks_cover_the_text_within_their_budget_and_waste_little(cut, tokenizer, kind, pieces):
    text = text_of(kind, pieces)
    spans = cut(text, 200)
    assert_covers(spans, text)
    sizes = [len(tokenizer.encode(text[start:end])) for start, end in spans]
    assert max(sizes) <= 200
    assert min(sizes) >= 80


def test_a_text_just_over_the_budget_is_halved(cut, tokenizer):
    text = report(20)
    first, second = (end - start for start, end in cut(text, len(tokenizer.encode(text)) * 96 // 100))
    assert first == pytest.approx(second, rel=0.25)


@pytest.mark.parametrize(
    "own",
    [
        ("नदी बहती है।", " पानी ठंडा है॥"),
        ("أين النهر؟", " یہ دریا ہے\u06d4"),
        ("ወንዙ ረጅም ነው።", "ውሃ አለ፧"),
        ("It is 2.5 m.", " No!"),
    ],
)
def test_sentences_end_at_the_stops_of_every_script(own):
    text = "".join(own * 2).replace("!I", "! I")
    assert [span.of(text).strip() for span in sentences(text, Span(0, len(text)))] == [each.strip() for each in own * 2]


def test_no_cut_falls_inside_what_reads_as_one_character(cut):
    text = text_of("emoji", 400)
    for _, end in cut(text, 50)[:-1]:
        assert text[end - 1] != "\u200d"
        assert text[end] not in "\u200d\u0301\U0001f3fd"


@pytest.mark.parametrize(("between", "ending"), [("\n\n", ".\n\n"), (" ", ".")])
def test_cuts_fall_at_paragraphs_or_else_at_sentences(cut, between, ending):
    text = report(40).replace("\n\n", between)
    assert all(text[:end].endswith(ending) for _, end in cut(text, 120)[:-1])


def test_an_overlap_repeats_some_text_but_no_more_than_asked(cut, tokenizer):
    text = text_of("one line", 600)
    repeats = [text[after.start : before.end] for before, after in pairwise(cut(text, 100, 20))]
    assert all(10 <= len(tokenizer.encode(repeat)) <= 20 for repeat in repeats)
