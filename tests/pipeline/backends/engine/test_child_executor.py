"""The engine in a real child process. Each start imports torch again, so each test covers much."""

import os
import signal

import psutil
import pytest

from prefixflow.engine.child import Child
from prefixflow.pipeline import JobError
from prefixflow.pipeline.backends.engine.child_executor import ChildExecutor
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.store.rounds import Round, RoundFolder
from tests.pipeline.tasks.fitting.texts import report
from tests.tiny import save_model

TASKS = {
    "kind": {"prompt": "Which?", "labels": ["a", "b"]},
    "checks": {"for_each": ["Who", "Why"], "prompt": "{{ item }} is {{ kind }}?"},
}


@pytest.fixture
def children(monkeypatch):
    """Those that the crew has started, of which none may be left."""
    started = []

    def start(main):
        started.append(Child(main))
        return started[-1]

    monkeypatch.setattr("prefixflow.pipeline.backends.engine.child_executor.Child", start)
    yield started
    assert not any(psutil.pid_exists(child.pid) for child in started)


@pytest.fixture
def job(make_job):
    rows = [{"text": f"{seed} {report(4, seed=seed)}"} for seed in range(48)]
    return make_job(rows, document="text", tasks=TASKS)


def test_auto_isolates_on_a_gpu_only():
    modes = {mode: Options.of(isolate=mode) for mode in ("auto", "on", "off")}
    assert [mode for mode, options in modes.items() if options.isolates("cuda:0")] == ["auto", "on"]
    assert [mode for mode, options in modes.items() if options.isolates("cpu")] == ["on"]


def test_it_answers_alike_and_loads_during_planning_but_never_in_vain(job, run, children, meter, monkeypatch, tmp_path):
    own, write_shards, started_before_sorting = run(job), RoundFolder.write_shard, []

    def watch(*arguments):
        started_before_sorting.append(len(children))
        write_shards(*arguments)

    monkeypatch.setattr(RoundFolder, "write_shard", watch)
    apart = run(job, tmp_path / "out", isolate="on", cache="all", shard_rows=8)
    assert apart.results["kind", "checks"].equals(own.results["kind", "checks"])
    assert apart.summary["computed_tokens"] <= 1.05 * own.summary["computed_tokens"]
    assert started_before_sorting[0] == 1

    assert run(job, tmp_path / "out", isolate="off", cache="all").already_finished
    assert run(job, isolate="on", cache="all").summary["computed_tokens"] == 0
    assert (len(children), meter.engines) == (1, 1)


def test_it_finishes_what_it_holds_while_nobody_calls(make_job, run, children, monkeypatch):
    send, calls = ChildExecutor.send, []

    def send_only_the_first(executor, worker, call):
        if not calls:
            send(executor, worker, call)
        calls.append(call)

    monkeypatch.setattr(ChildExecutor, "send", send_only_the_first)
    monkeypatch.setattr(ChildExecutor, "receive", lambda executor: (0, children[0].receive(timeout=120)))
    assert run(make_job({"prompt": [f"{n}" for n in range(2500)]}, max_tokens=8), isolate="on").ok
    assert len(calls) > 1  # So there were reports that no call had asked for.


def test_killing_it_at_the_start_and_twice_in_mid_run_changes_no_answer(job, run, children, monkeypatch, caplog):
    expected, store, start, doomed = run(job).results["kind", "checks"], Round.store, ChildExecutor.start, {2, 3}

    def start_and_kill(*arguments):
        start(*arguments)
        if len(children) == 1:
            os.kill(children[0].pid, signal.SIGTERM)

    def store_and_kill(*arguments):
        store(*arguments)
        if len(children) in doomed:
            doomed.remove(len(children))
            os.kill(children[-1].pid, signal.SIGKILL)

    monkeypatch.setattr(ChildExecutor, "start", start_and_kill)
    monkeypatch.setattr(Round, "store", store_and_kill)
    monkeypatch.setattr(ChildExecutor, "reserve_seconds", 0)  # Or it could be done before it is killed.
    monkeypatch.setattr("prefixflow.pipeline.backends.engine.dispatcher.LOOKAHEAD", 1)
    assert run(job, isolate="on", shard_rows=4).results["kind", "checks"].equals(expected)
    assert len(children) == 4
    assert (caplog.text.count("killed by SIGTERM"), caplog.text.count("killed by SIGKILL")) == (1, 2)


def test_a_model_that_cannot_load_is_the_jobs_error_and_no_token_is_in_the_command(make_job, run, children, tmp_path):
    model, commands = save_model(tmp_path / "model"), []
    (model / "model.safetensors").write_text("damaged")
    job, receive = (
        make_job({"prompt": ["Hi"]}, model=model, model_options={"token": "hf_secret"}),
        ChildExecutor.receive,
    )

    def look_and_receive(executor):
        commands.append(" ".join(psutil.Process(children[0].pid).cmdline()))
        return receive(executor)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(JobError, match="cannot load model"):
        patch.setattr(ChildExecutor, "receive", look_and_receive)
        run(job, isolate="on")
    assert len(children) == 1 and "hf_secret" not in commands[0]


@pytest.mark.gpu
def test_on_a_card_the_defaults_run_in_a_child_and_agree_with_the_cpu(make_job, run, children):
    tasks = TASKS | {"kind": {**TASKS["kind"], "scores": True}}
    job = make_job([{"text": f"{seed} {report(4, seed=seed)}"} for seed in range(48)], document="text", tasks=tasks)
    cpu, card = run(job, device="cpu"), run(job, kv_memory="256MB")
    assert card.ok and len(children) == 1
    assert card.summary["device"] == "cuda:0" and card.summary["dtype"] != "float32"
    assert card.summary["computed_tokens"] < 0.5 * card.summary["prompt_tokens"]
    scores = [result.results["kind_scores"].explode().struct.unnest() for result in (cpu, card)]
    chances = [table.filter(label="a")["score"].to_list() for table in scores]
    assert chances[1] == pytest.approx(chances[0], abs=0.1)
