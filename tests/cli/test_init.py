import json
from pathlib import Path

import polars as pl
import pytest
import yaml
from jsonschema import validate

from prefixflow.pipeline import Job

TEXTS = [f"The parcel number {number} came late, and its box was torn open at one end." for number in range(4)]
ASKED = [{"role": "user", "content": "Where is it?"}]
ANSWERED = [*ASKED, {"role": "assistant", "content": "Here."}]


@pytest.fixture
def init(prefixflow, tiny_model):
    def init(columns, *options):
        pl.DataFrame(columns).write_parquet("rows.parquet")
        return prefixflow("init", "rows.parquet", "--model", tiny_model, *options)

    return init


def test_awkward_names_and_values_stay_text_and_the_job_runs(init, prefixflow):
    labels = ["007", "no", '{{ 1 }}: "a" #b\n', "é, null"]
    body, known = "body\nmodel: {{ x }}", "# {% kind %}"
    columns = {"n": range(8), "Ticket ID": list("abcdefgh"), body: TEXTS * 2, known: labels * 2}
    assert init(columns, "-o", "jobs/first.yaml").status == 0
    job, text = Job.from_file("jobs/first.yaml"), Path("jobs/first.yaml").read_text()
    task = job.tasks["predicted_label"]
    assert (job.input, job.id, task.prompt) == ("../rows.parquet", "Ticket ID", "{{ body_model_x }}")
    assert (task.expected, task.labels) == (known, sorted(labels))
    schema = text.splitlines()[0].removeprefix("# yaml-language-server: $schema=")
    validate(yaml.safe_load(text), json.loads(Path("jobs", schema).read_text()))
    options = "--no-prefect", "--cache", "prefix", "--kv-memory", "4MB", "--max-tokens", 2
    assert prefixflow("run", "jobs/first.yaml", "-o", "out", *options).status == 0
    assert set(pl.read_parquet("out/results.parquet")["predicted_label"]) <= set(labels)


@pytest.mark.parametrize(
    ("columns", "guessed"),
    [
        ({"row": range(4), "text": TEXTS}, (None, "text", None, ["short_summary"])),
        ({"id": ["a-long-key-1", "a-long-key-2"], "q": ["Who?", "Why?"]}, ("id", "q", None, ["short_summary"])),
        ({"n": [1, 2], "chat": [ANSWERED] * 2}, ("n", None, "chat", ["short_summary"])),
        ({"chat": [json.dumps(ANSWERED)] * 4, "text": TEXTS}, (None, "text", "chat", ["short_summary"])),
        ({"id": [1, 2], "messages": [ASKED] * 2}, ("id", None, None, [])),
        ({"prompt": TEXTS}, (None, None, None, [])),
        ({"Prompt ": TEXTS}, (None, None, None, [])),
        ({"prompt": range(4), "text": TEXTS}, ("prompt", "text", None, ["short_summary"])),
        ({"prompt": [ASKED] * 2}, (None, None, "prompt", ["short_summary"])),
    ],
)
def test_each_kind_of_table_gets_a_job_that_plans(init, prefixflow, columns, guessed):
    assert init(columns).status == 0
    job = Job.from_file("job.yaml")
    assert (job.id, job.document, job.messages, list(job.tasks)) == guessed
    status, out, _ = prefixflow("plan", "job.yaml")
    assert status == 0 and "Failed rows" not in out


def test_what_settles_the_reading_of_a_table_goes_into_the_job(prefixflow, tiny_model):
    Path("rows.csv").write_bytes('Ticket ID\tCafé Note\r\n007\tTrès bien\r\n008\t"Non, merci"\r\n'.encode("cp1252"))
    assert "encoding" in prefixflow("init", "rows.csv").err
    assert (
        prefixflow("init", "rows.csv", "--model", tiny_model, "--encoding", "cp1252", "--separator", "tab").status == 0
    )
    job = Job.from_file("job.yaml")
    assert (job.encoding, job.separator, job.id, job.document) == ("cp1252", "\t", "Ticket ID", "Café Note")
    assert "ticket_id, cafe_note" in Path("job.yaml").read_text()
    assert "Très bien" in prefixflow("plan", "job.yaml", "--show", 0).out


@pytest.mark.parametrize(
    ("lines", "has_header"),
    [
        ([f"{number},Late,slow" for number in range(3)], False),
        (["The box was torn.", "It came late."], False),
        (["The box was torn, and it is wet.", "It came late, again."], False),
        (["id,How did you like the parcel?", "1,Fine", "2,Late"], True),
        (["Time,How did you like the parcel?", "1/2 9:05,It was fine", "1/3 4:10,It came late"], True),
        (["Review text", "The box was torn.", "It came late."], True),
    ],
)
def test_a_first_row_of_data_is_not_taken_for_the_header(prefixflow, tiny_model, lines, has_header):
    Path("rows.csv").write_text("\n".join(lines))
    assert prefixflow("init", "rows.csv", "--model", tiny_model).status == 0
    assert (Job.from_file("job.yaml").columns is None) == has_header
    assert lines[has_header].split(",")[lines[-1][0].isdigit()] in prefixflow("plan", "job.yaml", "--show", 0).out


def test_an_unclear_label_column_is_left_to_the_user(init):
    init({"text": TEXTS, "region": list("nnss"), "team": list("abab")})
    assert list(Job.from_file("job.yaml").tasks) == ["short_summary"]
    assert all(f"#   expected: {name}" in Path("job.yaml").read_text() for name in ("region", "team"))


def test_labels_come_from_every_row(init):
    init({"text": TEXTS * 300, "topic": [1] * 1199 + [2]})
    assert Job.from_file("job.yaml").tasks["predicted_label"].labels == ["1", "2"]


def test_a_stray_blank_makes_no_second_label(init):
    init({"text": TEXTS, "label": ["spam", "spam ", " ham", "ham"]})
    assert Job.from_file("job.yaml").tasks["predicted_label"].labels == ["ham", "spam"]


def test_a_file_is_replaced_only_when_asked(init):
    Path("job.yaml").write_text("mine")
    status, _, err = init({"text": TEXTS})
    assert (status, Path("job.yaml").read_text()) == (2, "mine") and "--overwrite" in err
    assert init({"text": TEXTS}, "--overwrite").status == 0
    assert Job.from_file("job.yaml").document == "text"


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"n": [1.5]}, (), "no column holds text"),
        ({"text": TEXTS}, ("-o", "rows.parquet", "--overwrite"), "ends in .yaml"),
        ({"text": TEXTS}, ("-o", "rows.parquet/job.yaml"), "cannot write"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(init, columns, options, message):
    status, _, err = init(columns, *options)
    assert status == 2 and message in err
    assert not list(Path().glob("*job*"))


def test_credentials_stay_out_of_the_file(prefixflow, bucket):
    bucket.put("rows.jsonl", json.dumps({"text": TEXTS[0]}))
    assert prefixflow("init", bucket.url("rows.jsonl")).status == 0
    assert Job.from_file("job.yaml").input == f"s3://{bucket.name}/rows.jsonl"
