"""Whole jobs on a model with recurrent layers share as much as on any other, and answer as without sharing."""

import pytest

from prefixflow.pipeline import plan_job
from tests.families import RECURRENT
from tests.pipeline.tasks.fitting.texts import report
from tests.tiny import save_model

TASKS = {
    "kind": {"prompt": "Which?", "labels": ["a b", "a c", "d"], "scores": True},
    "terms": {"prompt": "Terms?", "schema": {"type": "array", "items": {"enum": ["x", "y"]}, "maxItems": 2}},
}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("hybrid"), model_type="lfm2", **RECURRENT["lfm2"])


@pytest.fixture
def rows():
    return [{"text": report(3, seed=seed % 5), "org": "ab"[seed % 2], "n": seed} for seed in range(12)]


def test_branch_points_reach_across_shards_and_tenants(make_job, run, hybrid, rows, monkeypatch):
    monkeypatch.setattr("prefixflow.pipeline.backends.engine.dispatcher.LOOKAHEAD", 1)
    tasks = TASKS | {"part": "Part {{ n }}?"}
    job = make_job(rows, model=hybrid, system="Read. " * 9, document="text", tenant="org", tasks=tasks, max_tokens=20)
    alone, shared = run(job, cache="off"), run(job, shard_rows=2, kv_memory="150KB")
    assert shared.ok and shared.ledger["text"].equals(alone.ledger["text"])
    assert shared.summary["computed_tokens"] <= 1.02 * plan_job(job, cache="prefix").computed_tokens


def test_follow_ups_start_from_the_state_behind_their_document(make_job, run, hybrid, rows):
    tasks = {"kind": TASKS["kind"], "why": "Why {{ kind }}?"}
    jobs = [make_job(rows[:5], document="text", tasks=tasks, **model) for model in ({"model": hybrid}, {})]
    shared, attention_only = map(run, jobs)
    assert shared.ledger["text"].equals(run(jobs[0], cache="off").ledger["text"])
    assert shared.summary["computed_tokens"] <= 1.02 * attention_only.summary["computed_tokens"]


def test_it_says_that_no_prefix_is_stored(make_job, run, hybrid, caplog):
    assert run(make_job({"prompt": ["Hi"]}, model=hybrid), cache="all").ok and "stores none" in caplog.text
