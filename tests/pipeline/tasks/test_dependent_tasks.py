import random

import polars as pl
import pytest

from prefixflow.engine import Engine
from prefixflow.pipeline import JobError, plan_job
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.run.checked_job import check_job
from prefixflow.pipeline.store.rounds import Round
from tests.pipeline.oracle import chat_ids
from tests.tiny import SENTENCES

FLAG = {"type": "object", "properties": {"is": {"type": "boolean"}}, "required": ["is"]}
KIND = {"prompt": "Which?", "labels": ["a", "b", "c"]}
TERMS = {"prompt": "Is it?", "schema": FLAG, "max_tokens": 60}
ROWS = [{"text": f"{n} " + " ".join(random.Random(n).choices(SENTENCES, k=6))} for n in range(40)]


@pytest.fixture
def job_of(make_job):
    return lambda rows=ROWS[:6], keys=None, **tasks: make_job(rows, document="text", tasks=tasks, **keys or {})


@pytest.fixture
def apart(job_of, run):
    """Classify, and then extract in a second job from about half of the rows. Gives that half's `when` too."""
    keys = {"layout": "document_first"}
    first = run(job_of(ROWS, keys, kind=KIND)).results
    ranked = first["kind_probability"].sort()
    threshold = (ranked[19] + ranked[20]) / 2
    chosen = first["kind_probability"] > threshold
    second = iter(run(job_of(pl.DataFrame(ROWS).filter(chosen), keys, terms=TERMS)).results["terms"])
    return (
        f"kind_probability > {threshold}",
        first["kind"].to_list(),
        [next(second) if each else None for each in chosen],
    )


def slot_bytes(job):
    return next(iter(check_job(job, Options.of()).backends().values())).model.footprint.kv_bytes_per_token


@pytest.mark.parametrize(("share", "options"), [(2, {}), (0.1, {}), (0.1, {"shard_rows": 7, "cache": "all"})], ids=str)
def test_classify_then_extract_equals_two_jobs_and_computes_each_document_once(
    job_of, run, apart, tokenizer, meter, share, options
):
    when, kinds, terms = apart
    job = job_of(ROWS, terms=TERMS | {"when": when}, kind=KIND)
    documents = sum(len(tokenizer.encode(row["text"])) for row in ROWS)
    meter.tokens = 0
    result = run(job, kv_memory=int(share * documents) * slot_bytes(job), **options)
    assert result.ok and (result.results["kind"].to_list(), result.results["terms"].to_list()) == (kinds, terms)
    assert result.ledger.filter(task="terms")["row"].to_list() == [row for row, each in enumerate(terms) if each]
    assert meter.tokens == result.summary["forward_tokens"]
    assert result.summary["amortized_tokens"] == pytest.approx(result.summary["computed_tokens"])

    own = result.summary["prompt_tokens"] - sum(
        len(tokenizer.encode(ROWS[row]["text"])) for row in result.ledger["row"]
    )
    opening = len(chat_ids(tokenizer, "")) // 2  # The tasks' own text has this once, not for each request.
    assert result.summary["computed_tokens"] <= documents + own - opening * (len(result.ledger) - 1) + 40
    for row, cached in result.ledger.filter(task="terms").select("row", "cached_tokens").rows():
        assert cached >= len(tokenizer.encode(ROWS[row]["text"]))


@pytest.mark.parametrize("slots", [330, 400, 4000])
def test_a_chain_sees_the_answers_and_is_the_same_without_reuse(job_of, run, slots):
    job = job_of(
        why="{{ kind }} and {{ terms.is }}: {{ checks | map(attribute='answer') | join }}",
        terms=TERMS | {"prompt": "Is it {{ kind }}?", "max_tokens": 16},
        checks={"for_each": ["Who", "When"], "prompt": "{{ item }} is {{ kind }}?"},
        kind=KIND,
    )
    on, off = run(job, kv_memory=slots * slot_bytes(job)), run(job, cache="off")
    columns = ["why", "terms", "checks", "kind", "prompt_tokens"]
    assert on.ok and on.results.select(columns).equals(off.results.select(columns))
    assert on.summary["computed_tokens"] < 0.6 * off.summary["computed_tokens"]

    row = on.results.row(0, named=True)
    prompt = f"{row['kind']} and {row['terms']['is']}: {''.join(each['answer'] for each in row['checks'])}"
    assert run(job_of([ROWS[0] | {"ask": prompt}], why="{{ ask }}")).results["why"][0] == row["why"]


