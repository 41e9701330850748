import os
import random
import time

import polars as pl
import pytest

from prefixflow.pipeline import JobError
from tests.pipeline.tasks.fitting.texts import report
from tests.tiny import CHATML, build_tokenizer, save_model

TEXTS = ["The rent is due.", "The roof is dry.", "The order has not arrived."]


def layers(result):
    return result.results["cache"].to_list()


def hits(result):
    return [layer in ("exact", "duplicate") for layer in layers(result)]


def test_duplicates_are_answered_once_wherever_they_stand(notes, cached, run, meter):
    job = notes([*TEXTS, *reversed(TEXTS), TEXTS[0]])
    result = cached(job, shard_rows=1)
    assert meter.tokens == result.summary["forward_tokens"] == run(notes(TEXTS)).summary["forward_tokens"]
    assert layers(result)[3:] == ["duplicate"] * 4
    assert result.ledger["matched_row"].to_list() == [None, None, None, 2, 1, 0, 0]
    columns = ["gist", "gist_finish_reason", "prompt_tokens", "completion_tokens"]
    assert result.results.select(columns).equals(run(job).results.select(columns))
    assert result.results["skipped_tokens"][3:].equals(result.results["prompt_tokens"][3:])


def test_sampled_requests_are_duplicates_only_with_the_same_seed(make_job, cached):
    rows = {"prompt": ["Go on."] * 5, "seed": [1, 1, 2, None, None]}
    assert hits(cached(make_job(rows, temperature=1.0))) == [False, True, False, False, False]
    assert hits(cached(make_job(rows))) == [False, True, True, True, True]


def test_rerun_of_a_thousand_rows_computes_the_ten_that_changed(notes, cached, meter):
    texts = [f"Invoice {number} is late." for number in range(1000)]
    first, changed = cached(notes(texts)), sorted(random.Random(0).sample(range(1000), 10))
    for row in changed:
        texts[row] += " Again."
    meter.tokens = 0
    second = cached(notes(texts))
    assert second.results.filter(pl.col("cache") != "exact")["row"].to_list() == changed
    same = ~pl.col("row").is_in(changed)
    assert second.results.filter(same)["gist"].equals(first.results.filter(same)["gist"])
    assert (
        meter.tokens
        == second.results.filter(~same).select(pl.sum_horizontal("computed_tokens", "decode_tokens").sum()).item()
    )
    assert set(second.ledger.filter(same)["matched_run_id"]) == {first.summary["run_id"]}


def test_other_order_file_or_unused_column_hits_and_loads_no_weights(notes, make_job, cached, meter, tmp_path):
    tasks = {"kind": {"prompt": "{{ text }}", "labels": ["a", "b"], "scores": True}}
    first = cached(notes(TEXTS, tasks=tasks))
    pl.DataFrame({"extra": [1, 2, 3], "text": TEXTS[::-1]}).write_parquet(tmp_path / "other.parquet")
    second = cached(make_job(tmp_path / "other.parquet", tasks=tasks), workers=2)
    assert (layers(second), meter.engines) == (["exact"] * 3, 1)
    answers = pl.col("kind", "kind_probability", "kind_scores")
    assert second.results.select(answers).reverse().equals(first.results.select(answers))


def test_whatever_can_change_an_answer_misses(notes, cached, tmp_path):
    model = save_model(tmp_path / "model")

    def misses(task=(), options=(), **keys):
        tasks = {"gist": {"prompt": "{{ text }}", **dict(task)}}
        job = notes({"text": ["Due."], "a": ["x"], "b": ["y"]}, model=model, tasks=tasks, **keys)
        return hits(cached(job, **dict(options))) == [False]

    assert misses() and not misses()
    assert misses(options={"dtype": "bfloat16"})
    assert misses({"stop": "z"}) and misses({"repetition_penalty": 1.5}) and misses({"temperature": 1, "seed": 1})
    assert misses({"temperature": 1, "seed": 2}) and misses({"temperature": 1, "seed": 2, "top_k": 3})
    hidden = "{{ text }}{% if false %}{{ NAME }}{% endif %}"  # So that only the decoding differs.
    for labels in (["a", "b"], ["a", "c"]):
        assert misses({"prompt": hidden.replace("NAME", "labels"), "labels": labels})
    for schema in ({"const": 1}, {"const": 2}):
        assert misses({"prompt": hidden.replace("NAME", "schema"), "schema": schema})
    assert misses(tenant="a") and misses(tenant="b") and not misses(tenant="a")

    times = {path: path.stat().st_mtime_ns for path in model.iterdir()}
    for change in (
        {"seed": 1},
        {"seed": 1, "tokenizer": build_tokenizer(chat_template=CHATML + " ")},
        {"seed": 1, "tokenizer": build_tokenizer(adds_start_token=True)},
    ):
        save_model(model, **change)
        for path, moment in times.items():  # As an archive or an image layer leaves them.
            os.utime(path, ns=(moment, moment))
        assert misses()


