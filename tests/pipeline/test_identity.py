"""Whatever of a job is changed, a run that may reuse all that earlier ones stored answers as a fresh run does."""

import datetime
import json
import os
import random
import shutil
from types import SimpleNamespace

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from safetensors.torch import load_file, save_file

from prefixflow.pipeline import Job, JobError, run_job
from prefixflow.pipeline.caches import prefixes
from tests.adapters import save_adapter
from tests.pipeline.tasks.fitting.texts import report
from tests.tiny import CHATML, save_model

MONDAY = datetime.date(2031, 3, 3)
TEMPLATE = CHATML + "{{ mood }}{{ strftime_now('%a') }}"


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(day=MONDAY)
    calendar = SimpleNamespace(date=SimpleNamespace(today=lambda: clock.day))
    monkeypatch.setattr("prefixflow.pipeline.run.checked_job.datetime", calendar)
    return clock


class Inputs:
    """A job of every kind of task, below a prefix that is long enough to be stored."""

    def __init__(self, folder, clock):
        self.folder, self.clock, self.model = folder, clock, save_model(folder / "model", window=1024)
        self.rows = [{"key": key, "text": f"Note {key}."} for key in "abcd"]
        self.write("model/chat_template.jinja", TEMPLATE)
        self.write("context.txt", report(16))
        self.write("examples.jsonl", '{"user": "A bill.", "assistant": "money"}\n')
        self.tasks = {
            "reply": {"prompt": "{{ text }} {{ date.strftime('%A ') * 9 }}"},
            "draw": {"prompt": "{{ text }} Go on.", "temperature": 1.0},
            "kind": {"prompt": "{{ text }}", "labels": ["money", "post"], "examples": str(folder / "examples.jsonl")},
            "form": {"prompt": "{{ text }}", "schema": {"enum": [1, 2]}},
        }
        self.keys = {"model": self.model, "context": folder / "context.txt", "max_tokens": 4}
        self.options = {"kv_memory": "8MB", "cache_dir": folder / "cache"}

    def write(self, name, text):
        """With the old time, as an archive or an image layer leaves it."""
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        os.utime(path, (1, 1))

    def set_in(self, name, **values):
        self.write(name, json.dumps(json.loads((self.folder / name).read_text()) | values))

    def scale_a_small_tensor(self):
        tensors = load_file(file := self.model / "model.safetensors")
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        tensors["model.layers.0.input_layernorm.weight"] *= -2
        before = file.stat()
        save_file(tensors, file, {"format": "pt"})
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    def copy_the_model(self):
        self.model = shutil.copytree(self.model, self.folder / "copy", copy_function=shutil.copy)
        self.keys["model"] = self.model

    def run(self, output, **options):
        job = Job(input=pl.DataFrame(self.rows), tasks=self.tasks, **self.keys)
        return run_job(job, self.folder / output, **self.options | options)


CHANGES = {
    "weights": lambda job: job.scale_a_small_tensor(),
    "config": lambda job: job.set_in("model/config.json", rms_norm_eps=0.5),
    "end token": lambda job: job.set_in("model/generation_config.json", eos_token_id=list(range(2, 200))),
    "chat template": lambda job: job.write("model/chat_template.jinja", TEMPLATE + ":"),
    "template options": lambda job: job.keys.update(chat_template_options={"mood": "Calm"}),
    "template date": lambda job: job.keys.update(template_date="2020-04-04"),
    "adapter": lambda job: job.keys.update(adapter=save_adapter(job.model, job.folder / "adapter")),
    "model options": lambda job: job.keys.update(model_options={"rope_theta": 50.0}),
    "dtype": lambda job: job.options.update(dtype="float16"),
    "date": lambda job: setattr(job.clock, "day", MONDAY + datetime.timedelta(1)),
    "seed": lambda job: job.keys.update(seed=5),
    "id": lambda job: job.keys.update(id="key"),
    "sampling": lambda job: job.tasks["draw"].update(top_k=2),
    "limit": lambda job: job.options.update(max_tokens=7),
    "schema": lambda job: job.tasks["form"].update(schema={"enum": [3, 4]}),
    "labels": lambda job: job.tasks["kind"].update(labels=["money", "mail"]),
    "examples": lambda job: job.write("examples.jsonl", '{"user": "The rent.", "assistant": "money"}\n'),
    "context": lambda job: job.write("context.txt", report(16) + " Be brief."),
    "system": lambda job: job.keys.update(system="Be kind."),
    "input": lambda job: job.rows[1].update(text="Another."),
}