def test_a_task_whose_input_failed_fails_with_that_cause(job_of, run):
    rows = [ROWS[0] | {"note": None}, ROWS[1] | {"note": "Which?"}]
    result = run(job_of(rows, kind=KIND | {"prompt": "{{ note }}"}, why="{{ kind }}?", last="{{ why }}", free="Who?"))
    failed = result.ledger.filter(status="error")
    assert failed.select("row", "task", "error_code").rows() == [(0, t, "null_value") for t in ("kind", "why", "last")]
    assert all("column 'note' is null" in error for error in failed["error"])
    assert result.results["free"].null_count() == 0 and result.results["last"].null_count() == 1


def test_what_needs_a_left_out_answer_is_left_out_unless_it_allows_for_that(job_of, run, meter):
    rows = [row | {"pages": pages} for row, pages in zip(ROWS, [1, 5, 1], strict=False)]
    tasks = {
        "terms": TERMS | {"when": "{{ pages > 2 }}"},
        "why": "{{ terms.is }}?",
        "who": {"when": "terms.is in [true, false]", "prompt": "Who?"},
    }
    results = run(job_of(rows, **tasks)).results
    assert results["status"].to_list() == ["ok"] * 3 and results["row"].to_list() == [0, 1, 2]
    assert (results["prompt_tokens"] > 0).to_list() == results["why"].is_not_null().to_list() == [False, True, False]
    assert results["who"].null_count() == 2
    assert (
        run(job_of(rows, terms=tasks["terms"], why="{{ terms | default('None') }}?")).results["why"].null_count() == 0
    )

    engines = meter.engines
    assert run(job_of(rows, kind=KIND | {"when": "false"})).ledger.is_empty() and meter.engines == engines


def test_a_label_is_tested_as_the_number_that_it_spells(job_of, run):
    job = job_of(stars={"prompt": "Stars?", "labels": [4]}, good={"when": "stars > 3", "prompt": "Why?"})
    assert run(job).results["good"].null_count() == 0


def test_an_interrupted_run_keeps_its_follow_ups(job_of, run, meter, monkeypatch, tmp_path):
    why = {"for_each": ["Why", "How"], "prompt": "{{ item }} {{ kind }}?"}
    job, store = job_of(ROWS[:12], kind=KIND, why=why), Round.store
    whole = run(job)

    def store_two(self, shard, *rest):
        if len(self.pending) == 2:
            raise KeyboardInterrupt
        store(self, shard, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Round, "store", store_two)
        run(job, tmp_path / "out", shard_rows=3)
    meter.tokens = 0
    resumed = run(job, tmp_path / "out")
    assert resumed.results["why"].equals(whole.results["why"]) and resumed.summary["resumed_rows"] == 6
    assert meter.tokens < 0.6 * whole.summary["forward_tokens"]


@pytest.mark.parametrize("fatal_step", [1, 3, 6])
def test_a_worker_that_dies_among_follow_ups_loses_nothing(job_of, run, monkeypatch, fatal_step):
    job, follow, calls = job_of(ROWS[:12], kind=KIND, why="Why {{ kind }}?"), Engine.follow, iter(range(1000))
    whole = run(job)

    def dying(self, requests, released):
        if next(calls) == fatal_step:
            raise RuntimeError("lost")
        follow(self, requests, released)

    monkeypatch.setattr(Engine, "follow", dying)
    monkeypatch.setattr("prefixflow.pipeline.retries.RETRY_SECONDS", (0,) * 5)
    result = run(job, kv_memory=500 * slot_bytes(job))
    assert result.ok and result.results["why"].equals(whole.results["why"]) and next(calls) > fatal_step


def test_a_second_night_computes_only_the_changed_task(job_of, run, meter):
    run(job_of(kind=KIND, why="Why {{ kind }}?"), cache="all")
    assert run(job_of(kind=KIND, why="Why {{ kind }}?"), cache="all").ledger["cache"].unique().to_list() == ["exact"]
    ledger = run(job_of(kind=KIND, why="How {{ kind }}?"), cache="all").ledger
    assert ledger.filter(pl.col("computed_tokens") > 0)["task"].to_list() == ["why"] * 6 and meter.engines == 2


