"""Calibration, nearest examples and escalation, in whole runs."""

import json
import random

import numpy as np
import polars as pl
import pytest

from prefixflow.pipeline import JobError, plan_job, report_runs
from prefixflow.pipeline.answers.calibration import Correction, centered_logs
from prefixflow.pipeline.tasks.nearest import EMBEDDER
from tests.tiny import save_model

LABELS = ["rent", "river", "refund"]
_WORDS = {
    "rent": ["tenant", "landlord", "lease", "roof"],
    "river": ["bridge", "sea", "mill", "water"],
    "refund": ["billing", "charge", "order", "dispute"],
}
TASK = {"prompt": "{{ text }}", "labels": LABELS, "expected": "truth"}


def rows(count, seed=0):
    rng = random.Random(seed)
    truths = [LABELS[number % 3] for number in range(count)]
    texts = [f"{seed} {n} " + " ".join(rng.choices(_WORDS[truth], k=4)) for n, truth in enumerate(truths)]
    return pl.DataFrame({"text": texts, "truth": truths})


def test_a_calibration_needs_no_inference_is_saved_and_reaches_dependent_tasks(make_job, run, meter):
    known, table = rows(45, seed=1), rows(20)
    raw = run(make_job(pl.concat([table, known]), tasks={"a": TASK | {"scores": True}}), cache="all").results
    engines = meter.engines
    fitted = run(make_job(pl.concat([table, known[:2]]), tasks={"a": TASK | {"calibration": known}}), cache="all")
    assert meter.engines == engines
    assert (fitted.summary["metrics"]["a"]["rows"], fitted.summary["metrics"]["a"]["calibration_rows"]) == (20, 2)
    assert (fitted.ledger["stage"] == "calibration").sum() == 45

    saved = fitted.folder / "calibration.json"
    scores = [[{s["label"]: s["score"] for s in own}[label] for label in LABELS] for own in raw["a_scores"][:20]]
    correction = Correction(**json.loads(saved.read_text())["tasks"]["a"]["correction"])
    shares, results = correction.shares(centered_logs(np.array(scores)), None), fitted.results[:20]
    assert results["a"].to_list() == [LABELS[at] for at in shares.argmax(1)] != raw["a"][:20].to_list()
    assert results["a_confidence"].to_list() == pytest.approx(shares.max(1))

    for calibration in (saved, known):
        tasks = {"a": TASK | {"calibration": calibration}, "b": {"prompt": "{{ text }}", "when": "a == 'river'"}}
        later = run(make_job(table[5:], tasks=tasks)).results
        assert later["a"].equals(results["a"][5:])
        assert later["b"].is_not_null().to_list() == (later["a"] == "river").to_list()
    for keys, options in [({"prompt": "So? {{ text }}"}, {}), ({}, {"raw": True})]:
        with pytest.raises(JobError, match="fitted before the prompt or examples changed"):
            plan_job(make_job(table, tasks={"a": TASK | {"calibration": saved} | keys}), **options)


@pytest.mark.parametrize("is_input_marked", [False, True])
def test_known_rows_have_their_own_marks_and_pass_through_earlier_tasks(make_job, run, is_input_marked):
    table, known = rows(4), rows(12, seed=1)
    table = table.with_columns(sensitive=True) if is_input_marked else table
    known = known if is_input_marked else known.with_columns(sensitive=True)
    task = {"prompt": "{{ text }} {{ s }}", "calibration": known, "examples": [{"user": "roof", "assistant": "rent"}]}
    result = run(make_job(table, tasks={"s": "{{ text }}", "a": TASK | task}))
    assert result.summary["metrics"]["a"]["rows"] == 4
    assert set(result.ledger.filter(stage="calibration")["is_sensitive"]) == {not is_input_marked}
    assert (
        len(json.loads((result.folder / "calibration.json").read_text())["tasks"]["a"]["known"]) == 12 * is_input_marked
    )


