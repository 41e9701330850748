import json
from typing import Literal

import polars as pl
from pydantic import BaseModel, Field


class Party(BaseModel):
    role: Literal["tenant", "landlord"]
    age: int | None = Field(ge=0, le=99)


class Lease(BaseModel):
    parties: list[Party] = Field(min_length=1, max_length=2)
    rent: Literal[7, 7.5]
    is_signed: bool
    note: str | None = Field(None, max_length=3)


def test_a_pydantic_class_gives_a_typed_struct_column(make_job, run):
    tasks = {"lease": {"prompt": "{{ text }}{% if false %}{{ schema }}{% endif %}", "schema": Lease}}
    result = run(make_job({"text": ["a", "b", None]}, tasks=tasks, max_tokens=None))
    party = pl.Struct({"role": pl.String, "age": pl.Int64})
    assert result.results.schema["lease"] == pl.Struct(
        {"parties": pl.List(party), "rent": pl.Float64, "is_signed": pl.Boolean, "note": pl.String}
    )
    written = [Lease.model_validate_json(text).model_dump() for text in result.ledger["text"][:2]]
    assert result.results["lease"].to_list() == [*written, None]


def test_a_part_without_one_type_is_json_text(make_job, run):
    properties = {
        "union": {"enum": ["a", 1]},
        "free": {"const": {"a": [1]}},
        "pair": {"type": "array", "prefixItems": [{"const": 1}, {"const": "b"}], "items": False, "minItems": 2},
        "nothing": {"type": "null"},
        "kids": {"type": "array", "items": {"$ref": "#"}, "maxItems": 0},
    }
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    results = run(make_job({"text": ["a"]}, tasks={"t": {"prompt": "?", "schema": schema}}, max_tokens=None)).results
    (cell,) = results["t"]
    assert json.loads(cell.pop("union")) in ("a", 1)
    assert cell == {"free": '{"a": [1]}', "pair": '[1, "b"]', "nothing": None, "kids": []}
