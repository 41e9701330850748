import logging
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from prefixflow.pipeline import JobError, RunError
from prefixflow.pipeline.caches import database as databases
from prefixflow.pipeline.caches.database import CacheSettings, Database
from prefixflow.pipeline.caches.results import ResultStore
from prefixflow.pipeline.caches.upkeep import make_room
from prefixflow.pipeline.commands.cache import cache_stats, clear_cache, prune_cache
from prefixflow.pipeline.records import Answer


@pytest.fixture
def store(cache_dir):
    def open_store(model="m", ttl=None):
        return ResultStore(Database(cache_dir), CacheSettings(cache_dir, 10**9, ttl), model)

    return open_store


def answers(name, count, **fields):
    return [
        Answer(order=n, row=n, task="t", key=f"{name}{n}".encode(), text=name * 200, **fields) for n in range(count)
    ]


def found(store, entries):
    return len(store.find([entry.key for entry in entries]))


def test_least_recently_used_go_first(store, cache_dir):
    results, (old, middle, new) = store(), (answers(name, 300) for name in ("old", "mid", "new"))
    for entries in (old, middle, new):
        results.add(entries, "run")
    for [answer] in results.find([entry.key for entry in old]).values():
        results.use(answer)
    results.flush()
    limit = int(0.8 * cache_stats(str(cache_dir))["bytes"])
    make_room(Database(cache_dir), limit)
    assert (found(results, old), found(results, new)) == (300, 300) and found(results, middle) < 150
    assert sum(path.stat().st_size for path in cache_dir.iterdir() if "shm" not in path.name) <= limit


def test_run_keeps_the_cache_within_its_size(notes, cached, cache_dir):
    cached(notes([f"Invoice {number}" for number in range(600)]), cache_size="100KB")
    stats = cache_stats(str(cache_dir))
    assert stats["bytes"] <= 100_000 and 0 < stats["contents"][0]["entries"] < 600


def test_clear_removes_one_tenant_or_model_without_a_trace(store, cache_dir, stored_bytes):
    store().add(answers("acme", 3, tenant="a") + answers("bolt", 2, tenant="b"), "run")
    store("other").add(answers("crux", 4), "run")
    assert b"acmeacme" in stored_bytes()
    assert clear_cache(str(cache_dir), "a", None) == 3 and b"acmeacme" not in stored_bytes()
    assert clear_cache(str(cache_dir), None, "other") == 4
    [left] = cache_stats(str(cache_dir))["contents"]
    assert (left["layer"], left["tenant"], left["entries"]) == ("exact", "b", 2)
    assert clear_cache(str(cache_dir), None, None) == 2


def test_clear_removes_a_prefix_file_that_a_killed_run_left(store, cache_dir, stored_bytes):
    store().add(answers("acme", 1), "run")
    (cache_dir / "prefixes").mkdir()
    (cache_dir / "prefixes" / f"{'5e' * 16}.safetensors").write_bytes(b"private")
    assert clear_cache(str(cache_dir), None, None) == 1 and b"private" not in stored_bytes()


@pytest.mark.parametrize("is_damaged", [False, True])
def test_users_own_files_in_the_cache_folder_stay(store, cache_dir, is_damaged):
    (own := cache_dir / "prefixes" / "tuned.safetensors").parent.mkdir(parents=True)
    own.write_bytes(b"weights")
    (stray := own.with_stem("5e" * 16)).write_bytes(b"KV")
    (cache_dir / "cache.sqlite").write_bytes(b"junk" * 5000 * is_damaged)
    clear_cache(str(cache_dir), None, None)
    assert own.exists() and not stray.exists()


def test_prune_needs_a_unit_and_takes_zero_at_its_word(store, cache_dir):
    store().add(answers("kept", 2), "run")
    with pytest.raises(JobError, match="30 needs a unit"):
        prune_cache(str(cache_dir), None, "30")
    assert prune_cache(str(cache_dir), None, "0d") == 2