def test_balanced_removes_each_labels_mean_log_score(make_job, run):
    raw = run(make_job(rows(20), tasks={"a": TASK | {"scores": True}})).results["a_scores"]
    logs = np.log([[{s["label"]: s["score"] for s in own}[label] for label in LABELS] for own in raw])
    results = run(make_job(rows(20), tasks={"a": TASK | {"calibration": "balanced"}})).results
    assert results["a"].to_list() == [LABELS[at] for at in (logs - logs.mean(0)).argmax(1)]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"calibration": rows(5)}, "has 5 rows with a label"),
        ({"calibration": rows(20).drop("truth")}, "lacks the column 'truth'"),
        ({"calibration": rows(20).with_columns(truth=pl.lit("rnet"))}, "is none of the labels"),
        ({"calibration": rows(20), "expected": None}, "needs 'expected'"),
        ({"calibration": rows(20).with_columns(truth=pl.lit("rent"))}, "nothing to fit"),
        ({"calibration": "balanced", "multiple": True}, "without 'multiple'"),
        ({"nearest_examples": 4}, "needs 'examples'"),
        ({"escalate": {"below": 80, "model": "large"}}, "below"),
    ],
)
def test_what_cannot_work_is_refused(make_job, keys, message):
    with pytest.raises(JobError, match=message):
        plan_job(make_job(rows(3), tasks={"a": TASK | keys}))


def test_nearest_examples_are_shared_depend_on_the_row_alone_and_never_hold_it(make_job, run, show):
    pool = rows(30, seed=1)
    table = pl.concat([rows(12), pool[:1]])

    def job(table, pool=pool):
        examples = pool.select(user="text", assistant="truth")
        return make_job(table, tasks={"a": TASK | {"examples": examples, "nearest_examples": 10}})

    prompt = show(job(table), 4)["text"]
    assert prompt == show(job(table[4:5], pool.reverse()))["text"]
    assert prompt.count("assistant\nriver") >= 7
    assert show(job(table), 12)["text"].count(pool["text"][0]) == 1
    summary = run(job(table)).summary
    assert summary["computed_tokens"] < 0.55 * summary["prompt_tokens"]
    assert (summary["metrics"]["a"]["example_rows"], summary["metrics"]["a"]["baselines"]["nearest_example"]) == (1, 1)


def test_unsure_rows_get_the_second_models_label(make_job, run, tmp_path):
    large, table = str(save_model(tmp_path / "large", seed=5)), rows(16)
    first, second = (
        run(make_job(table, tasks={"a": TASK | {"scores": True}}, **keys)).results for keys in ({}, {"model": large})
    )
    below = first["a_confidence"].median()
    tasks = {"a": TASK | {"escalate": {"below": below, "model": large}}}
    mixed = run(make_job(table, tasks=tasks | {"b": {"prompt": "{{ text }}", "when": "a_model.endswith('large')"}}))
    results, is_unsure = mixed.results, first["a_confidence"] < below
    assert results["a"].to_list() == second["a"].zip_with(is_unsure, first["a"]).to_list()
    assert (results["a_model"] == large).to_list() == is_unsure.to_list() == results["b"].is_not_null().to_list()
    parts = mixed.summary["escalation"]["a"]
    assert (parts["first"]["accuracy"], parts["second"]["rows"]) == ((first["a"] == table["truth"]).mean(), 8)
    assert mixed.summary["metrics"]["a"]["accuracy"] == (results["a"] == table["truth"]).mean()
    assert "the mix" in report_runs(mixed.folder).read_text()


def test_with_an_embedder_the_fixed_examples_vote(make_job, run, show):
    task = TASK | {"examples": rows(9, seed=2).select(user="text", assistant="truth"), "calibration": rows(30, seed=1)}
    plain, voted = (make_job(rows(20), tasks={"a": task | keys}) for keys in ({}, {"embedder": EMBEDDER}))
    assert show(plain)["text"] == show(voted)["text"]
    assert run(plain).summary["metrics"]["a"]["accuracy"] < 0.9 < run(voted).summary["metrics"]["a"]["accuracy"]
