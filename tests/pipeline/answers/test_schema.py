"""Schemas as pydantic, zod and people write them."""

import datetime
import enum
import ipaddress
import json
import random
from collections import Counter
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import numpy as np
import pyarrow as pa
import pydantic
import pytest
from pydantic import BaseModel, Field, create_model

from prefixflow.pipeline import plan_job
from prefixflow.pipeline.answers.grammar import Grammars, check_schema, relaxed
from prefixflow.pipeline.answers.schema import Schema, typical_tokens
from prefixflow.pipeline.answers.structs import arrow_type, to_cell
from prefixflow.pipeline.prompts.tokenizer import ModelTokenizer


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    friends: list["Dog"] = Field(max_length=1)


Color = enum.Enum("Color", {"red": "red", "blue": "blue"})
FIELDS = [
    *(int, float, bool, str, bytes, Any, Decimal, Path, Color, Dog, Cat | None, set[Color], frozenset[bool]),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, ipaddress.IPv4Network, tuple[int, str]),
    *(pydantic.UUID4, pydantic.HttpUrl, pydantic.SecretStr, pydantic.IPvAnyAddress, pydantic.Json[list[int]]),
    *(dict[Literal["width", "height"], bool], dict[Color, bool], dict[str, bool], pydantic.ByteSize),
    dict[Annotated[str, Field(pattern="^[a-c]$")], bool],
    Annotated[Cat | Dog, Field(discriminator="kind")],
    Annotated[Decimal, Field(max_digits=5, decimal_places=2)],
    Annotated[float, Field(gt=0, lt=5, multiple_of=0.25)],
    Annotated[int, Field(json_schema_extra={"unit": "cm"})],
]
BIT, DIGIT = {"type": "boolean"}, {"type": "integer", "minimum": 0, "maximum": 9}
PAIR = {"type": "object", "properties": {"a": BIT, "b": DIGIT}}
DRAFTS = {
    4: "http://json-schema.org/draft-04/schema#",
    6: "http://json-schema.org/draft-06/schema#",
    7: "http://json-schema.org/draft-07/schema#",
    2019: "https://json-schema.org/draft/2019-09/schema",
    2020: "https://json-schema.org/draft/2020-12/schema",
}
PARTS = [  # The first and the last draft that has it.
    (4, 4, DIGIT | {"exclusiveMinimum": True}),
    (4, 7, PAIR | {"dependencies": {"a": ["c"], "b": {"required": ["a"]}}}),
    (4, 2019, {"type": "array", "items": [BIT, DIGIT], "additionalItems": False}),
    (4, 2020, {"type": "string", "pattern": "^(?!0)[0-9]{1,4}$"}),
    (4, 2020, {"type": "string", "pattern": r"^([ab])\1$", "maxLength": 2}),
    (4, 2020, {"type": "string", "format": "shoe-size", "maxLength": 3, "ui:widget": "text"}),
    (4, 2020, {"type": "integer", "format": "int32", "minimum": 1, "maximum": 5, "x-unit": {"type": 3}}),
    (4, 2020, {"type": "array", "items": DIGIT, "uniqueItems": True, "maxItems": 3}),
    (4, 2020, DIGIT | {"not": {"enum": [1, 2]}}),
    (4, 2020, {"oneOf": [DIGIT, DIGIT | {"multipleOf": 3}]}),
    (4, 2020, PAIR | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}], "additionalProperties": False}),
    (4, 2020, PAIR | {"minProperties": 1, "maxProperties": 1}),
    (4, 2020, {"type": "object", "patternProperties": {"^a$": DIGIT, "^[ab]$": {}}, "additionalProperties": False}),
    (4, 2020, {"type": "object", "allOf": [PAIR], "required": ["c"]}),
    (4, 2020, {"$ref": "#/definitions/either/anyOf/1"}),
    (4, 2020, {"$ref": "#/components/a~1b%20c"}),
    (4, 2020, {"$ref": "#bit"}),
    (6, 2020, {"type": "array", "items": BIT, "contains": {"const": True}, "maxItems": 2}),
    (6, 2020, {"type": "object", "propertyNames": {"pattern": "^[ab]$"}, "additionalProperties": BIT}),
    (7, 2020, PAIR | {"if": {"required": ["a"]}, "then": {"properties": {"c": BIT}, "required": ["c"]}}),
    (2019, 2020, PAIR | {"dependentRequired": {"a": ["b"]}, "unevaluatedProperties": False}),
    (2020, 2020, {"type": "array", "prefixItems": [BIT], "unevaluatedItems": False, "maxItems": 2}),
]


