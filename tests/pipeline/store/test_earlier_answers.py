import polars as pl
import pytest

from prefixflow.engine.errors import RequestError
from prefixflow.pipeline.backends.engine.worker import Worker
from prefixflow.pipeline.records import Answer, Request
from prefixflow.pipeline.store.answer_files import answer_table, write_answers
from prefixflow.pipeline.store.earlier_answers import EarlierAnswers
from tests.pipeline.oracle import nested_prompts
from tests.pipeline.tasks.fitting.texts import report


def test_retry_runs_the_failed_rows_alone(make_job, run, meter, tmp_path):
    job = make_job({"prompt": [*nested_prompts(), report(18), None]})
    first = run(job, tmp_path / "out", kv_memory="64KB")
    before, meter.tokens = first.results, 0
    assert before["error_code"].to_list() == [None] * 12 + ["kv_memory", "null_value"]
    assert run(job, tmp_path / "out").already_finished

    second = run(job, tmp_path / "out", retry_failed=True)
    retried = second.results.row(12, named=True)
    assert meter.tokens == retried["prompt_tokens"] + retried["decode_tokens"]
    assert second.results[:12].equals(before[:12])
    assert second.results["output"].equals(run(job).results["output"])
    assert (second.summary["failed_rows"], second.summary["resumed_rows"]) == (1, 12)
    assert second.summary["device_seconds"] > first.summary["device_seconds"]


def test_retry_with_nothing_failed_does_nothing(make_job, run, meter, tmp_path):
    job = make_job({"prompt": nested_prompts()})
    run(job, tmp_path / "out")
    assert run(job, tmp_path / "out", retry_failed=True).already_finished and meter.engines == 1


def test_retry_of_a_long_document_redoes_its_failed_chunk_and_what_follows(make_job, run, meter, tmp_path):
    rows = [{"text": report(30, seed=seed)} for seed in range(3)]
    job = make_job(rows, document="text", long_documents="map_reduce", note_tokens=8, tasks={"gist": "Gist?"})
    expected, answer_of, meter.tokens = run(job), Worker._answer, 0

    def spoiled(self, request, completion):
        if (request.row, request.chunk_start) == (1, 0):
            completion.error = RequestError("non_finite_logits", "bad luck")
        return answer_of(self, request, completion)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Worker, "_answer", spoiled)
        assert run(job, tmp_path / "out").results["status"].to_list() == ["ok", "error", "ok"]
    spent = meter.tokens
    result = run(job, tmp_path / "out", retry_failed=True)

    columns = ["row", "stage", "chunk_start", "text", "prompt_tokens"]
    assert result.ledger.select(columns).equals(expected.ledger.select(columns))
    redone = result.ledger.filter(pl.col("row") == 1, (pl.col("chunk_start") == 0) | (pl.col("stage") != "map"))
    assert meter.tokens - spent == (redone["computed_tokens"] + redone["decode_tokens"]).sum()
    assert result.summary["forward_tokens"] == meter.tokens
    assert result.summary["amortized_tokens"] == pytest.approx(result.summary["computed_tokens"])


def test_a_request_that_only_waited_in_a_retired_round_has_no_earlier_answer(tmp_path):
    waited, answered = Answer(order=0, row=0, task="t", is_waiting=True), Answer(order=1, row=1, task="t", text="a")
    write_answers(file := tmp_path / "settled.parquet", answer_table([waited, answered]), ())
    requests = [Request(order=n, row=n, task="t", decoding="{}", max_tokens=1, seed=0, prompt=b"") for n in range(2)]
    assert EarlierAnswers([file], with_errors=False)(requests, None) == [answered]
