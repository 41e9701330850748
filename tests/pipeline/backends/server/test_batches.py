import pytest

from prefixflow.pipeline import JobError, RunError, plan_job, run_job
from prefixflow.pipeline.backends.server import batch_apis, batches
from tests.stand_ins import Refusal, plain_answer

both = pytest.mark.parametrize("model", ["gpt-4o-mini", "claude-sonnet-4-5"])


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(batches, "_ARRIVAL_SECONDS", 0.05)
    for api in (batch_apis.OpenAIBatches, batch_apis.AnthropicBatches):
        monkeypatch.setattr(api, "most_requests", 12)


def is_right(run, job):
    return run.results["answer"].to_list() == [plain_answer(question, None) for question in job.input["question"]]


@both
def test_a_job_is_split_collected_and_billed_at_batch_rates(serve, questions, tmp_path, model):
    stand_in, keys = serve(model, {"batch": True})
    job, created = questions(keys), []
    stand_in.on_call = lambda method, path: created.append(path) if (method, path[-7:]) == ("POST", "batches") else None
    expected = plan_job(job).server
    run = run_job(job, tmp_path / "run")
    assert is_right(run, job)
    assert len(created) == 3
    assert stand_in.usd == pytest.approx(run.summary["usd"]) == run.summary["server"]["usd_at_most"]
    assert stand_in.usd == pytest.approx(expected["usd"], rel=0.05)
    assert not (stand_in.files if model.startswith("gpt") else stand_in.batches)


@both
@pytest.mark.parametrize("step", ["before submit", "after submit", "after poll", "before delete"])
def test_a_killed_run_finds_its_batches_and_submits_none_twice(serve, questions, tmp_path, monkeypatch, model, step):
    stand_in, keys = serve(model, {"batch": True})
    job, (when, name) = questions(keys, words=20), step.split()
    api = batch_apis.OpenAIBatches if model.startswith("gpt") else batch_apis.AnthropicBatches
    run_job(questions(keys, documents=1, each=12, words=40), tmp_path / "another job")
    before, real, calls = stand_in.counts["lines"], getattr(api, name), []

    def dying(*arguments):
        calls.append(name)
        result = None if len(calls) == 2 and when == "before" else real(*arguments)
        if len(calls) == 2:
            raise Killed
        return result

    monkeypatch.setattr(api, name, dying)
    with pytest.raises(Killed):
        run_job(job, tmp_path / "run", cache="prefix")
    assert is_right(run_job(job, tmp_path / "run", cache="prefix"), job)
    assert stand_in.counts["lines"] - before == 30


@both
def test_lost_replies_expired_lines_and_a_refused_field(serve, questions, tmp_path, model):
    stand_in, keys = serve(model, {"batch": True})
    job, faults = questions(keys, words=20), ["cut", None, "cut"]

    def check(body):
        if "temperature" in body and stand_in.counts["lines"] <= 12:
            raise Refusal(400, "temperature is not supported")

    stand_in.check, stand_in.lose = check, {14, 29}
    stand_in.on_call = lambda _, path: faults.pop() if faults and path.endswith("batches") else None
    assert is_right(run_job(job, tmp_path / "run"), job)
    assert stand_in.counts["billed"] == 30


def test_a_full_queue_gets_smaller_batches(serve, questions, tmp_path):
    stand_in, keys = serve("gpt-4o-mini", {"batch": True})
    stand_in.most_queued, job = 7, questions(keys, documents=3, words=20)
    assert is_right(run_job(job, tmp_path / "run"), job)
    assert stand_in.counts["billed"] == 18


def test_paid_batches_outlast_a_line_without_credit_and_a_change_of_mind(serve, questions, tmp_path, monkeypatch):
    stand_in, keys = serve("gpt-4o-mini", {"batch": True})
    job = questions(keys, documents=1, words=20)

    def check(_):
        if stand_in.counts["lines"] == 3:
            raise Refusal(400, "Your credit balance is too low")

    stand_in.check = check
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(batch_apis.OpenAIBatches, "poll", lambda *_: (_ for _ in ()).throw(Killed))
        run_job(job, tmp_path / "run", cache="prefix")
    with pytest.raises(JobError, match="without --overwrite"):
        run_job(job, tmp_path / "run", cache="prefix", overwrite=True)
    with pytest.raises(JobError, match="put 'batch: true' back"):
        run_job(job, tmp_path / "run", cache="prefix", server=keys["server"] | {"batch": False})
    with pytest.raises(RunError, match="used up"):
        run_job(job, tmp_path / "run", cache="prefix")
    assert is_right(run_job(job, tmp_path / "run", cache="prefix"), job)
    assert stand_in.counts["billed"] == 6