def generated(count):
    rng = random.Random(0)
    for number in range(count // 2):
        kinds = [FIELDS[number % len(FIELDS)], *rng.sample(FIELDS, 2)]
        yield create_model("Row", **{f"f{n}": (kind, ...) for n, kind in enumerate(kinds)}).model_json_schema()
        draft = list(DRAFTS)[number % len(DRAFTS)]
        parts = rng.sample([part for first, last, part in PARTS if first <= draft <= last], 2)
        anchor = {"id": "#bit"} if draft == 4 else {"$id": "#bit"} if draft <= 7 else {"$anchor": "bit"}
        yield {
            **{"$schema": DRAFTS[draft], "type": "object", "propertyOrdering": ["p", "q"], "self": {"vendor": "x"}},
            **{"properties": dict(zip("pq", parts, strict=True)), "required": ["p", "q"]},
            **{"definitions": {"either": {"anyOf": [BIT, DIGIT]}, "bit": BIT | anchor}, "components": {"a/b c": DIGIT}},
        }


def walk(matcher, closers, rng):
    """Random tokens, with a liking for those that end a value. None if it runs on."""
    tokens = []
    while not matcher.is_finished():
        allowed = np.flatnonzero(np.unpackbits(matcher.masks([matcher]).view(np.uint8), bitorder="little")).tolist()
        closing = [token for token in closers if token in allowed]
        tokens.append(rng.choice(closing if closing and rng.random() < 0.4 else allowed))
        matcher.accept(tokens[-1:])
        if len(tokens) > 400:
            return None
    return tokens


def test_generated_schemas_are_accepted_and_each_walk_is_valid_or_caught(tokenizer):
    grammars, rng, seen = (
        Grammars(ModelTokenizer(tokenizer.backend_tokenizer, ()), [tokenizer.eos_token_id]),
        random.Random(0),
        Counter(),
    )
    closers = [token for text in '"]},' for token in tokenizer.encode(text)]
    for schema in generated(200):
        check_schema(schema)
        assert typical_tokens(schema) >= 32
        ours, column, new_matcher = Schema(schema), arrow_type(schema), grammars.compile(schema)
        oracle, valid = jsonschema.validators.validator_for(schema)(schema), 0
        for tokens in filter(None, (walk(new_matcher(), closers, rng) for _ in range(3))):
            value = json.loads(text := grammars.tokenizer.decode_bytes(tokens).decode())
            if not (fault := ours.fault(text)):
                oracle.validate(value)
                pa.scalar(to_cell(value, column), column)
                valid += 1
            elif "64-bit" not in fault:
                assert relaxed(schema).gaps, f"{text} {fault}, but plan names nothing in {schema}"
            seen["caught" if fault else "valid"] += 1
        seen["answerable"] += bool(valid)
    assert seen["valid"] > 300 and seen["caught"] > 30 and seen["answerable"] > 150, seen


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"pattern": r"^\p{L}+$"}, "Zoë", "Zo3"),
        ({"pattern": r"^(?!0)\d+$"}, "10", "10\n"),
        ({"pattern": r"^(?<c>[^])\k<c>\u{1F642}{e}$"}, "aa🙂{e}", "ab🙂{e}"),
        ({"patternProperties": {r"^\p{Lu}": BIT}, "additionalProperties": False}, {"É": True}, {"é": True}),
        ({"patternProperties": {r"^\p{Lu}": BIT}, "unevaluatedProperties": DIGIT}, {"É": True, "é": 1}, {"É": 1}),
        ({"$schema": DRAFTS[7], "items": {"$ref": "#"}, "pattern": r"\p{L}"}, [["é"]], [["1"]]),
        ({"patternProperties": {"^a": BIT}, "items": {"$ref": "#/patternProperties/^a"}}, [True], [1]),
        ({"$schema": DRAFTS[4], "const": 1}, 1, 2),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"items": [BIT], "additionalItems": False}, [True], [True, True]),
        ({"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"$dynamicAnchor": "n", "type": "array", "items": {"$dynamicRef": "#n"}}, [[]], [1]),
        ({"$id": "https://a.invalid/a", "$ref": "b", "$defs": {"b": BIT | {"$id": "b"}}}, True, 1),
    ],
)
def test_an_answer_is_validated_against_all_of_its_schema(schema, valid, invalid):
    check_schema(schema)
    assert Schema(schema).fault(json.dumps(valid)) is None
    assert "breaks the schema" in Schema(schema).fault(json.dumps(invalid))


def test_a_pattern_that_backtracks_fails_its_answer(monkeypatch):
    monkeypatch.setattr("prefixflow.pipeline.limits.SCHEMA_PATTERN_SECONDS", 0.05)
    assert "within the limit" in Schema({"pattern": "^(a|aa)+$"}).fault(json.dumps("a" * 80 + "!"))
    assert "within the limit" in Schema({"patternProperties": {"^(a|aa)+$": {}}}).fault(json.dumps({"a" * 80 + "!": 1}))


def test_a_schema_that_a_grammar_holds_is_left_as_it_is():
    assert relaxed(schema := Dog.model_json_schema()) == (schema, [])


def test_a_choice_of_required_keys_lets_no_unlisted_key_in():
    schema, gaps = relaxed(PAIR | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]})
    assert (schema["additionalProperties"], gaps) == (False, [("#", "oneOf")])


def test_a_column_has_the_type_behind_any_reference_and_loses_no_key():
    properties = {"a": {"anyOf": [DIGIT | {"$anchor": "digit"}]}, "b": {"$ref": "#/properties/a/anyOf/0"}}
    properties |= {"c": {"$ref": "#digit"}, "d": PAIR | {"dependentRequired": {"a": ["unlisted"]}}}
    kinds = [field.type for field in arrow_type({"properties": properties})]
    assert kinds == [pa.int64()] * 3 + [pa.large_string()]


def test_plan_names_what_is_only_validated_and_what_looks_like_a_slip(make_job, caplog):
    properties = {
        "city": {"type": "string", "maxLenght": 3, "nullable": True, "format": "town", "unit": "none"},
        "tags": {"type": "array", "items": {"type": "string", "enum": [1, "2+"]}, "uniqueItems": True},
    }
    schema = {"properties": properties, "required": ["City"], "propertyOrdering": ["city"]}
    tasks = {"first": "{{ text }}", "t": {"prompt": "{{ first }}", "schema": schema}}
    plan = plan_job(make_job({"text": ["a", "b"]}, tasks=tasks))
    assert plan.only_validated == [{"task": "t", "at": "#/properties/tags", "keyword": "uniqueItems"}]
    assert plan.unknown_formats == [{"task": "t", "at": "#/properties/city"}]
    slips = [message for message in caplog.messages if message.startswith("The schema of task 't'")]
    for slip, word in zip(slips, ["mean 'city'", "mean 'maxLength'", '"null"', "member 1"], strict=True):
        assert word in slip
