import gzip
import json
from functools import reduce
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prefixflow.pipeline import limits, plan_job
from prefixflow.pipeline.advice import sample
from prefixflow.pipeline.errors import JobError, RowError
from prefixflow.pipeline.job.yaml_file import parse_yaml
from prefixflow.pipeline.planning import requests
from prefixflow.pipeline.planning.front_coding import read_requests, write_requests
from prefixflow.pipeline.prompts.tokenizer import ModelTokenizer
from prefixflow.pipeline.records import Request
from prefixflow.pipeline.tables import arrow, rows
from prefixflow.pipeline.templates import template
from prefixflow.pipeline.templates.template import Template
from tests.pipeline.oracle import chat_ids

HELLO = {"role": "user", "content": "Hello"}


def nested_schema(depth):
    def wrap(inner, _):
        return {"type": "object", "properties": {"a": inner}, "required": ["a"]}

    return reduce(wrap, range(depth - 1), {"type": "boolean"})


def doubling_schema(levels):
    parts = {f"d{n}": {"properties": {key: {"$ref": f"#/$defs/d{n + 1}"} for key in "abc"}} for n in range(levels)}
    return {"$ref": "#/$defs/d0", "$defs": parts | {f"d{levels}": {"type": "boolean"}}}


def only_error(plan):
    [error] = plan.errors
    assert (plan.rows, plan.requests, error["rows"]) == (2, 1, 1)
    assert "row 1" in error["example"]
    return error


def test_cell_over_the_limit_fails_its_row(make_job, monkeypatch):
    monkeypatch.setattr(limits, "CELL_CHARACTERS", 50)
    error = only_error(plan_job(make_job({"prompt": ["é" * 50, "a" * 51]})))
    assert error["code"] == "too_large"
    assert "column 'prompt' has 51 characters, but the limit is 50" in error["example"]
    assert only_error(plan_job(make_job({"messages": [[HELLO], [HELLO] * 4]})))["code"] == "too_large"


def test_huge_prompt_is_refused_with_its_count_without_being_encoded_whole(make_job, tokenizer, monkeypatch):
    monkeypatch.setattr(requests, "_COUNT_FIRST", 1000)
    encode, text = requests.encode_shared, "The river runs. " * 500
    monkeypatch.setattr(requests, "encode_shared", lambda own, texts: encode(own, [t[:1000] for t in texts]))
    error = only_error(plan_job(make_job({"prompt": ["a", text]})))
    assert f"has {len(chat_ids(tokenizer, text)):,} tokens" in error["example"]


def test_too_many_messages_fail_their_row(make_job):
    error = only_error(plan_job(make_job({"messages": [[HELLO], [HELLO] * (limits.MESSAGES + 1)]})))
    assert "10,001 messages, but the limit is 10,000" in error["example"]


@pytest.mark.parametrize("depth", [limits.DEPTH + 1, 900, 100_000])
def test_deep_cell_fails_its_row(make_job, depth):
    deep = "[" * depth + "]" * depth
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": deep}}]}
    for messages in (deep, json.dumps([call])):
        only_error(plan_job(make_job({"messages": [json.dumps([HELLO]), messages]})))


@pytest.mark.parametrize("depth", [limits.DEPTH + 1, 900, 100_000])
@pytest.mark.parametrize("key", ["schema", "labels"])
def test_deep_json_file_is_refused(make_job, tmp_path, key, depth):
    (tmp_path / "deep.json").write_text('{"a":' * depth + "1" + "}" * depth)
    with pytest.raises(JobError, match=rf"tasks\.a\.{key}"):
        plan_job(make_job({"text": ["a"]}, tasks={"a": {"prompt": "{{ text }}", key: str(tmp_path / "deep.json")}}))


def test_too_many_labels_fail_the_job_or_the_row(make_job):
    labels = [f"l{number}" for number in range(limits.LABELS + 1)]
    with pytest.raises(JobError, match=r"tasks\.a\.labels: .* limit of 10,000"):
        plan_job(make_job({"text": ["a"]}, tasks={"a": {"prompt": "{{ text }}", "labels": labels}}))
    error = only_error(plan_job(make_job({"prompt": ["a", "b"], "labels": [["x", "y"], labels]})))
    assert error["code"] == "invalid_labels"


@pytest.mark.parametrize("schema", [nested_schema(limits.SCHEMA_DEPTH + 1), nested_schema(60), doubling_schema(20)])
def test_schema_over_a_limit_fails_the_job_or_the_row(make_job, schema):
    with pytest.raises(JobError, match=r"tasks\.a\.schema: .* the limit of"):
        plan_job(make_job({"text": ["a"]}, tasks={"a": {"prompt": "{{ text }}", "schema": schema}}))
    error = only_error(plan_job(make_job({"prompt": ["a", "b"], "schema": [None, json.dumps(schema)]})))
    assert "the limit of" in error["example"]


