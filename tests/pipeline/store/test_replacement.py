"""A kill is a copy of the folder, or of the bucket, taken between two of the run's file operations."""

import io
import json
import os
import random
import shutil

import polars as pl
import pytest

from prefixflow.engine import Engine, EngineError
from prefixflow.pipeline import JobError
from prefixflow.pipeline.urls import Url
from tests.pipeline.tasks.fitting.texts import report

ROWS = {"prompt": ["One.", "Two.", report(18)]}
"""The last one fails for want of KV memory in the first run."""
WAYS = {"overwrite": {"overwrite": True, "max_tokens": 2}, "retry": {"retry_failed": True}}


@pytest.fixture
def job(make_job):
    return make_job(ROWS)


def failed_rows(read):
    """Of the run whose files `read` gives, which must agree."""
    summary = json.loads(read("summary.json"))
    for name in ("results.parquet", "ledger.parquet"):
        table = pl.read_parquet(io.BytesIO(read(name)))
        assert table["run_id"].to_list() == [summary["run_id"]] * 3
        assert (table["status"] == "error").sum() == summary["failed_rows"]
    return summary["failed_rows"]


def after_each(monkeypatch, owner, names, look):
    """Calls `look` after each call of these functions, but its own."""
    busy = []

    def watched(function):
        def call(*arguments, **options):
            function(*arguments, **options)
            if not busy:
                busy.append(True)
                look()
                busy.clear()

        return call

    for name in names:
        monkeypatch.setattr(owner, name, watched(getattr(owner, name)))


@pytest.mark.parametrize("way", WAYS)
def test_a_folder_has_the_old_results_or_the_new_at_every_moment(job, run, tmp_path, way):
    folder, copies = tmp_path / "out", []
    run(job, folder, kv_memory="64KB", export="csv")

    def copy():
        copies.append(shutil.copytree(folder, tmp_path / f"killed-{len(copies)}", symlinks=True))

    with pytest.MonkeyPatch.context() as patch:
        after_each(patch, os, ["replace", "rename", "unlink", "link", "symlink"], copy)
        run(job, folder, **WAYS[way])
    seen = [failed_rows(lambda name, copy=copy: (copy / name).read_bytes()) for copy in copies]
    assert seen == sorted(seen, reverse=True) and set(seen) == {0, 1}

    turn, names = seen.index(0), {path.name for path in folder.iterdir()}
    assert {".next", "results.csv"}.isdisjoint(names)
    for copy in [random.Random(0).choice(copies), copies[turn - 1], copies[turn]]:
        run(job, copy, **WAYS[way])
        assert failed_rows(lambda name, copy=copy: (copy / name).read_bytes()) == 0
        assert {path.name for path in copy.iterdir()} == names
        assert not any(path.is_symlink() for path in copy.iterdir())


def test_a_bucket_has_the_old_results_or_the_new_at_every_moment(job, run, bucket):
    run(job, bucket.url("run"), kv_memory="64KB")
    files, copies = {key.removeprefix("run/"): body for key, body in bucket.files().items()}, []
    upload, delete = Url.upload, Url.delete

    def note(url, content):
        files[url.location.partition("/run/")[2]] = content
        copies.append({name: body for name, body in files.items() if body is not None})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Url, "upload", lambda url, source: (upload(url, source), note(url, source.read_bytes())))
        patch.setattr(Url, "delete", lambda url: (delete(url), note(url, None)))
        run(job, bucket.url("run"), **WAYS["overwrite"])
    # A store cannot change several keys at once. While the top has no summary, the new run is whole below it.
    between = [copy for copy in copies if "summary.json" not in copy]
    assert {failed_rows(lambda name, copy=copy: copy[f".next/{name}"]) for copy in between} == {0}
    seen = [failed_rows(copy.get) for copy in copies if "summary.json" in copy]
    assert seen == sorted(seen, reverse=True) and set(seen) == {0, 1} and len(between) <= 5

    for name, body in between[1].items():
        bucket.put(f"killed/{name}", body)
    result = run(job, bucket.url("killed"), max_tokens=2)
    assert result.already_finished and failed_rows(lambda name: (result.folder / name).read_bytes()) == 0
    assert not [key for key in bucket.files() if ".next" in key]


@pytest.mark.parametrize("way", WAYS)
def test_a_model_that_does_not_load_leaves_the_old_run_and_a_plain_command_resumes(job, run, tmp_path, way):
    def refuse(*_, **__):
        raise EngineError("the weights are cut off")

    folder = run(job, kv_memory="64KB", export="csv").folder
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with pytest.raises(JobError, match="no folder"):
        run(job, folder, **WAYS[way], model="./misspelled")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(JobError, match="cut off"):
        patch.setattr(Engine, "__init__", refuse)
        run(job, folder, **WAYS[way])
    assert before == {path: path.read_bytes() for path in before}
    assert run(job, folder, max_tokens=WAYS[way].get("max_tokens")).summary["failed_rows"] == 0


def test_a_disk_without_links_is_no_obstacle(job, run, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    folder = run(job, kv_memory="64KB").folder
    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(os, "symlink", refuse)
    assert run(job, folder, retry_failed=True).summary["resumed_rows"] == 2
    assert failed_rows(lambda name: (folder / name).read_bytes()) == 0
