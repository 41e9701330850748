"""Whole runs on the tiny model, with the default embedder and verifier."""

import sqlite3
from contextlib import closing

import pytest

from prefixflow.pipeline import Job
from prefixflow.pipeline.caches.semantic import store
from prefixflow.pipeline.caches.semantic.index import VectorIndex
from prefixflow.pipeline.commands.cache import cache_stats, clear_cache
from prefixflow.pipeline.errors import JobError

QUESTION, REWORDED = "How do I reset my password?", "How can I reset my password?"
OTHER = "Where is my parcel?"


@pytest.fixture
def ask(make_job, run, tmp_path):
    """The ledger of a run on these texts or rows."""

    def ask(*rows, prompt="{{ text }}", options=None, **keys):
        table = [{"text": row} if isinstance(row, str) else row for row in rows]
        job = make_job(table, **{"tasks": {"reply": {"prompt": prompt}}, "semantic_cache": True} | keys)
        return run(job, cache="all", cache_dir=tmp_path / "cache", **options or {}).ledger

    return ask


@pytest.fixture
def sql(tmp_path):
    def execute(statement):
        with closing(sqlite3.connect(tmp_path / "cache" / "cache.sqlite")) as connection, connection:
            return connection.execute(statement).fetchall()

    return execute


def hits(ledger):
    return [cache == "semantic" for cache in ledger["cache"]]


def test_a_reworded_row_takes_an_earlier_answer_and_loads_no_weights(ask, meter):
    first = ask(OTHER, QUESTION)
    [hit] = ask(REWORDED).to_dicts()
    assert (hit["cache"], hit["text"], meter.engines) == ("semantic", first["text"][1], 1)
    assert (hit["matched_run_id"], hit["matched_row"]) == (first["run_id"][0], 1)
    assert 0.9 < hit["similarity"] < 1
    assert (hit["skipped_tokens"], hit["computed_tokens"]) == (hit["prompt_tokens"], 0)


def test_within_a_run_a_row_waits_for_one_like_it(ask):
    raised, lowered = (f"Please {verb} the daily limit on my debit card" for verb in ("raise", "lower"))
    ledger = ask(QUESTION, REWORDED, QUESTION, raised, lowered)
    assert ledger["row"].to_list() == [0, 1, 2, 3, 4]
    assert ledger["cache"][1:3].to_list() == ["semantic", "duplicate"]
    assert ledger["matched_row"].to_list() == [None, 0, 0, None, None]
    assert ledger["computed_tokens"][4] > 0


def test_retrying_failed_rows_keeps_those_that_waited(ask, tmp_path):
    rows, folder = (QUESTION, REWORDED, {"text": None}), {"output": tmp_path / "again"}
    first = ask(*rows, options=folder)
    assert ask(*rows, options=folder | {"retry_failed": True})["text"].equals(first["text"])


def test_a_semantic_hit_feeds_neither_the_exact_cache_nor_another_hit(ask):
    near, far = "My card has not arrived yet.", "My card still hasn't arrived."
    beyond = "My new card still hasn't arrived."
    ask(near)
    assert hits(ask(far)) == hits(ask(far)) == [True]
    assert hits(ask(beyond)) == [False]
    assert hits(ask(far, beyond, prompt="Say: {{ text }}")) == [False, True]


def test_a_long_instruction_does_not_make_unrelated_rows_alike(ask):
    prompt = "Read the message from a customer of our shop, and write a short and friendly reply. " * 3 + "{{ text }}"
    assert hits(ask(QUESTION, OTHER, REWORDED, prompt=prompt)) == [False, False, True]


def test_nothing_is_matched_across_tenants_tasks_or_limits(ask):
    ask({"text": QUESTION, "firm": "a"}, tenant="firm")
    ours, theirs = ({"text": REWORDED, "firm": firm} for firm in "ab")
    assert hits(ask(ours, theirs, tenant="firm")) == [True, False]
    assert hits(ask(ours, tenant="firm", system="Be brief.")) == [False]
    assert hits(ask(ours, tenant="firm", max_tokens=2)) == [False]


def test_sampled_and_sensitive_rows_are_left_out(ask, sql):
    assert hits(ask(QUESTION, REWORDED, temperature=1.0)) == [False, False]
    assert hits(ask(QUESTION, REWORDED, sensitive=["password"])) == [False, False]
    assert sql("SELECT * FROM neighbors") == []


def test_answers_from_before_the_semantic_cache_join_it_when_they_are_used(ask):
    ask(QUESTION, semantic_cache=False)
    assert ask(QUESTION, REWORDED)["cache"].to_list() == ["exact", "semantic"]


def test_the_graph_is_kept_mended_and_cleared_with_its_tenant(ask, sql, monkeypatch, tmp_path):
    monkeypatch.setattr(store, "_CHANGES_TO_SAVE", 1)
    added, add = [], VectorIndex.add
    monkeypatch.setattr(VectorIndex, "add", lambda self, *both: (added.extend(both[0]), add(self, *both)))

    def rows_added_for_a_hit():
        added.clear()
        assert hits(ask({"text": REWORDED, "firm": "a"}, tenant="firm")) == [True]
        return len(added)

    ask(*({"text": text, "firm": "a"} for text in (OTHER, QUESTION)), tenant="firm")
    assert [rows_added_for_a_hit(), rows_added_for_a_hit()] == [2, 0]
    sql("UPDATE graphs SET data = substr(data, 1, 900)")
    assert rows_added_for_a_hit() == 2
    sql("DELETE FROM results WHERE row = 0")
    assert [rows_added_for_a_hit(), rows_added_for_a_hit()] == [0, 0]
    clear_cache(str(tmp_path / "cache"), "a", None)
    assert sql("SELECT * FROM graphs") == cache_stats(str(tmp_path / "cache"))["contents"] == []


def test_a_damaged_cache_costs_only_the_hits(ask, tmp_path, caplog):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "cache.sqlite").write_bytes(b"not a database" * 100)
    ledger = ask(QUESTION, REWORDED)
    assert (hits(ledger), ledger["error"].null_count()) == ([False, False], 2)
    assert "cannot be read" in caplog.text


@pytest.mark.parametrize(("max_doubt", "is_hit"), [(1, True), (1e-9, False)])
def test_the_jobs_own_model_can_verify(ask, max_doubt, is_hit):
    settings = {"verifier": "model", "max_doubt": max_doubt}
    assert hits(ask(QUESTION, REWORDED, semantic_cache=settings)) == [False, is_hit]


def test_a_request_table_is_refused():
    with pytest.raises(JobError, match="'semantic_cache' needs 'tasks'"):
        Job(input="requests.jsonl", semantic_cache=True)
