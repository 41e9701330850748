import json
import random
import subprocess
import sys
from pathlib import Path

import polars as pl

from prefixflow.pipeline import Job, run_job
from tests.trials import trials


def test_a_kill_leaves_the_old_table_or_the_new_and_the_same_command_finishes(target, tmp_path):
    """Every answer is a correction, so no model or server is needed."""

    def order(version):
        job = {
            "model": "none",
            "server": "http://127.0.0.1:9/v1",
            "id": "key",
            "tasks": {"a": "{{ key }}"},
            "publish": target.keys,
        }
        job |= dict.fromkeys(("input", "corrections"), str(tmp_path / f"{version}.parquet"))
        return {"job": job, "options": {"output": str(tmp_path / f"run-{version}"), "date": "2030-01-01"}}

    def die(version, after):
        print(json.dumps(order(version) | {"after": after}), file=victim.stdin, flush=True)
        return victim.stdout.readline().strip()

    rng, tables, kills = random.Random(0), [], 0
    for version in (0, 1):
        pl.DataFrame({"key": range(100 * version, 300 + 100 * version), "a": str(version)}).write_parquet(
            tmp_path / f"{version}.parquet"
        )
        run_job(Job(**order(version)["job"]), **order(version)["options"])
        tables.append(target.read())
    command = [sys.executable, Path(__file__).with_name("victim.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as victim:
        seconds, version = float(die(0, 0)), 1
        while kills < trials(4, 20):
            before = target.read()
            if survived := die(version, rng.uniform(0.3, 1.05) * seconds):
                seconds = float(survived)
            kills += not survived
            assert target.read() in (before, tables[version])
            assert run_job(Job(**order(version)["job"]), **order(version)["options"]).summary["publish"]["published"]
            assert target.read() == tables[version]
            version = 1 - version
        victim.stdin.close()
