import io
import json
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import polars as pl
import pytest

from tests.postgres import execute

TABLE = 'a "table"; --'
QUOTED = '"a ""table""; --"'


@pytest.fixture(params=["parquet", "s3", "sqlite", "postgres"])
def target(request, tmp_path):
    """The job's `keys` for it, and a way to `read` it that shares no code with the product's."""

    def from_sqlite():
        with closing(sqlite3.connect(tmp_path / "db.sqlite")) as connection:
            connection.row_factory = sqlite3.Row
            found = list(map(dict, connection.execute(f"SELECT * FROM {QUOTED}")))
        return [
            row | {n: bool(v) for n, v in row.items() if n.endswith("_corrected") and v is not None} for row in found
        ]

    kind = request.param
    if kind == "parquet":
        keys, rows = {"to": str(tmp_path / "t.parquet")}, lambda: pl.read_parquet(tmp_path / "t.parquet").to_dicts()
    elif kind == "s3":
        bucket = request.getfixturevalue("bucket")
        keys, rows = (
            {"to": bucket.url("t.parquet")},
            lambda: pl.read_parquet(io.BytesIO(bucket.files()["t.parquet"])).to_dicts(),
        )
    elif kind == "sqlite":
        keys, rows = {"to": str(tmp_path / "db.sqlite"), "table": TABLE}, from_sqlite
    else:
        url, query = request.getfixturevalue("postgres"), f"SELECT row_to_json(t)::text FROM {QUOTED} t"
        keys, rows = {"to": url, "table": TABLE}, lambda: [json.loads(row) for (row,) in execute(url, query)]
    return SimpleNamespace(
        kind=kind,
        keys=keys,
        read=lambda: {row.pop("key"): row | {"answered_on": str(row["answered_on"])} for row in rows()},
    )
