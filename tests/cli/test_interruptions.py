"""Real processes, real signals."""

import json
import random
import shutil
import signal
import sys

import polars as pl
import pytest

from prefixflow.pipeline import run_job
from tests.cli import victim
from tests.pipeline.tasks.fitting.texts import report

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks after importing torch")

ANSWERS = ["row", "task", "stage", "chunk_start", "text", "prompt_tokens", "completion_tokens"]


@pytest.fixture(scope="module")
def job(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("job")
    texts = [report(24 if row % 4 == 0 else 2, seed=row) for row in range(12)]
    pl.DataFrame({"text": texts}).write_parquet(folder / "rows.parquet")
    tasks = {"gist": {"prompt": "Gist?", "max_tokens": 4}, "kind": {"prompt": "Kind?", "labels": ["lease", "loan"]}}
    keys = {"document": "text", "long_documents": "map_reduce", "note_tokens": 6, "tasks": tasks}
    (folder / "job.yaml").write_text(json.dumps({"model": str(tiny_model), "input": "rows.parquet", **keys}))
    return folder / "job.yaml"


@pytest.fixture(scope="module")
def undisturbed(job):
    return run_job(job, job.parent / "undisturbed", cache="prefix", kv_memory="4MB")


@pytest.fixture
def command(job, tmp_path):
    """Runs the job into a folder, and returns the exit status and what was printed."""

    def run(folder, *more, **faults):
        options = ["--no-prefect", "--cache", "prefix", "--kv-memory", "4MB", "--shard-rows", 2, "-o", folder]
        process = victim.start(tmp_path / "log", "run", job, *options, *more, **faults)
        process.join(120)
        return process.exitcode, (tmp_path / "log").read_text()

    return run


def assert_finishes_whole(job, folder, undisturbed):
    result = run_job(job, folder, cache="prefix", kv_memory="4MB")
    assert result.results.select("row", "gist", "kind").equals(undisturbed.results.select("row", "gist", "kind"))
    assert result.ledger.select(ANSWERS).equals(undisturbed.ledger.select(ANSWERS))
    assert result.summary["prompt_tokens"] == result.summary["computed_tokens"] + result.summary["cached_tokens"]
    assert result.summary["amortized_tokens"] == pytest.approx(result.summary["computed_tokens"])
    assert not list(folder.rglob(".sorting-*"))
    return result


def test_twenty_kills_at_random_moments_change_nothing(job, command, undisturbed, tmp_path):
    chance, kills, folders = random.Random(7), 0, [tmp_path / "out-0"]
    while kills < 20:
        moment = {"times": chance.randint(1, 110), "delay": chance.choice([0, chance.uniform(0, 0.03)])}
        status, printed = command(folders[-1], at=[str(folders[-1])], **moment)
        assert status in (0, -signal.SIGKILL), printed
        kills += status != 0
        if status == 0:
            folders.append(tmp_path / f"out-{len(folders)}")
    results = [assert_finishes_whole(job, folder, undisturbed) for folder in folders]
    assert any(result.summary["resumed_rows"] for result in results)


def test_ten_kills_of_a_replacing_run_each_leave_the_old_results_or_the_new(job, command, undisturbed, tmp_path):
    chance, seen = random.Random(0), set()
    for kill in range(10):
        folder = shutil.copytree(undisturbed.folder, tmp_path / f"out-{kill}")
        # The new results move in within a moment, so half of the kills aim at the files that do it.
        at, most = ([f"{folder}/.summary.json"], 6) if kill % 2 else ([str(folder)], 100)
        status, printed = command(folder, "--overwrite", "--limit", 1, at=at, times=chance.randint(1, most))
        assert status == -signal.SIGKILL, printed
        summary = json.loads((folder / "summary.json").read_text())
        results, ledger = (pl.read_parquet(folder / f"{name}.parquet") for name in ("results", "ledger"))
        manifest = json.loads((folder / "run.json").read_text())
        assert {*results["run_id"], *ledger["run_id"], manifest["run_id"]} == {summary["run_id"]}
        assert len(results) == ledger["row"].n_unique() == summary["rows"]
        seen.add(summary["rows"])
    assert seen == {12, 1}


@pytest.mark.parametrize(
    "at",
    [
        ["os.rename", "run.json"],
        ["os.rename", "round-0/.plan.json"],
        ["os.rename", "answers-00003"],
        ["open", "round-1/.settled"],
        ["os.rename", "summary.json"],
    ],
    ids=" ".join,
)
def test_kill_between_a_write_and_its_marker(job, command, undisturbed, tmp_path, at):
    assert command(tmp_path / "out", at=at)[0] == -signal.SIGKILL
    assert_finishes_whole(job, tmp_path / "out", undisturbed)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_signal_keeps_finished_work_and_says_how_to_resume(job, command, undisturbed, tmp_path, stop):
    status, printed = command(tmp_path / "out", at=["os.rename", "answers-"], times=5, send=stop)
    assert status == 128 + stop
    assert "same command again to resume" in printed and "Traceback" not in printed
    plan = tmp_path / "out/work/round-0/plan.json"
    stored = {path: path.stat().st_mtime_ns for path in [plan, *plan.parent.glob("answers-*")]}
    assert_finishes_whole(job, tmp_path / "out", undisturbed)
    assert len(stored) == 5 and stored == {path: path.stat().st_mtime_ns for path in stored}


@pytest.mark.parametrize("largest_file", [1000, 6000])
def test_disk_without_room_is_an_error_and_the_rerun_finishes(job, command, undisturbed, tmp_path, largest_file):
    status, printed = command(tmp_path / "out", largest_file=largest_file)
    assert status == 1
    assert f"cannot write to {tmp_path / 'out'}" in printed and "Traceback" not in printed
    assert_finishes_whole(job, tmp_path / "out", undisturbed)


def test_live_run_keeps_others_out_and_a_dead_one_does_not(job, command, undisturbed, tmp_path, prefixflow):
    options = ["run", job, "--no-prefect", "--cache", "prefix", "-o", tmp_path / "out"]
    first = victim.start(tmp_path / "first", *options, at=["os.rename", "plan.json"], send=signal.SIGSTOP)
    try:
        while first.is_alive() and not (tmp_path / "out/work/round-0/.plan.json.partial").exists():
            first.join(0.05)
        status, _, printed = prefixflow(*options)
        assert status == 2 and "another run is writing" in printed
    finally:
        first.kill()
        first.join()
    assert_finishes_whole(job, tmp_path / "out", undisturbed)
