import datetime
import sqlite3
from contextlib import closing

import polars as pl
import pytest

from prefixflow.pipeline import JobError, plan_job
from prefixflow.pipeline.commands.init import write_starter
from prefixflow.pipeline.job.options import Options
from tests.postgres import PASSWORD, execute

ROWS = [(1, "Parcel 'late'", 1.5, datetime.date(2026, 3, 1)), (2, "Größe", None, datetime.date(2026, 3, 2))]
ROWS += [(3, None, 3.0, None)]
KEYS = {"id": "id", "keep": ["weight", "day"], "tasks": {"a": "{{ text }} {{ weight | default('') }}"}}
CREATE = """CREATE TABLE tickets (id bigint, text text, weight float8, day date)"""
INSERT = """INSERT INTO tickets VALUES (1, 'Parcel ''late''', 1.5, '2026-03-01'), (2, 'Größe', NULL, '2026-03-02'),
    (3, NULL, 3.0, NULL)"""


def comparable(result):
    return result.results.drop("run_id").with_columns(pl.col("day").cast(pl.String))


@pytest.fixture
def in_parquet(run, make_job, tmp_path):
    pl.DataFrame(ROWS, ["id", "text", "weight", "day"], orient="row").write_parquet(tmp_path / "rows.parquet")
    return run(make_job(tmp_path / "rows.parquet", **KEYS))


def test_postgresql_gives_what_parquet_gives_and_its_password_is_nowhere(run, make_job, postgres, in_parquet):
    execute(postgres, CREATE, INSERT)
    job = make_job(postgres, query="SELECT * FROM tickets ORDER BY id -- all of them", **KEYS)
    result = run(job)
    assert result.results.drop("run_id").equals(in_parquet.results.drop("run_id"))
    assert not any(PASSWORD.encode() in file.read_bytes() for file in result.folder.rglob("*") if file.is_file())
    assert PASSWORD not in repr(job)
    execute(postgres, "UPDATE tickets SET text = 'Edited' WHERE id = 1")
    with pytest.raises(JobError, match="what changed: the input"):
        run(job, result.folder)

    query = "SELECT 12.50 AS price, '{\"a\": 1}'::jsonb AS tags FROM tickets WHERE day = '{{ date }}';"
    typed = make_job(postgres, query=query, tasks={"a": "{{ price }} {{ price > 9 }} {{ tags.a }}"})
    assert "12.50 True 1" in plan_job(typed, date="2026-03-02", show=0).prompts[0]["text"].replace("true", "True")
    for url, query, cause in [
        (postgres, None, "needs a 'query'"),
        (postgres, "SELECT * FROM missing", 'relation "missing" does not exist'),
        (postgres, "DELETE FROM tickets RETURNING *", "read-only"),
        (postgres, "SELECT '10.0.0.1'::inet AS host", "select it as host::text"),
        (postgres.replace(PASSWORD, f"x@{PASSWORD}/y"), "SELECT 1", "password authentication failed"),
        (postgres.replace(f":{PASSWORD}", "") + f"?password=x{PASSWORD}", "SELECT 1", "authentication failed"),
    ]:
        with pytest.raises(JobError, match=cause) as raised:
            plan_job(make_job(url, query=query, **KEYS))
        assert PASSWORD not in str(raised.value)


def test_sqlite_gives_the_same_and_is_never_written(run, make_job, tmp_path, in_parquet):
    with closing(sqlite3.connect(file := tmp_path / "my #1.db")) as connection:
        connection.executescript(f"{CREATE}; {INSERT}")
    job = make_job(file, query="SELECT * FROM tickets", **KEYS)
    assert comparable(run(job)).equals(comparable(in_parquet))
    assert plan_job(job, input=tmp_path / "rows.parquet").rows == 3
    assert plan_job(make_job(file, query="SELECT * FROM tickets WHERE 0", **KEYS)).rows == 0
    for input, query, cause in [
        (file, "DELETE FROM tickets RETURNING *", "readonly"),
        (file, None, "give the job a 'query'"),
        (tmp_path / "missing.db", "SELECT 1", "is no file"),
        (tmp_path / "rows.parquet", "SELECT * FROM tickets", "not a database"),
    ]:
        with pytest.raises(JobError, match=cause):
            plan_job(make_job(input, query=query, **KEYS))


def test_init_keeps_the_user_and_leaves_the_password_to_the_environment(postgres, tmp_path, monkeypatch, tiny_model):
    execute(postgres, CREATE, INSERT)
    write_starter(postgres, tmp_path / "job.yaml", Options(query="SELECT * FROM tickets", model=str(tiny_model)))
    assert PASSWORD not in (tmp_path / "job.yaml").read_text()
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    assert plan_job(tmp_path / "job.yaml").rows == 3