def test_plan_labels_what_waits_as_an_estimate(job_of, run):
    job = job_of(kind=KIND, why="Why {{ kind }}?")
    plan, ledger = plan_job(job, show=0), run(job).ledger
    assert plan.computed_tokens == ledger.filter(task="kind")["computed_tokens"].sum() and not plan.warnings
    assert plan.tasks[1] == {"task": "why", "requests": 0, "prompt_tokens": 0, "estimated_later_requests": 6}
    assert plan.estimated_later_tokens == pytest.approx(ledger.filter(task="why")["computed_tokens"].sum(), rel=0.2)
    assert plan.prompts[1]["stage"] == "waiting" and "Why a?" in plan.prompts[1]["text"]


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        (
            {"a": "{{ b }}", "b": {"prompt": "Who?", "when": "a_finish_reason == 'stop'"}},
            "circle.*'a', which needs 'b'",
        ),
        ({"a": "{{ a }}"}, "'a', which needs 'a'"),
        ({"text": "Shorten it.", "b": "{{ text }}"}, "both a column of the input and an answer of task 'text'"),
        ({"kind": KIND, "b": {"prompt": "Who?", "when": "kind == 'A'"}}, "'A' is not one of the labels.*mean 'a'"),
        ({"kind": KIND, "b": {"prompt": "Who?", "when": "kind in ['a', 'd']"}}, "'d' is not one of the labels"),
        ({"kind": KIND, "b": {"prompt": "Who?", "when": "not kind"}}, "every label of task 'kind' counts as true"),
        ({"kind": KIND, "b": {"prompt": "Who?", "when": "kind = 'a'"}}, r"tasks\.b\.when.*Write an expression"),
        ({"kind": KIND, "b": {"prompt": "Who?", "when": "kind == lease"}}, "names the column 'lease'"),
        ({"terms": TERMS, "b": "{{ terms.iss }}"}, "no field 'iss'. Did you mean 'is'"),
    ],
)
def test_wrong_references_are_refused_at_the_start(job_of, tasks, message):
    with pytest.raises(JobError, match=message):
        plan_job(job_of(**tasks))


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"labels": ["a", "b"], "multiple": True}, "'a' in first"),
        ({"labels": ["a", "b"], "for_each": ["x"]}, "map.attribute='answer'"),
        ({"schema": {"type": "object", "properties": {"is": {"type": "boolean"}}, "required": ["is"]}}, "fields: is"),
    ],
)
def test_when_cannot_compare_several_values_with_one(make_job, keys, advice):
    tasks = {"first": {"prompt": "What?"} | keys, "then": {"prompt": "Why?", "when": 'first == "a"'}}
    with pytest.raises(JobError, match=f"never equals 'a'.*{advice}"):
        plan_job(make_job([{"text": "Short."}], document="text", tasks=tasks))


def test_a_document_is_computed_once_when_a_parents_answer_is_stored(make_job, run, tokenizer):
    rows = [{"text": f"{number} " + "The river runs past the old mill. " * 12} for number in range(3)]
    tasks = {"kind": {"prompt": "What?", "labels": ["a", "b"]}}
    keys = {"document": "text", "layout": "document_first"}
    run(make_job(rows, tasks=tasks, **keys), cache="all")
    job = make_job(rows, tasks=tasks | {"who": "Who?", "why": "Why {{ kind }}?"}, **keys)
    result, documents = run(job, cache="all"), sum(len(tokenizer.encode(row["text"])) for row in rows)
    assert documents < result.summary["computed_tokens"] < 1.5 * documents
    assert result.results.select("who", "why").equals(run(job).results.select("who", "why"))


def test_a_document_is_computed_once_when_a_shard_would_end_between_two_parents(job_of, run, tokenizer):
    job = job_of(kind=KIND, other=KIND | {"prompt": "What else?"}, why="{{ kind }} or {{ other }}?")
    whole, cut = run(job), run(job, shard_rows=1)
    assert cut.summary["computed_tokens"] == whole.summary["computed_tokens"]
    assert cut.results["why"].equals(whole.results["why"])


def test_no_note_is_lost_beside_a_stored_answer_that_a_task_waits_for(job_of, run):
    keys = {"max_context": 250, "max_tokens": 4, "long_documents": "truncate", "truncate_keep": "head"}
    notes = {"prompt": "Summarize it.", "long_documents": "map_reduce"}
    text = "".join(f"The river runs past mill {number}. " for number in range(40))

    def chunks(ending, cache):
        result = run(
            job_of([{"text": text + ending}], keys, kind=KIND, why="Why {{ kind }}?", notes=notes), cache=cache
        )
        return result.ledger.filter(stage="map").select("chunk_start", "text", "cache")

    chunks("It is red.", "all")
    edited = chunks("It is old.", "all")
    assert edited.drop("cache").equals(chunks("It is old.", "prefix").drop("cache"))
    assert "exact" in edited["cache"] and edited["cache"][-1] != "exact"
