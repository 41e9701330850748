import polars as pl
import pytest

from prefixflow.pipeline.store.rounds import Round
from tests.pipeline.tasks.fitting.texts import report

ANSWERS = ["row", "task", "text", "prompt_tokens", "completion_tokens"]
TASKS = {"gist": "Gist?", "why": "Why {{ gist }}?"}


@pytest.fixture
def job(make_job):
    return make_job([{"text": report(2, seed=row)} for row in range(12)], document="text", tasks=TASKS)


@pytest.fixture
def stopped(job, run, monkeypatch):
    """Runs the job, which is one shard, until so many parts of it are stored."""
    monkeypatch.setattr("prefixflow.pipeline.run.answering.SAVE_SECONDS", 0)
    monkeypatch.setattr("prefixflow.pipeline.run.answering._SLOW_SAVE_SECONDS", 0)
    monkeypatch.setattr("prefixflow.pipeline.backends.engine.worker._REPORT_SECONDS", 0)
    store_part = Round.store_part

    def stop(output, parts, **options):
        stored = []

        def store_or_stop(self, shard, entries, stats):
            if len(stored) == parts:
                raise KeyboardInterrupt
            store_part(self, shard, entries, stats)
            stored.append(entries)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Round, "store_part", store_or_stop)
            run(job, output, kv_memory="30KB", **options)
        return [entry for part in stored for entry in part]

    return stop


def assert_whole(result, expected):
    assert result.ledger.select(ANSWERS).equals(expected.ledger.select(ANSWERS))
    assert result.summary["amortized_tokens"] == pytest.approx(result.summary["computed_tokens"])
    assert result.summary["prompt_tokens"] == result.summary["computed_tokens"] + result.summary["cached_tokens"]


@pytest.mark.parametrize("lost", [None, "plan.json", "part-00000-00001.parquet"])
def test_answers_and_follow_ups_of_an_unfinished_shard_are_not_computed_again(job, run, stopped, meter, tmp_path, lost):
    work = tmp_path / "out/work/round-0"
    kept = [*stopped(tmp_path / "out", 3), *stopped(tmp_path / "out", 1)]
    assert {entry.task for entry in kept} == set(TASKS) and not list(work.glob("answers-*"))
    if lost:
        (work / lost).write_bytes(b"")
    meter.tokens = 0
    result = run(job, tmp_path / "out")
    paid_before = result.summary["forward_tokens"] - meter.tokens
    all_kept = sum(entry.computed_tokens + entry.decode_tokens for entry in kept)
    assert 0 < paid_before < all_kept if lost else paid_before == all_kept
    assert_whole(result, run(job))
    assert not list(work.glob("part-*"))


def test_a_shard_that_lacks_only_follow_ups_is_finished(job, run, tmp_path):
    def keep_as_part(self, shard, entries, stats):
        self.store_part(shard, [entry for entry in entries if not entry.is_follow_up], stats)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Round, "store", keep_as_part)
        run(job, tmp_path / "out")
    assert_whole(run(job, tmp_path / "out"), run(job))


def test_parts_reach_an_object_store_and_the_cache(job, run, stopped, bucket):
    kept = stopped(bucket.url("run"), 2, cache="all")
    parts = [pl.read_parquet(body) for key, body in bucket.files().items() if "part-" in key]
    assert sum(map(len, parts)) == len(kept)
    assert (run(job, cache="all").ledger["cache"] == "exact").sum() == len(kept)