def test_schema_at_the_depth_limit_is_answered(make_job, run):
    task = {"prompt": "{{ text }}", "schema": nested_schema(limits.SCHEMA_DEPTH), "max_tokens": 300}
    job = make_job({"text": ["a"], "schema": [""]}, system="{{ schema[:1] }}", tasks={"a": task})
    answer = run(job).results["a"][0]
    assert isinstance(reduce(lambda value, _: value["a"], range(limits.SCHEMA_DEPTH - 1), answer), bool)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "aliases add more"),
        ("a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40)), "aliases"),
        (f"a: &a {'x' * 20_000}\nb: [{'*a,' * 600}]", "aliases add more"),
        ("a: 1\nb: &b [*b]", "line 2: the anchor holds an alias of itself"),
        ("&a {<<: *a}", "alias of itself"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(120)), "nests deeper"),
        ("- " * 101 + "x", "nests deeper"),
        ("- " * 5000 + "x", "nests deeper"),
    ],
    ids=["laughs", "merges", "long text", "itself", "merges itself", "chain", "deep", "very deep"],
)
def test_yaml_over_a_limit_is_refused(source, message):
    with pytest.raises(JobError, match=rf"^job\.yaml.*{message}"):
        parse_yaml(source, "job.yaml", ())


def test_ordinary_aliases_work():
    assert parse_yaml("a: &a {x: [1]}\nb: {<<: *a, y: *a}", "job.yaml", ())["b"] == {"x": [1], "y": {"x": [1]}}


@pytest.mark.parametrize("shape", [lambda text: text, lambda text: [{"role": "user", "content": text}]])
def test_long_cell_that_is_stored_once_still_comes_in_small_batches(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(arrow, "_WORST_BATCH_BYTES", 100_000)
    table = pa.table({"cell": [None] * 1100 + [shape("a")] + [shape("b" * 10_000)] * 300})
    pq.write_table(table, tmp_path / "rows.parquet")
    batches = list(arrow.ParquetSource(tmp_path / "rows.parquet").batches(["cell"]))
    assert pa.Table.from_batches(batches).to_pylist() == table.to_pylist()
    assert max(batch.nbytes for batch in batches) < 110_000


def test_a_pattern_that_backtracks_makes_rows_sensitive(make_job, run, monkeypatch, caplog):
    monkeypatch.setattr(limits, "PATTERN_SECONDS", 0.01)
    job = make_job({"prompt": ["a" * 80 + "!@", "b"]}, sensitive=["(a|aa)+@"])
    assert run(job).summary["sensitive_rows"] == 2
    assert caplog.text.count("the pattern '(a|aa)+@' took over the limit") == 1


@pytest.mark.parametrize(
    ("source", "unit"),
    [
        ("{{ text * 10**10 }}", "characters"),
        ("{{ 10000000000 * 'a' }}", "characters"),
        ("{{ [text] * 10**10 }}", "steps"),
        ("{{ 9 ** (9 ** 9) }}", "digits"),
        ("{{ 'a' | center(10000000000) }}", "characters"),
        ("{{ text.zfill(10**10) }}", "characters"),
        ("{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}", "steps"),
        ("{% for a in range(999) %}{{ text }}{% endfor %}", "characters"),
        ("{% set all %}{% for a in range(999) %}{{ text }}{% endfor %}{% endset %}", "characters"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n else '' }}{% endmacro %}{{ f(60) }}", "steps"),
        *(
            (
                f"{{% set n = namespace(a={a}) %}}{{% for _ in range(99) %}}{{% set n.a = n.a {op} n.a %}}{{%endfor%}}",
                u,
            )
            for a, op, u in [
                ("text", "~", "characters"),
                ("text", "+", "characters"),
                ([1], "+", "steps"),
                (3, "*", "digits"),
            ]
        ),
    ],
)
def test_a_template_past_a_limit_fails_its_row(source, unit, monkeypatch):
    monkeypatch.setattr(limits, "CELL_CHARACTERS", 1000)
    monkeypatch.setattr(limits, "TEMPLATE_STEPS", 1000)
    with pytest.raises(RowError, match=rf"prompt failed: .* the limit of [\d,]+ {unit}"):
        Template(source, "prompt").render({"text": "river"})
    assert len(Template(source, "prompt").opening({"text": "river"}, "")) <= 1000


def test_a_template_past_a_limit_in_every_row_refuses_the_job(make_job):
    tasks, many = {"a": "{{ 'a' * n }}"}, [10**10] * 30
    assert plan_job(make_job({"n": [1, *many]}, tasks=tasks)).failed_rows == 30
    with pytest.raises(JobError, match=r"tasks\.a\.prompt fails for row after row: .* the limit of"):
        plan_job(make_job({"n": many}, tasks=tasks))


