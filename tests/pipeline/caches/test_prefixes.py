import sqlite3
from contextlib import closing

import numpy as np
import pytest

from prefixflow.pipeline.caches import prefixes
from tests.pipeline.tasks.fitting.texts import report

SYSTEM = report(16)


@pytest.fixture(autouse=True)
def fast_disk(monkeypatch):
    """Whether a load pays depends on the clock, and a tiny model computes in no time."""
    monkeypatch.setattr(prefixes, "_LOAD_SECONDS", 0)
    monkeypatch.setattr(prefixes, "_DISK_BYTES_A_SECOND", 1e15)


@pytest.fixture
def night(notes):
    return lambda name, **keys: notes([f"{n}{name}" for n in range(5)], **{"system": SYSTEM, **keys})


@pytest.fixture
def prefix_tokens(night, cached):
    """Stores the prefix."""
    return cached(night("first")).summary["tree"][0]["tokens"]


def test_new_rows_compute_none_of_a_stored_prefix(night, prefix_tokens, cached, run, meter):
    expected, meter.tokens = run(night("second")), 0
    result = cached(night("second"))
    assert result.results["gist"].equals(expected.results["gist"])
    assert result.summary["computed_tokens"] == expected.summary["computed_tokens"] - prefix_tokens
    assert result.summary["forward_tokens"] == meter.tokens
    assert result.summary["amortized_tokens"] == pytest.approx(result.summary["computed_tokens"])
    assert result.results["cached_tokens"].min() >= prefix_tokens > 256


def test_longest_match_serves_a_prefix_that_changed_at_its_end(night, prefix_tokens, cached, run):
    job = night("second", system=SYSTEM[: len(SYSTEM) // 2] + " Now be brief.")
    result = cached(job)
    assert result.results["gist"].equals(run(job).results["gist"])
    assert 0.4 * prefix_tokens < result.results["cached_tokens"].min() < 0.6 * prefix_tokens


@pytest.mark.parametrize("damage", [lambda data: data[:99], lambda data: data[:-9] + b"\1" * 9, None])
def test_damaged_file_is_computed_and_stored_again(night, prefix_tokens, cached, run, cache_dir, caplog, damage):
    [path] = cache_dir.glob("prefixes/*.safetensors")
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    result = cached(night("second"))
    assert result.results["gist"].equals(run(night("second")).results["gist"])
    assert result.summary["computed_tokens"] > prefix_tokens and "computed again" in caplog.text
    assert cached(night("third")).summary["computed_tokens"] < prefix_tokens


def test_prefix_is_not_loaded_where_computing_is_faster(night, prefix_tokens, cached, monkeypatch):
    monkeypatch.setattr(prefixes, "_DISK_BYTES_A_SECOND", 10)
    assert cached(night("second")).summary["computed_tokens"] > prefix_tokens


def test_other_dtype_does_not_load_it(night, prefix_tokens, cached):
    assert cached(night("second"), dtype="bfloat16").summary["computed_tokens"] > prefix_tokens


def test_short_or_little_used_prefix_is_not_stored(notes, night, cached, cache_dir):
    cached(night("first", system="Be brief."))
    cached(notes(["a", "b"], system=SYSTEM))
    assert not list(cache_dir.glob("prefixes/*"))


def test_only_the_jobs_own_text_is_stored(notes, make_job, cached, cache_dir, tokenizer):
    def stored_texts():
        with closing(sqlite3.connect(cache_dir / "cache.sqlite")) as connection:
            rows = connection.execute("SELECT tokens FROM prefixes").fetchall()
        assert len(rows) == len(list(cache_dir.glob("prefixes/*")))
        return [tokenizer.decode(np.frombuffer(tokens, "<i4")) for (tokens,) in rows]

    def documents(owner, **keys):
        columns = {"text": list("abcde"), "doc": [document] * 5, "owner": [owner] * 5}
        return notes(columns, document="doc", **keys)

    document = "Zanzibar. " + report(16, seed=1)
    cached(documents("a", system="Be brief."))
    cached(make_job([{"prompt": f"{document} {number}?"} for number in range(5)]))
    assert stored_texts() == []
    document = document[:100]
    cached(documents("a", system=SYSTEM, tenant="owner"))
    [text] = stored_texts()
    assert SYSTEM.strip() in text and "Z" not in text
    another_tenant = cached(documents("b", system=SYSTEM, tenant="owner"))
    assert another_tenant.results["cached_tokens"].min() == len(tokenizer.encode(text))
