import random
from collections import deque
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from prefixflow.engine import Engine
from prefixflow.pipeline import RunError
from prefixflow.pipeline.backends.engine.dispatcher import Pool
from prefixflow.pipeline.backends.engine.executor import Death, LocalExecutor
from prefixflow.pipeline.backends.engine.worker import Report
from prefixflow.pipeline.errors import TransientError
from prefixflow.pipeline.planning.shards import Shard
from prefixflow.pipeline.records import Answer, Request, WorkerStats
from prefixflow.pipeline.run.tracker import ShardTracker
from tests.pipeline.oracle import nested_prompts


class ToyExecutor:
    """Workers that answer a few requests a call, in any order, and die of poison or by chance."""

    depth = 2

    def __init__(self, size, poison, chance, accidents):
        self.size, self.poison, self.chance, self.accidents = size, poison, chance, accidents
        self.calls, self.held, self.forward_tokens = {}, {}, 0
        self.reserve_seconds = chance.choice([0, 100])

    def start(self, worker):
        self.calls[worker], self.held[worker] = deque([[]]), []

    def send(self, worker, call):
        self.calls[worker].append([*call.follow_ups, *call.requests])

    def receive(self):
        worker = self.chance.choice([worker for worker, calls in self.calls.items() if calls])
        held = self.held[worker]
        held += self.calls[worker].popleft()
        if len(held) > 20 and self.accidents and self.chance.random() < 0.05:
            self.accidents -= 1
            return worker, Death("an accident")
        done = [held.pop(self.chance.randrange(min(len(held), 30))) for _ in range(min(len(held), 9))]
        if any(request.row in self.poison for request in done):
            return worker, Death("poison")
        self.forward_tokens += len(done)
        entries = [Answer(*request.origin(), text="ok", computed_tokens=1) for request in done]
        stats = WorkerStats(attempt="", worker=worker, attention="", forward="", engine_seconds=len(done) / 9)
        return worker, Report(entries, stats, len(done), max(0, len(held) - 30))


def toy_round(size, shards):
    requests = [
        Request(order=row, row=row, task="t", decoding="", max_tokens=1, seed=0, prompt=b"abcd")
        for row in range(size * shards)
    ]
    round_ = SimpleNamespace(
        plan=SimpleNamespace(shards=[Shard(size, size, size, 0)] * shards, common_tokens=0),
        pending=range(shards),
        requests=lambda shard: requests[shard * size : (shard + 1) * size],
    )
    return ShardTracker(round_, None)