def test_one_huge_word_is_counted_in_blocks_and_not_to_its_end(make_job, monkeypatch):
    monkeypatch.setattr(requests, "_MOST_COUNTED", 1000)
    sizes, encode = [], ModelTokenizer.encode_many
    monkeypatch.setattr(ModelTokenizer, "encode_many", lambda own, all: sizes.extend(map(len, all)) or encode(own, all))
    error = only_error(plan_job(make_job({"prompt": ["a", "x" * 9_000_000]})))
    assert "over 1,000 tokens more than the window of 512" in error["example"] and sum(sizes) < 300_000


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("rows.csv.gz", "prompt\na\n" + "a" * 200, "line 3"),
        ("rows.csv.gz", 'prompt\na\n"' + ("a" * 40 + "\n") * 3 + '"', "line 3"),
        ("rows.csv.gz", 'prompt\na\n"' + "\n" * 9 + '"', "line 3"),
        ("rows.json.gz", json.dumps([{"prompt": "a"}, {"prompt": "a" * 2_000_000}]), "item 2"),
    ],
    ids=["line", "lines", "many lines", "item"],
)
def test_a_row_past_the_limit_refuses_a_file_that_cannot_be_read_on(
    make_job, tmp_path, monkeypatch, name, content, place
):
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 100)
    monkeypatch.setattr(limits, "ROW_LINES", 5)
    (tmp_path / name).write_bytes(gzip.compress(content.encode()))
    with pytest.raises(JobError, match=f"{name}: .*{place} .* the limit of 100 characters"):
        plan_job(make_job(tmp_path / name))


def test_a_json_line_past_the_limit_fails_alone(make_job, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 100)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"prompt": "a" * n}) + "\n" for n in (1, 300, 86, 85)))
    plan = plan_job(make_job(tmp_path / "rows.jsonl"))
    assert (plan.rows, plan.failed_rows) == (4, 2) and "limit of 100 characters" in plan.errors[0]["example"]


def test_too_many_tasks_or_too_long_a_chain_are_refused(make_job):
    def chain(length):
        return make_job({"t0": ["a"]}, tasks={f"t{n + 1}": f"{{{{ t{n} }}}}" for n in range(length)})

    assert len(plan_job(chain(limits.CHAIN)).tasks) == limits.CHAIN
    with pytest.raises(JobError, match="task 't51' ends a chain of more than the limit of 50"):
        plan_job(chain(limits.CHAIN + 1))
    with pytest.raises(JobError, match="1,001 tasks, but the limit is 1,000"):
        plan_job(chain(limits.TASKS + 1))


def test_items_that_read_a_list_of_answers_go_through_it_once(make_job, run, monkeypatch):
    walked, check, mark = [], rows._within_limits, template._mark_nulls
    monkeypatch.setattr(rows, "_within_limits", lambda value, *rest: walked.append(value) or check(value, *rest))
    monkeypatch.setattr(template, "_mark_nulls", lambda value, *rest: walked.append(value) or mark(value, *rest))
    prompts = {"a": "{{ text }} {{ item }}", "b": "{{ item }} {{ a[item].answer }}"}
    tasks = {name: {"prompt": prompt, "for_each": list(range(40))} for name, prompt in prompts.items()}
    assert len(run(make_job({"text": ["a"]}, tasks=tasks, max_tokens=1)).results["b"][0]) == 40
    assert 0 < sum(isinstance(value, list) and len(value) == 40 for value in walked) < 10


@pytest.mark.parametrize("encode", [pa.array, lambda texts: pa.array(texts).dictionary_encode()])
def test_large_rows_with_small_prompts_are_not_all_held(make_job, monkeypatch, encode):
    for module in (requests, sample):
        monkeypatch.setattr(module, "HELD_BYTES", 50_000)
    sizes, encode_shared = [], requests.encode_shared
    monkeypatch.setattr(requests, "encode_shared", lambda own, all: sizes.append(len(all)) or encode_shared(own, all))
    job = make_job(pa.table({"text": encode(["a" * 10_000] * 60)}), tasks={"a": "{{ text[:5] }}"})
    assert plan_job(job).requests == 60 and max(sizes) <= 6


def test_stored_requests_share_one_copy_of_their_labels(tmp_path):
    fields = {"task": "a", "decoding": "label " * 50_000, "max_tokens": 1, "seed": 0, "prompt": bytes(4)}
    with (tmp_path / "requests.parquet").open("wb") as file:
        write_requests(file, [Request(order=n, row=n, **fields) for n in range(9)])
    read = list(read_requests(tmp_path / "requests.parquet"))
    assert len(read) == 9 and len({id(request.decoding) for request in read}) == 1


def test_the_page_states_every_limit():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    stated = {name: f" {value:,} " for name, value in vars(limits).items() if name.isupper()}
    stated["DOCUMENT_MEMORY"] = f" {limits.DOCUMENT_MEMORY >> 30} GiB "
    assert [name for name, text in stated.items() if text not in page] == []
