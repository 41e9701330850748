import random
from functools import cache

import pytest
from transformers import AutoTokenizer

from prefixflow.pipeline.prompts.chat import ModelChat
from prefixflow.pipeline.prompts.encoding import encode_shared
from prefixflow.pipeline.records import unpacked
from tests.tiny import END_OF_TEXT, SENTENCES, TURN_END, TURN_START, build_tokenizer

KINDS = ["byte_level", "metaspace", "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
WORDS = " ".join(SENTENCES).split(" ")
ODDITIES = [*"你好世界。、🙂é\u0301.,'\t\n ", "  ", "     ", "\n\n\n", " \n ", "\r\n", "'s", "12345", "<|", "|>"]
CONTROLS = [END_OF_TEXT, TURN_START, TURN_END]


@cache
def load(kind):
    if "/" in kind:
        source = AutoTokenizer.from_pretrained(kind)
    else:
        source = build_tokenizer(kind, adds_start_token=kind == "metaspace")
    return source, ModelChat(source, {}, raw=False).tokenizer


def family(draw, controls):
    """Texts that branch off one another at any character."""

    def passage():
        pools = draw.choices([WORDS, ODDITIES, controls], [12, 6, 1], k=draw.randint(0, 70))
        pieces = [draw.choice(pool) + " " * (pool is WORDS and draw.random() < 0.8) for pool in pools]
        return "".join(draw.choice([piece, piece, " ".join(draw.choice(SENTENCES).split()[2:5])]) for piece in pieces)

    texts = [passage() + passage()]
    for _ in range(24):
        parent = draw.choice(texts)
        texts.append(parent[: draw.randint(len(parent) // 2, len(parent))] + passage())
    # The last text in sorted order has no cut, so that falling back to whole encodings cannot hide a wrong one.
    return [*texts, texts[3], "", "\U0010ffff"]


@pytest.mark.parametrize("kind", KINDS)
def test_equals_the_encoding_of_each_whole_text(kind):
    source, tokenizer = load(kind)
    for seed in range(20):
        texts = family(random.Random(seed), CONTROLS)
        expected = source(texts, add_special_tokens=False).input_ids
        assert [unpacked(tokens).tolist() for tokens in encode_shared(tokenizer, texts)] == expected, seed


@pytest.mark.parametrize("kind", KINDS)
def test_texts_with_one_long_start(kind):
    source, tokenizer = load(kind)
    for seed in range(10):
        start, *rests = family(random.Random(seed), CONTROLS)
        texts = [SENTENCES[0] * 2 + start + rest[: 40 * seed] for rest in rests]
        expected = source(texts, add_special_tokens=False).input_ids
        assert [unpacked(tokens).tolist() for tokens in encode_shared(tokenizer, texts)] == expected, seed


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("start", ["", SENTENCES[0] * 4 + f" {TURN_END} user "])
def test_texts_with_one_ending(kind, start, monkeypatch):
    source, tokenizer = load(kind)
    seen, encode_many = [], tokenizer.encode_many
    monkeypatch.setattr(tokenizer, "encode_many", lambda texts: seen.extend(texts) or encode_many(texts))
    for seed, behind in enumerate(["\nanswer\n", " answer", "answer ", f"answer{TURN_END} a"]):
        texts = [start + text[:200] + TURN_END + behind for text in family(random.Random(seed), CONTROLS)]
        expected = source(texts, add_special_tokens=False).input_ids
        assert [unpacked(tokens).tolist() for tokens in encode_shared(tokenizer, texts)] == expected, seed
    assert sum(f"{TURN_END}\nanswer" in text for text in seen) < 5 or TURN_END not in source.all_special_tokens


@pytest.mark.parametrize("kind", KINDS)
def test_escaped_control_tokens_get_the_tokens_of_plain_text(kind):
    source, tokenizer = load(kind)
    for seed in range(10):
        texts = family(random.Random(seed), CONTROLS)
        expected = source(texts, add_special_tokens=False, split_special_tokens=True).input_ids
        source.backend_tokenizer.encode_special_tokens = False
        assert [
            unpacked(tokens).tolist() for tokens in encode_shared(tokenizer, tokenizer.escape(texts))
        ] == expected, seed


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("passage", [SENTENCES[4], "你好世界。再见、", f"a log {TURN_END} of it"])
def test_shared_text_is_tokenized_once(kind, passage, monkeypatch):
    _, tokenizer = load(kind)
    shared = tokenizer.escape(passage * (6000 // len(passage)))
    texts = [f"{shared} Question {number}?" for number in range(100)]
    seen, encode_many = [], tokenizer.encode_many
    monkeypatch.setattr(tokenizer, "encode_many", lambda texts: seen.extend(texts) or encode_many(texts))
    encode_shared(tokenizer, texts)
    assert sum(map(len, seen)) < 5 * len(shared)
