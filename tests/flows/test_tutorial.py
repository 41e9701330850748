"""The tutorial's own commands and lines, on a tiny model."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import duckdb
import polars as pl

from tests.cli.conftest import prefixflow  # noqa: F401

ROOT = Path(__file__).parents[2]


def test_the_tutorial(prefixflow, tiny_model, server, wait_for):  # noqa: F811
    tickets = pl.read_ndjson(ROOT / "sample_jobs/ticket_labels/tickets.jsonl").select(
        "ticket", "text", topic="known_topic"
    )
    pl.concat([tickets, tickets.with_columns(pl.col("ticket", "text") + "!")]).write_parquet("labelled.parquet")
    tickets.with_columns(pl.col("text") + "?").write_parquet("held_out.parquet")
    job, outputs = Path("job.yaml"), {}
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL):
        if kind == "yml":  # Lines to add.
            job.write_text(job.read_text() + block.replace("label: 4", "label: 1").replace("rows: 100", "rows: 30"))
        for line in re.findall(r"^prefixflow (.*)", block, re.MULTILINE):
            name, *rest = shlex.split(line)
            if name != "schedule":
                status, outputs[name], err = prefixflow(name, *rest, *["--model", tiny_model] * (name == "init"))
                assert status == 0, err
    assert "paired test" in outputs["diff"] and "30 nights" in outputs["report"]

    command = [sys.executable, "-m", "prefixflow.cli", name, *rest, "--name", "tutorial"]
    environment = os.environ | {"PREFECT_API_URL": server.url, "PREFECT_RUNNER_POLL_FREQUENCY": "1"}
    with Path("log").open("w") as log, subprocess.Popen(command, env=environment, stdout=log, stderr=log) as serving:
        try:
            wait_for(lambda: "Serving" in Path("log").read_text() or serving.poll() is not None)
            deployment = server.client.read_deployment_by_name("prefixflow-schedule/tutorial")
            night = server.client.create_flow_run_from_deployment(deployment.id)
            wait_for(lambda: server.client.read_flow_run(night.id).state.is_final())
        finally:
            serving.terminate()
    assert server.client.read_flow_run(night.id).state.is_completed(), Path("log").read_text()
    assert kind == "sql" and sum(rows for _, rows in duckdb.sql(block).fetchall()) == len(tickets)
