"""Two workers on a real Ray that the program has started itself."""

import os
import signal
import threading
from collections import deque
from types import SimpleNamespace

import psutil
import pytest
import ray

from prefixflow.pipeline import JobError
from prefixflow.pipeline.backends.engine.cluster import connect, driver_environment, share_of
from prefixflow.pipeline.backends.engine.ray_executor import RayExecutor
from prefixflow.pipeline.store.rounds import Round
from tests.adapters import save_adapter
from tests.pipeline.backends.engine.nodes import LOOPBACK, hosts_of
from tests.pipeline.tasks.fitting.texts import report
from tests.tiny import ALWAYS_THINKS, build_tokenizer, save_model


@pytest.fixture(scope="module")
def ray_processes():
    """Lists the processes of a Ray that lives as long as this module's tests."""
    before = set(psutil.Process().children(recursive=True))
    with driver_environment(None) as variables:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            connect(None)
        yield lambda: set(psutil.Process().children(recursive=True)) - before
        ray.shutdown()


@pytest.fixture
def job(make_job):
    rows = [{"text": report(4, seed=seed), "number": number} for number in range(25) for seed in range(40)]
    return make_job(rows, system="Read with care. " * 5, document="text", tasks={"gist": "Part {{ number }}?"})


def test_two_workers_answer_as_one_and_compute_hardly_more(ray_processes, job, run):
    one, two = run(job), run(job, workers=2)
    assert two.results["gist"].equals(one.results["gist"])
    common = one.summary["tree"][0]["tokens"]
    assert common + one.summary["computed_tokens"] <= two.summary["computed_tokens"]
    assert two.summary["computed_tokens"] <= 1.05 * one.summary["computed_tokens"] + common
    assert two.summary["workers"] == 2
    assert two.summary["device_seconds"] > two.summary["seconds"]["engine"] + two.summary["seconds"]["load"]


def test_two_workers_load_the_adapter_think_and_follow_up_as_one(ray_processes, make_job, run, tmp_path):
    model = save_model(tmp_path / "model", tokenizer=build_tokenizer(chat_template=ALWAYS_THINKS))
    tasks = {
        "kind": {"prompt": "Which?", "labels": ["a", "b"], "thinking": 5, "temperature": 1},
        "checks": {"for_each": ["Who", "Why"], "prompt": "{{ item }} is {{ kind }}?"},
    }
    rows = [{"text": f"{seed} {report(6, seed=seed)}"} for seed in range(32)]
    job = make_job(rows, model=model, document="text", tasks=tasks)
    tuned = job.model_copy(update={"adapter": str(save_adapter(model, tmp_path / "lora"))})
    base, one, two = run(job), run(tuned), run(tuned, workers=2)
    answers = ["text", "reasoning", "reasoning_tokens"]
    assert two.ledger[answers].equals(one.ledger[answers]) and not one.ledger[answers].equals(base.ledger[answers])
    assert one.ledger["reasoning"].n_unique() > 8 and two.summary["workers"] == 2
    assert two.summary["computed_tokens"] <= 1.05 * one.summary["computed_tokens"] < 0.5 * one.summary["prompt_tokens"]


def test_killed_worker_loses_nothing(ray_processes, job, run, monkeypatch, caplog):
    expected, store, killed = run(job).results["gist"], Round.store, []

    def store_and_kill(*arguments):
        store(*arguments)
        if not killed:
            killed.append(next(p for p in ray_processes() if p.name().startswith("ray::WorkerActo")))
            os.kill(killed[0].pid, signal.SIGKILL)

    monkeypatch.setattr(Round, "store", store_and_kill)
    monkeypatch.setattr("prefixflow.pipeline.backends.engine.dispatcher.LOOKAHEAD", 8)
    results = run(job, workers=2, shard_rows=25).results
    assert "its process ended" in caplog.text
    assert results["gist"].equals(expected) and results["row"].to_list() == list(range(1000))


def test_signal_during_a_wait_is_raised_as_its_handler_meant_it(ray_processes):
    class Stop(BaseException):
        pass

    def stop(*_):
        raise Stop

    executor, previous = RayExecutor(SimpleNamespace(device="cpu"), 1, {}), signal.signal(signal.SIGUSR1, stop)
    never = ray.remote(lambda: None).options(resources={"absent": 1}).remote()
    executor._calls[0] = deque([never])
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGUSR1]).start()
    try:
        with pytest.raises(Stop):
            executor.receive()
    finally:
        signal.signal(signal.SIGUSR1, previous)
        ray.cancel(never)


def test_more_gpus_than_exist_is_a_message(ray_processes):
    with pytest.raises(JobError, match="needs 99 GPUs, but Ray has"):
        share_of(99, "cuda")


def test_worker_takes_its_share_of_a_container(ray_processes, tmp_path):
    (tmp_path / "memory.max").write_text("9000000")
    (tmp_path / "memory.stat").write_text("anon 1000000")

    @ray.remote(num_cpus=0, max_calls=1)
    def shares(cases):
        """A host of 64 cores, of which Ray counts the container's quota."""
        import torch

        from prefixflow.engine import memory
        from prefixflow.pipeline.backends.engine import ray_executor

        memory._CGROUP_LIMIT, os.cpu_count, found = tmp_path / "memory.max", lambda: 64, []
        ray_executor.replace = lambda _, kv_memory: found.append((torch.get_num_threads(), kv_memory))
        ray_executor.Worker = lambda *_: SimpleNamespace(work=lambda _: None)
        here = ray.get_runtime_context().get_node_id()
        ray.nodes = lambda: [{"NodeID": "other", "Resources": {"CPU": 64}}, {"NodeID": here, "Resources": {"CPU": 8}}]
        for cpus, pinned in cases:
            os.sched_getaffinity = lambda _, pinned=pinned: range(pinned)
            ray_executor.WorkerActor().load(SimpleNamespace(device="cpu", kv_memory=None), 0, cpus)
        return found

    found = ray.get(shares.remote([(4, 64), (4, 4), (0.5, 64)]))
    assert found == [(4, 2_000_000), (2, 2_000_000), (1, 250_000)]


def test_ray_listens_on_loopback_only(ray_processes):
    assert set() < hosts_of(ray_processes()) <= LOOPBACK