def test_prune_removes_the_expired_and_the_unused(store, cache_dir, monkeypatch):
    store(ttl=60).add(answers("brief", 2), "run")
    store().add(answers("lasting", 3), "run")
    later = time.time() + 3600
    monkeypatch.setattr(time, "time", lambda: later)
    assert [prune_cache(str(cache_dir), None, unused) for unused in (None, "2h", "30m")] == [2, 0, 3]


def test_several_runs_write_to_a_new_cache_at_once(store, caplog):
    def write(name):
        own = store()
        for number in range(20):
            own.add(answers(f"{name}{number}-", 10), "run")

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, "abcd"))
    assert found(store(), [e for name in "abcd" for n in range(20) for e in answers(f"{name}{n}-", 10)]) == 800
    assert not caplog.records


def _limited(pragma):
    prepare = databases._prepare
    return lambda connection: (prepare(connection), connection.execute(pragma))


@pytest.mark.parametrize("fault", ["damaged", "newer", "not a folder", "full", "read-only"])
def test_faulty_cache_costs_a_warning_and_never_the_run(notes, cached, run, cache_dir, caplog, monkeypatch, fault):
    job = notes([f"Invoice {number}" for number in range(100)], system="Read the note, and say what it is. " * 3)
    if fault == "not a folder":
        cache_dir.write_text("")
    else:
        cached(notes(["Invoice 0"], system=job.system))
    if fault == "damaged":
        (cache_dir / "cache.sqlite").write_bytes(b"junk" * 5000)
    elif fault == "newer":
        with closing(sqlite3.connect(cache_dir / "cache.sqlite")) as connection:
            connection.execute("PRAGMA user_version = 99")
    elif fault in ("full", "read-only"):
        pragma = "PRAGMA max_page_count = 1" if fault == "full" else "PRAGMA query_only = ON"
        monkeypatch.setattr(databases, "_prepare", _limited(pragma))
    result = cached(job, shard_rows=40)
    assert result.results["gist"].equals(run(job).results["gist"])
    assert (result.results["cache"][0] == "exact") == (fault in ("full", "read-only"))
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert len(warnings) == 1 and f"The cache in {cache_dir}" in warnings[0]


def test_clear_replaces_a_damaged_cache(store, cache_dir):
    cache_dir.mkdir()
    (cache_dir / "cache.sqlite").write_bytes(b"junk" * 5000)
    with pytest.raises(RunError, match="cache clear"):
        cache_stats(str(cache_dir))
    assert clear_cache(str(cache_dir), None, None) is None
    store().add(answers("new", 1), "run")
    assert found(store(), answers("new", 1)) == 1


@pytest.mark.parametrize("damage", [(b"TABLE results", b"TAB\xffE results"), (b"finish_reason", b"finish_season")])
def test_damaged_table_definition_is_a_warning_and_clear_mends_it(store, cache_dir, caplog, damage):
    with closing(Database(cache_dir)) as database:
        database.read(id)
    (path := cache_dir / "cache.sqlite").write_bytes(path.read_bytes().replace(*damage))
    assert found(store(), answers("new", 1)) == 0 and "cache clear" in caplog.text
    assert clear_cache(str(cache_dir), None, None) is None
    store().add(answers("new", 1), "run")
    assert found(store(), answers("new", 1)) == 1


def test_stats_survive_values_of_the_wrong_type(store, cache_dir):
    store().add(answers("odd", 1), "run")
    with closing(sqlite3.connect(cache_dir / "cache.sqlite")) as connection, connection:
        connection.execute("UPDATE results SET model = x'6d', size = 'x', used = 1e300")
    [group] = cache_stats(str(cache_dir))["contents"]
    assert (group["model"], group["bytes"], group["last_used"]) == ("m", 0, 0)


def test_cache_is_for_the_user_alone(store, cache_dir):
    store().add(answers("mine", 1), "run")
    assert {path.stat().st_mode & 0o077 for path in [cache_dir, *cache_dir.iterdir()]} == {0}


def test_folder_that_cannot_be_looked_into_is_named(tmp_path):
    with pytest.raises(RunError, match="cannot be read"):
        cache_stats(str(tmp_path / ("long" * 100)))