def test_raising_max_tokens_recomputes_only_what_was_cut_off(make_job, cached, run):
    prompts = [f"Number {number}?" for number in range(10)]
    free = run(make_job({"prompt": prompts}, max_tokens=2)).results["output"].to_list()
    stops = [["never so"]] * 3 + [[text.replace("\ufffd", "")[:1] or "\ufffd"] for text in free[3:]]
    rows = {"prompt": prompts, "stop": stops}
    assert cached(make_job(rows)).results["output_finish_reason"].to_list() == ["length"] * 3 + ["stop"] * 7
    longer = cached(make_job(rows, max_tokens=6))
    assert hits(longer) == [False] * 3 + [True] * 7
    assert longer.results["output"].equals(run(make_job(rows, max_tokens=6)).results["output"])
    assert all(hits(cached(make_job(rows))))


def test_failure_is_shared_with_its_duplicate_and_never_replayed(notes, cached):
    schema = {"type": "string", "minLength": 40}
    job = notes(["Due.", "Due."], tasks={"gist": {"prompt": "{{ text }}", "schema": schema}})
    for _ in range(2):
        results = cached(job).results
        assert results["error_code"].to_list() == ["json_cut_off"] * 2
        assert results["computed_tokens"][0] > 0 and "row 1: the JSON" in results["error"][1]


def test_document_that_grew_redoes_only_its_last_chunks(notes, cached):
    keys = {"document": "text", "long_documents": "map_reduce", "note_tokens": 4, "tasks": {"gist": "Gist?"}}
    before = cached(notes([report(160)], **keys)).ledger.filter(stage="map")
    after = cached(notes([report(200)], **keys)).ledger.filter(stage="map")
    assert 6 <= len(before) < len(after)
    assert after["cache"][: len(before) - 3].to_list() == ["exact"] * (len(before) - 3)
    assert after["cache"][-1] != "exact"


@pytest.mark.parametrize(
    ("normalize", "expected"),
    [(False, [0, 0, 0, 0]), ("spacing", [1, 0, 0, 0]), (["unicode", "case"], [0, 1, 1, 0]), (True, [1, 1, 1, 0])],
)
def test_normalize_overlooks_what_it_is_told_to(notes, cached, normalize, expected):
    cached(notes(["Un café chaud"], normalize=normalize))
    others = ["Un  café\nchaud ", "Un cafe\u0301 chaud", "UN CAFÉ CHAUD", "Un cafe chaud"]
    assert hits(cached(notes(others, normalize=normalize))) == expected
    assert hits(cached(notes(["un café chaud"]))) == [False]


def test_cache_ignore_overlooks_its_columns_alone(notes, cached):
    keys = {"system": "It is {{ at }}.", "tasks": {"gist": "{{ at }}: {{ text }}"}, "cache_ignore": "at"}
    cached(notes({"text": ["At 9"], "at": ["9"]}, **keys))
    assert hits(cached(notes({"text": ["At 9", "At 10"], "at": ["10", "10"]}, **keys))) == [True, False]
    assert hits(cached(notes({"text": ["At 9"], "at": ["9"]}, **keys | {"system": "At {{ at }}."}))) == [False]
    with pytest.raises(JobError, match="cache_ignore names the column 'when'"):
        cached(notes(TEXTS, cache_ignore=["when"]))


def test_cache_ignore_never_overlooks_the_same_text_in_a_document(notes, cached):
    rows = {"doc": ["Pay 70 now.", "Pay 95 now."], "at": ["70", "95"]}
    job = notes(rows, system="{{ at }}", document="doc", tasks={"gist": "How much?"}, cache_ignore="at")
    assert hits(cached(job)) == [False, False]


@pytest.mark.parametrize("byte", [b"?", b"\xff"])
def test_answer_that_changed_on_disk_is_computed_again(notes, cached, cache_dir, caplog, byte):
    job = notes(TEXTS, tasks={"kind": {"prompt": "{{ text }}", "labels": ["maybe", "never"]}})
    first, path = cached(job).results["kind"], cache_dir / "cache.sqlite"
    path.write_bytes(path.read_bytes().replace(b"maybe", b"mayb" + byte).replace(b"never", b"neve" + byte))
    second = cached(job)
    assert second.results["kind"].equals(first) and not any(hits(second))
    assert all(hits(cached(job))) and caplog.text.count("Damaged answers") == 1


def test_old_results_are_not_served(notes, cached, monkeypatch):
    cached(notes(TEXTS[:1]))
    cached(notes(TEXTS[1:2], cache_ttl="1d"))
    later = time.time() + 2 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    assert hits(cached(notes(TEXTS[:2]))) == [True, False]
    assert hits(cached(notes(TEXTS[:2], cache_ttl="36 hours"))) == [False, True]
