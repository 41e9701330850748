import json

import pytest

from prefixflow.pipeline.job.yaml_file import parse_yaml

MEANINGS = {
    "{type: string, enum: [1, true, 3.10, 007, 3+, no, null, 1_000, 2024-01-01]}": {
        "type": "string",
        "enum": ["1", "true", "3.10", "007", "3+", "no", "null", "1_000", "2024-01-01"],
    },
    "{type: [string, null], enum: [1, null]}": {"type": ["string", "null"], "enum": ["1", None]},
    "{type: [string, integer], enum: [1, 01, 1.5]}": {"type": ["string", "integer"], "enum": [1, "01", "1.5"]},
    "{type: number, enum: [1, 3.10, 1e3], maximum: 1e4}": {"type": "number", "enum": [1, 3.1, 1e3], "maximum": 1e4},
    "{enum: [1, 2.5, many, true]}": {"enum": [1, 2.5, "many", True]},
    "{enum: [3.9, 3.10, null]}": {"enum": ["3.9", "3.10", None]},
    "{type: string, anyOf: [{const: 007}], default: null}": {
        "type": "string",
        "anyOf": [{"const": "007"}],
        "default": None,
    },
    "{properties: {1: {pattern: 007}, enum: {title: 1.0}}, required: [1]}": {
        "properties": {"1": {"pattern": "007"}, "enum": {"title": "1.0"}},
        "required": ["1"],
    },
    "{prefixItems: [&n {type: integer, enum: &e [01]}, {type: string, enum: *e}, {<<: *n, type: string}]}": {
        "prefixItems": [{"type": "integer", "enum": [1]}, *[{"type": "string", "enum": ["01"]}] * 2]
    },
}


@pytest.mark.parametrize(("written", "meant"), MEANINGS.items())
def test_a_schema_means_what_was_typed_wherever_it_stands(written, meant):
    found = [
        parse_yaml(written, "schema.yaml", ("tasks", "", "schema")),
        parse_yaml(f"tasks: {{a: {{schema: {written}}}}}", "job.yaml", ())["tasks"]["a"]["schema"],
        parse_yaml(f"[{{schema: {written}}}]", "job.yaml", ("tasks", "a", "for_each"))[0]["schema"],
        parse_yaml(f"tools: [{{parameters: {written}}}]", "job.yaml", ())["tools"][0]["parameters"],
    ]
    assert set(map(json.dumps, found)) == {json.dumps(meant)}