@pytest.mark.parametrize("seed", range(40))
def test_each_request_is_answered_once_and_only_poison_fails(seed):
    chance = random.Random(seed)
    size, shards = chance.choice([1, 7, 300]), chance.randint(1, 9)
    poison = set(chance.choices(range(size * shards), k=chance.randint(0, 3)))
    pool, tracker = Pool(ToyExecutor(chance.randint(1, 4), poison, chance, accidents=3)), toy_round(size, shards)
    pool.wait_until_ready()
    dispatcher = pool.dispatch(tracker)
    assert sorted(dispatcher.order) == list(range(shards))
    while len(tracker.finished) < shards:
        try:
            tracker.add(dispatcher.advance().answers)
        except TransientError as error:
            assert "died" in str(error)

    entries = [entry for _, own in tracker.finished for entry in own]
    assert sorted(entry.row for entry in entries) == list(range(size * shards))
    assert all(entry.row // size == shard for shard, own in tracker.finished for entry in own)
    assert {entry.row for entry in entries if entry.error_code == "worker_died"} == poison


@pytest.mark.parametrize(("seconds", "most_bytes", "shards"), [(0, 10**6, 1), (100, 10**6, 4), (100, 2000, 2)])
def test_a_reserve_of_work_is_handed_out_before_the_caller_goes_to_store(monkeypatch, seconds, most_bytes, shards):
    monkeypatch.setattr("prefixflow.pipeline.backends.engine.dispatcher._RESERVE_BYTES", most_bytes)
    executor = ToyExecutor(1, set(), random.Random(0), accidents=0)
    executor.reserve_seconds = seconds  # It answers nine requests a second.
    pool = Pool(executor)
    pool.wait_until_ready()
    pool.dispatch(toy_round(300, 9)).advance()
    assert len(executor.held[0]) + sum(map(len, executor.calls[0])) == shards * 300 - 9


@pytest.mark.parametrize("deaths", [2, 3])
def test_a_worker_has_three_tries_to_load(deaths, caplog):
    executor, news = ToyExecutor(1, set(), random.Random(0), accidents=0), [(0, Death("a lack of memory"))] * deaths
    executor.receive = lambda: news.pop() if news else ToyExecutor.receive(executor)
    with pytest.raises(RunError, match=r"3 times while loading.*memory") if deaths == 3 else nullcontext():
        Pool(executor).wait_until_ready()
    assert caplog.text.count("Starting it again") == 2


def break_steps(monkeypatch, fails):
    step, steps = Engine.step, []

    def broken(self):
        steps.append(self)
        if fails(len(steps), self):
            raise RuntimeError("the card fell off the bus")
        return step(self)

    monkeypatch.setattr(Engine, "step", broken)


def test_engine_that_fails_once_is_replaced_and_its_lost_tokens_count(make_job, run, meter, monkeypatch):
    job = make_job({"prompt": nested_prompts()})
    expected = run(job).results["output"]
    monkeypatch.setattr("prefixflow.pipeline.backends.engine.worker._REPORT_SECONDS", 0)
    break_steps(monkeypatch, lambda step, _: step == 3)
    meter.tokens = 0
    result = run(job)
    assert result.results["output"].equals(expected) and meter.engines == 3
    assert result.summary["discarded_tokens"] > 0
    assert result.summary["forward_tokens"] == meter.tokens


def test_row_that_always_breaks_the_engine_is_isolated_and_can_be_retried(make_job, run, tokenizer, tmp_path):
    job = make_job({"prompt": [*nested_prompts()[:5], "Boom~"]})
    expected, [poison] = run(job).results["output"], tokenizer.encode("~")
    with pytest.MonkeyPatch.context() as patch:
        break_steps(patch, lambda _, engine: any(poison in request.prompt for request in engine._scheduler.waiting))
        results = run(job, tmp_path / "out").results
    assert results["error_code"].to_list() == [None] * 5 + ["worker_died"]
    assert "row 5" in results["error"][5] and "fell off the bus" in results["error"][5]
    assert results["output"][:5].equals(expected[:5])
    assert run(job, tmp_path / "out", retry_failed=True).results["output"].equals(expected)


def test_a_faulted_gpu_in_this_process_ends_the_run_with_advice(monkeypatch):
    def fault(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr("prefixflow.pipeline.backends.engine.executor.Worker", lambda *_: SimpleNamespace(work=fault))
    executor = LocalExecutor(SimpleNamespace(device="cuda:0"))
    monkeypatch.setattr("torch.cuda.synchronize", lambda _: None)
    executor.start(0)
    assert isinstance(executor.receive()[1], Death)
    monkeypatch.setattr("torch.cuda.synchronize", fault)
    executor.start(0)
    with pytest.raises(RunError, match=r"illegal memory access.*no new engine can start here.*--isolate off"):
        executor.receive()
    executor = LocalExecutor(SimpleNamespace(device="mps"))
    executor.start(0)
    assert isinstance(executor.receive()[1], Death)


def test_engine_that_never_works_ends_the_run(make_job, run, monkeypatch):
    monkeypatch.setattr("prefixflow.pipeline.backends.engine.dispatcher._HOPELESS", 3)
    break_steps(monkeypatch, lambda *_: True)
    with pytest.raises(RunError, match=r"without giving an answer.*fell off the bus"):
        run(make_job({"prompt": nested_prompts()}))
