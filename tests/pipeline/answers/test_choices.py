"""A scripted model, whose tokens merge punctuation as real ones do, must get the answer that it means."""

import json

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from prefixflow.engine import Completion
from prefixflow.engine.decoding.decoder import Reading
from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.backends.engine.decoders import Decoders
from prefixflow.pipeline.prompts.tokenizer import ModelTokenizer
from prefixflow.pipeline.records import Answer

END = 0
TEXT, NUMBER, FRUIT = {"type": "string"}, {"type": "integer"}, {"enum": ["fig", "lime"]}
FRUITS = {"type": "array", "items": FRUIT}


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


MEANT = [
    (FRUITS, [[], ["fig"], ["lime", "fig"]]),
    ({"type": "array", "items": record("kind", kind=TEXT)}, [[], [{"kind": "fig"}, {"kind": ""}]]),
    ({"type": "array", "items": {"type": "array", "items": NUMBER}}, [[[]], [[1], [2, 3]]]),
    (record("all", all=FRUITS), [{"all": []}, {"all": ["lime"]}]),
    (record(kind=FRUIT, size=NUMBER), [{}, {"size": 2}, {"kind": "fig"}, {"kind": "fig", "size": 2}]),
    (record("size", size=NUMBER, kind=TEXT), [{"size": 1}, {"size": 1, "kind": ""}]),
    (record("kind", kind={"type": ["string", "null"]}), [{"kind": None}, {"kind": ""}, {"kind": "fig"}]),
    (record("size", size={"type": ["integer", "null"]}), [{"size": None}, {"size": 3}]),
    ({"type": "string", "pattern": "^[a-z]*$"}, ["", "lime"]),
    ({"anyOf": [FRUITS, record("size", size=NUMBER), FRUIT, {"type": "null"}]}, [["fig"], {"size": 1}, "fig", None]),
]
LAYOUTS = [{}, {"separators": (",", ":")}, {"indent": 2}]


@pytest.fixture(scope="module")
def vocabulary():
    backend = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(r" ?[a-z]+| ?[^\sa-z\d]+|\d|\n *"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<end>"], initial_alphabet=alphabet, show_progress=False)
    texts = [json.dumps(value, **layout) for _, values in MEANT for value in values for layout in LAYOUTS]
    backend.train_from_iterator(texts, trainer)
    return backend


@pytest.fixture(scope="module")
def answer(vocabulary):
    """Of a model that writes `text` in its own tokens, and once it is off them ends whatever it can."""
    tokenizer = ModelTokenizer(vocabulary, ["<end>"])
    made = Decoders(tokenizer, {END})
    spellings = [vocabulary.decode([token]) for token in range(vocabulary.get_vocab_size())]
    endings = ("]", "}", '"', "null")
    lost = sorted(range(len(spellings)), key=lambda token: (spellings[token] not in endings, spellings[token] < "!"))

    def answer(decoding, text, then=""):
        """`then` is what it writes instead, once it has been given that text's first token."""
        own, other, written = [*tokenizer.encode(text), END], [*tokenizer.encode(then), END], []
        steps = made.decoder(decoding.stored, 60, 0).decode(np.int32([1]))
        try:
            feed = next(steps)
            while True:
                written[len(written) - feed.replaces_last :] = feed.tokens
                own = other if written[:1] == other[:1] else own
                liked = [own[len(written)], *lost] if written == own[: len(written)] else lost
                (read,) = feed.reads
                allowed = np.unpackbits(read.matcher.masks([read.matcher]).view(np.uint8), bitorder="little")
                pick = next(token for token in liked if allowed[token])
                ranking = [] if read.top is None else [(pick, -1.0), (liked[0], 0.0)]
                feed = steps.send([Reading(pick, (), ranking)])
        except StopIteration as end:
            completion = Completion(0, end.value.tokens, end.value.finish_reason)
            return made.read(decoding.stored, completion, Answer(order=0, row=0, task="t")).text

    return answer


@pytest.mark.parametrize(("schema", "values"), MEANT)
def test_lists_optional_keys_nulls_empty_strings_and_unions_are_the_models_choice(answer, schema, values):
    for value in values:
        # An answer with a required first key begins with that key, on the first line.
        is_forced = isinstance(value, dict) and schema.get("required")
        for layout in LAYOUTS[:2] if is_forced else LAYOUTS:
            assert answer(Decoding(json_schema=schema), json.dumps(value, **layout)) == json.dumps(value), layout


@pytest.mark.parametrize(
    ("schema", "forbidden", "empty"),
    [
        (FRUITS, "[fig]", []),
        (FRUITS, "[\n  fig]", []),
        (record(size=NUMBER), "{size: 1}", {}),
        ({"type": "string", "pattern": "^[a-z]?$"}, '"9"', ""),
        (record("size", size={"type": ["integer", "null"], "minimum": 7, "maximum": 7}), '{"size": 3}', {"size": None}),
    ],
)
def test_a_value_that_was_begun_is_not_left_empty_because_its_next_token_is_forbidden(answer, schema, forbidden, empty):
    assert json.loads(answer(Decoding(json_schema=schema), forbidden)) != empty


def test_a_bracket_that_led_nowhere_is_joined_to_the_quote_as_the_model_knows_it(answer):
    assert answer(Decoding(json_schema=FRUITS), "[fig]", then='["lime", "fig"]') == '["lime", "fig"]'


def test_a_list_of_labels_goes_on_past_a_repeat_and_ends_in_a_circle(answer):
    decoding = Decoding.of_label_list(("fig", "lime", "kind"))
    assert answer(decoding, '["fig", "fig", "lime"]') == '["fig", "lime"]'
    assert answer(decoding, json.dumps(["fig", "lime"] * 40)) == '["fig", "lime"]'
