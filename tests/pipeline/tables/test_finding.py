import gc
import json

import pytest

from prefixflow.pipeline import JobError
from prefixflow.pipeline.tables.table import Table
from prefixflow.pipeline.urls import Url

KEYS = [
    "a 1.jsonl",
    "b%20.jsonl",
    "day=2/c.jsonl",
    "_tmp/d.jsonl",
    "run/run.json",
    "run/work/round-0/e.jsonl",
    "README.txt",
]


@pytest.fixture
def filled(bucket):
    for key in KEYS:
        bucket.put(f"in/{key}", json.dumps({"key": key}))
    return bucket


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("in/a 1.jsonl", KEYS[:1]),
        ("in/", KEYS[:3]),
        ("in/*.jsonl", KEYS[:2]),
        ("in/day=?/*", KEYS[2:3]),
        ("**/c.jsonl", KEYS[2:3]),
    ],
)
def test_a_url_names_a_file_a_folder_or_a_glob_and_only_those_are_downloaded(filled, tmp_path, monkeypatch, name, keys):
    fetched, download = [], Url.download
    monkeypatch.setattr(Url, "download", lambda url, target: (fetched.append(url), download(url, target)))
    table = Table(filled.url(name), tmp_path)
    assert [key for batch in table.batches(["key"]) for key in batch["key"].to_pylist()] == keys
    assert list(map(str, table.paths)) == list(map(str, fetched)) == [f"s3://{filled.name}/in/{key}" for key in keys]

    copies = list(table.origins)
    del table
    gc.collect()
    assert not any(copy.exists() for copy in copies)


@pytest.mark.parametrize(
    ("name", "fault"),
    [("in/none.jsonl", "does not exist"), ("in/README.txt", "known endings"), ("in/bad.parquet", "cannot read")],
)
def test_a_fault_names_the_url(filled, tmp_path, name, fault):
    filled.put("in/bad.parquet", "not Parquet")
    with pytest.raises(JobError, match=fault) as refusal:
        Table(filled.url(name), tmp_path)
    assert f"s3://{filled.name}/{name}" in str(refusal.value) and "dummy" not in str(refusal.value)


def test_an_unknown_scheme_is_refused_without_its_credentials(tmp_path):
    with pytest.raises(JobError, match="cannot use s4://bucket/in") as refusal:
        Table("s4://id:hid/den@bucket/in", tmp_path)
    assert "hid" not in str(refusal.value)
