import json

import jsonschema
import pytest
from tokenizers import decoders

from prefixflow.pipeline import JobError
from tests.tiny import build_model, build_tokenizer, save_model


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


SHORT = {"type": "string", "maxLength": 4}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
ENFORCED = [
    record(city={"enum": ["Zürich", "東京", "🙂"]}, note={"type": ["string", "null"], "maxLength": 6}),
    record(code={"type": "string", "pattern": "^[A-C]{2}-[0-9]$"}, day={"type": "string", "format": "date"}),
    {"type": "array", "items": {"type": "integer", "multipleOf": 5, "minimum": -20, "maximum": 20}, "maxItems": 3},
    {"type": "array", "prefixItems": [{"type": "boolean"}, SHORT], "items": False, "minItems": 2},
    {"anyOf": [record(a=DIGIT), record(b=SHORT), {"type": "null"}]},
    {"allOf": [record(a=DIGIT), record(b=DIGIT)], "type": "object"} | record(a=DIGIT, b=DIGIT) | {"maxProperties": 2},
    {"$defs": {"digit": DIGIT}} | record(a={"$ref": "#/$defs/digit"}),
    {"type": "string", "minLength": 2, "maxLength": 20},
    {"const": {"fixed": [1, None]}},
    DIGIT,
]


@pytest.fixture
def extract(make_job, run):
    def extract(schema, texts=("a",), max_tokens=None, **keys):
        tasks = {"found": {"prompt": "{{ text }}{% if false %}{{ schema }}{% endif %}", "schema": schema}}
        return run(make_job({"text": list(texts)}, tasks=tasks, max_tokens=max_tokens, **keys))

    return extract


def test_sampled_answers_of_a_random_model_are_all_valid(make_job, run):
    rows = [{"prompt": "Fill it in.", "schema": json.dumps(schema)} for schema in ENFORCED for _ in range(8)]
    results = run(make_job(rows, max_tokens=None, temperature=2.0)).results
    assert results["error"].drop_nulls().to_list() == []
    for row, text in zip(rows, results["output"], strict=True):
        jsonschema.validate(json.loads(text), json.loads(row["schema"]))


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        (record(a={"type": "string", "enum": [1, 2]}), "no answer can meet it"),
        ({"pattern": "((a{999}){999}){999}"}, "limit of 100,000"),
        (record(a={"type": "text"}), r"\$\.properties\.a\.type"),
        ({"additionalItems": {"properties": {"a": DIGIT}, "required": True}}, "not a valid JSON Schema"),
        ({"$defs": {"unused": {"allOf": None}}}, "not a valid JSON Schema"),
        ({"$ref": None}, "not a valid JSON Schema"),
        ({"properties": 3, "allOf": 3}, "not a valid JSON Schema"),
        (record(a={"$ref": "#/$defs/missing"}), "missing"),
        (record(a={"$ref": "https://schemas.invalid/a.json"}), "outside the schema"),
        ({"type": "string", "pattern": "(a"}, "pattern"),
    ],
)
def test_a_schema_that_cannot_be_used_is_refused_before_weights_load(extract, meter, schema, named):
    with pytest.raises(JobError, match=rf"tasks\.found\.schema: .*{named}"):
        extract(schema)
    assert meter.engines == 0


def test_keys_enter_many_tokens_to_a_step(extract):
    ledger = extract(record(tenant_name=SHORT, monthly_rent=DIGIT, is_settled={"type": "boolean"}), "abcd").ledger
    assert ledger["decode_steps"].sum() * 2 < ledger["completion_tokens"].sum()


def test_a_model_that_loves_whitespace_closes_its_object_and_fills_its_list(extract, tokenizer, tmp_path):
    folder = save_model(tmp_path / "model")
    model = build_model("phi", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    model.lm_head.weight.data.zero_()
    for liking, text in enumerate(["]", ",", "7", " ", "\n"], start=1):
        model.lm_head.bias.data[tokenizer.encode(text)] = 10.0 * liking
    model.save_pretrained(folder)
    schema = record(items={"type": "array", "items": DIGIT, "maxItems": 3})
    assert extract(schema, model=folder).ledger["text"].to_list() == ['{"items": [7, 7, 7]}']


def test_cut_off_json_is_an_error_that_keeps_its_text(extract):
    schema = record(story={"type": "string", "minLength": 200})
    result = extract(schema, max_tokens=12)
    assert result.results.select("found", "status", "error_code").row(0) == (None, "error", "json_cut_off")
    assert result.ledger["text"][0].startswith('{"story":')


def test_a_number_too_large_for_its_column_fails_its_row(extract):
    result = extract(record(count={"type": "integer", "minimum": 1e19, "maximum": 1e19}), max_tokens=60)
    assert result.results["error_code"].to_list() == ["invalid_answer"]


def test_rows_of_any_length_equal_their_solo_runs_under_a_wide_output_layer(make_job, run, tokenizer, tmp_path):
    model = save_model(tmp_path / "model", vocab_size=len(tokenizer) + 77)
    schema = json.dumps(record(city={"enum": ["Zürich", "Zoë", "東京", "🙂"]}, note=SHORT))
    rows = [{"prompt": f"{'The river runs. ' * (n * n // 100)}{n}", "schema": schema} for n in range(64)]
    job = make_job(rows, model=model, max_tokens=200)
    together = run(job).results
    assert together["status"].to_list() == ["ok"] * 64
    assert together["output"].n_unique() > 8

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("prefixflow.engine.engine._STEP_READS", {"cpu": 1, "cuda": 1})
        alone = run(job, cache="off").results
    assert together["output"].to_list() == alone["output"].to_list()


def test_a_sentencepiece_tokenizer_works(extract, tmp_path):
    model = save_model(tmp_path / "model", tokenizer=build_tokenizer("metaspace"))
    (found,) = extract(record(a=DIGIT, b={"const": "the rent"}), model=model).results["found"]
    assert found["a"] in range(10) and found["b"] == "the rent"


def test_a_tokenizer_whose_bytes_are_unknown_is_named(extract, tmp_path):
    tokenizer = build_tokenizer("metaspace")
    tokenizer.backend_tokenizer.decoder = decoders.WordPiece()
    with pytest.raises(JobError, match="this model's tokenizer"):
        extract(DIGIT, model=save_model(tmp_path / "model", tokenizer=tokenizer))