def answers(result):
    return result.results.drop("run_id", "cache", "key", "error", pl.selectors.ends_with("_tokens"), strict=False)


@pytest.fixture
def job(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(prefixes, "_LOAD_SECONDS", 0)
    monkeypatch.setattr(prefixes, "_DISK_BYTES_A_SECOND", 1e15)
    return Inputs(tmp_path, clock)


def test_after_each_change_the_answers_are_those_of_a_fresh_run(job):
    before = answers(job.run("out"))
    assert list((job.folder / "cache").glob("prefixes/*"))
    names = random.Random(0).sample(sorted(CHANGES.keys() - {"dtype", "end token"}), len(CHANGES) - 2)
    # These two come last: the one blurs a comparison, and the other leaves little to compare.
    for name in [*names, "end token", "dtype"]:
        CHANGES[name](job)
        with pytest.raises(JobError, match="holds another run"):
            job.run("out")
        reusing, fresh = job.run("out", overwrite=True), answers(job.run(f"fresh {name}", cache="prefix"))
        if name == "dtype":
            assert "exact" not in reusing.ledger["cache"] and reusing.ledger["cached_tokens"].min() == 0
        else:
            assert_frame_equal(answers(reusing), fresh, abs_tol=1e-4)
        assert not fresh.equals(before), f"{name} changed no answer, and so shows nothing"
        before = fresh


def test_results_carry_over_the_night_though_the_template_prints_the_date(job):
    del job.tasks["reply"]
    job.run("out")
    job.clock.day += datetime.timedelta(1)
    assert job.run("out").already_finished
    assert set(job.run("again", date=job.clock.day).ledger["cache"]) == {"exact"}


def test_nothing_else_keeps_a_run_a_result_or_a_prefix_from_being_reused(job, monkeypatch):
    first = job.run("out")
    job.copy_the_model()
    job.write("copy/README.md", "A model.")
    job.write("copy/checkpoint-9/config.json", "{}")
    monkeypatch.setattr("transformers.__version__", "5.99.0")
    job.options |= {"attention": "portable", "kv_memory": "9MB", "shard_rows": 2, "max_failed": 1, "device": "cpu"}
    assert job.run("out").already_finished
    assert set(job.run("again").ledger["cache"]) == {"exact"}
    job.rows = [{"text": "A new note."}]
    assert job.run("new").ledger["cached_tokens"].min() > 256 > first.ledger["cached_tokens"].min()


def test_answers_from_before_an_end_token_was_corrected_are_made_again(make_job, run, tmp_path):
    job = make_job({"prompt": ["Who?", "When?"]}, model=save_model(tmp_path / "model", eos_token_id=[0]))
    with pytest.MonkeyPatch.context() as patch:
        # As 457fd3c did, which knew only the generation config's.
        patch.setattr("prefixflow.pipeline.backends.engine.checkpoint.missing_end_tokens", lambda *_: set())
        earlier = run(job, cache="all")
        assert set(run(job, cache="all").ledger["cache"]) == {"exact"}
    with pytest.raises(JobError, match="the tokens that end an answer"):
        run(job, earlier.folder, cache="all")
    assert "exact" not in run(job, cache="all").ledger["cache"]


@pytest.mark.parametrize("output", ["out", None], ids=["a named folder", "the default folder"])
def test_a_dated_run_is_resumed_after_midnight_but_never_stands_for_another_day(
    make_job, clock, tmp_path, monkeypatch, output
):
    def run(job=None, **options):
        return run_job(job or dated, output, cache="prefix", kv_memory="4MB", **options)

    monkeypatch.chdir(tmp_path)
    dated = make_job([{"text": "a"}], tasks={"say": "{{ text }} {{ date }}"})
    monday = run()
    said = monday.results["say"]
    for name in ("summary.json", "work/round-0/plan.json", "work/round-0/answers-00000.parquet"):
        (monday.folder / name).unlink()
    clock.day += datetime.timedelta(1)
    resumed = run()
    assert (resumed.summary["run_id"], resumed.summary["date"]) == (monday.summary["run_id"], str(MONDAY))
    assert resumed.results["say"].equals(said)
    assert run(date=MONDAY).already_finished
    if output:
        with pytest.raises(JobError, match=f"the date .* --date {MONDAY}"):
            run()
    tuesday = run(overwrite=bool(output))
    assert tuesday.summary["date"] == str(clock.day) and not tuesday.results["say"].equals(said)

    run(undated := make_job([{"text": "a"}], tasks={"say": "{{ text }}"}), overwrite=True)
    clock.day += datetime.timedelta(1)
    assert run(undated).already_finished
