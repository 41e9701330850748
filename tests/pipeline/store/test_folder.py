from itertools import islice

import polars as pl
import pytest

from prefixflow.pipeline import JobError
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.run.steps import open_run
from tests.pipeline.oracle import nested_prompts
from tests.tiny import save_model

DAMAGE = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut off": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
}


@pytest.fixture
def job(make_job):
    return make_job({"prompt": nested_prompts()})


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


def stop_after(shards, job, folder):
    with open_run(job, Options.of(output=folder, shard_rows=3, cache="prefix", kv_memory="4MB")) as run:
        for step in islice(run.shards(), shards):
            run.answer(*step)
    for path in sorted(folder.glob("work/round-0/answers-*"))[shards:]:
        path.unlink()


def assert_whole(result, expected):
    columns = ["row", "output", "prompt_tokens", "completion_tokens"]
    assert result.results.select(columns).equals(expected.results.select(columns))
    assert result.summary["amortized_tokens"] == pytest.approx(result.summary["computed_tokens"])


def test_resuming_runs_only_the_shards_that_are_not_stored(job, folder, run, meter):
    stop_after(2, job, folder)
    stored = pl.read_parquet(folder / "work/round-0/answers-*.parquet")
    meter.tokens = 0
    result = run(job, folder)
    assert result.summary["resumed_rows"] == 6
    assert (
        result.summary["forward_tokens"] == meter.tokens + (stored["computed_tokens"] + stored["decode_tokens"]).sum()
    )
    assert_whole(result, run(job))


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    ("name", "kept_rows"),
    [
        ("round-0/answers-00000.parquet", 3),
        ("input.arrows", 6),
        ("round-0/requests-00003.parquet", 6),
        ("round-0/plan.json", 6),
        ("round-0/settled.parquet", 6),
        ("round-0/traffic.parquet", 6),
    ],
)
def test_damaged_piece_of_work_is_redone(job, folder, run, name, kept_rows, damage):
    stop_after(2, job, folder)
    DAMAGE[damage](folder / "work" / name)
    result = run(job, folder)
    assert result.summary["resumed_rows"] == kept_rows
    assert_whole(result, run(job))


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["results.parquet", "ledger.parquet", "summary.json"])
def test_damaged_output_is_rebuilt_without_the_model(job, folder, run, meter, name, damage):
    first = run(job, folder)
    results, ledger = first.results, first.ledger
    DAMAGE[damage](folder / name)
    again = run(job, folder)
    assert again.results.equals(results)
    assert again.ledger.equals(ledger)
    assert (meter.engines, again.already_finished) == (1, False)


def test_finished_run_is_returned_whatever_the_shard_size_and_memory(job, folder, run, meter):
    first = run(job, folder)
    again = run(job, folder, shard_rows=2, kv_memory="1MB")
    assert (again.summary, again.already_finished, meter.engines) == (first.summary, True, 1)


def test_any_change_is_refused_by_name_until_overwritten(make_job, folder, run, tmp_path):
    model, facts = save_model(tmp_path / "model"), tmp_path / "facts.txt"
    facts.write_text("One.")
    keys = {"input": [{"text": "a"}], "model": model, "context": facts, "tasks": {"a": "{{ text }}"}}
    first = run(make_job(**keys), folder)

    def refused(name, changes, **options):
        with pytest.raises(JobError, match=f"what changed: {name}\\."):
            run(make_job(**keys | changes), folder, **options)

    refused("the job's 'tasks'", {"tasks": {"a": "{{ text }}?"}})
    refused("the job's 'temperature'", {"temperature": 0.5})
    refused("the input", {"input": [{"text": "b"}]})
    for option, value in {"cache": "off", "dtype": "bfloat16", "limit": 0, "max_tokens": 1, "raw": True}.items():
        refused("--" + option.replace("_", "-"), {}, **{option: value})
    facts.write_text("Two.")
    refused("a file that the job names", {})
    facts.write_text("One.")
    save_model(model, seed=1)
    refused("the model", {})

    (folder / "notes.txt").write_text("mine")
    second = run(make_job(**keys | {"tasks": {"b": "Who?"}}), folder, overwrite=True)
    assert second.summary["run_id"] != first.summary["run_id"]
    assert second.ledger["task"].to_list() == ["b"]
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["notes.txt", "run.json", "results.parquet", "work"])
def test_folder_that_is_not_a_run_is_left_alone(job, folder, run, name):
    folder.mkdir()
    (folder / name).write_text("{}")
    for output in (folder, folder / name):
        with pytest.raises(JobError, match="not a run folder"):
            run(job, output, overwrite=True)
    assert [(path.name, path.read_text()) for path in folder.iterdir()] == [(name, "{}")]


def test_output_never_replaces_the_input(job, make_job, folder, run):
    path = run(job, folder).results_path
    with pytest.raises(JobError, match="holds the input"):
        run(make_job(path, tasks={"again": "{{ output }}"}), folder, overwrite=True)


def test_second_live_run_is_refused(job, folder, run):
    with (
        open_run(job, Options.of(output=folder, cache="prefix")),
        pytest.raises(JobError, match="another run is writing"),
    ):
        run(job, folder, overwrite=True)
    assert run(job, folder).ok
