import polars as pl
import pytest

from prefixflow.pipeline import plan_job, report_runs
from prefixflow.pipeline.answers.decoding import Decoding
from tests.tiny import build_model, save_model


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("endless") / "model", window=8192)
    model = build_model("phi", vocab_size=512, max_position_embeddings=8192, eos_token_id=2)
    model.lm_head.bias.data[:3] = -100.0
    model.save_pretrained(folder)
    return folder


def test_the_default_limit_is_the_lesser_of_4096_and_the_window():
    assert [Decoding().limits(left) for left in (100, 300, 9000)] == [(100, 100), (300, 256), (4096, 256)]
    assert Decoding(json_schema={"type": "boolean"}).limits(9000) == (4096, 32)
    assert Decoding(max_tokens=5000).limits(9000) == (5000, 0)


def test_an_answer_runs_past_the_usual_size_to_its_end(make_job, run, endless):
    rows, keys = {"prompt": ["The river runs."]}, {"model": endless, "temperature": 1.0}
    (text,) = run(make_job(rows, max_tokens=290, **keys)).results["output"]
    whole = run(make_job(rows, max_tokens=None, stop=text[-20:], **keys))
    assert whole.results.select("output", "output_finish_reason", "status").row(0) == (text[:-20], "stop", "ok")
    assert whole.summary["completion_tokens"] > 256 and whole.summary["cut_answers"] == 0


def test_only_the_users_own_limit_may_cut_an_answer_and_no_cache_or_duplicate_says_otherwise(make_job, run):
    rows = pl.DataFrame({"prompt": ["~" * 17] * 2, "max_tokens": [3, None]})
    job = make_job(rows, max_tokens=None, max_context=20)
    for first_row in ("none", "exact"):
        result = run(job, raw=True, cache="all")
        assert result.results.select("output_finish_reason", "error_code").rows() == [
            ("length", None),
            (None, "answer_cut_off"),
        ]
        assert result.ledger["cache"][0].replace("prefix", "none") == first_row
        assert result.ledger["text"].n_unique() == 1 and "window" in result.results["error"][1]
        assert (result.summary["cut_answers"], result.summary["failed_rows"]) == (1, 1)
    assert "1 cut short" in report_runs([result.folder]).read_text()


def test_plans_prices_shards_and_long_documents_count_on_the_usual_size(make_job, endless):
    def planned(max_tokens):
        keys = {"document": "text", "long_documents": "truncate", "tasks": {"gist": "Sum it up."}}
        job = make_job({"text": ["The river runs. " * 3000, "No."]}, model=endless, max_tokens=max_tokens, **keys)
        return plan_job(job, price="openai:gpt-4o-mini", hourly_price=1)

    assert planned(None) == planned(256) != planned(512)
