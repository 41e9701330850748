"""A back end that is no engine, and two models in one job, with nothing changed above the interface."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from prefixflow.pipeline import Job
from prefixflow.pipeline.backends.backend import Progress
from prefixflow.pipeline.models.model import Model
from prefixflow.pipeline.prompts.provider import ProviderChat, RoughTokenizer
from prefixflow.pipeline.records import Answer


class Parrot:
    """It reads messages, as a server does, and answers the last with `reply`."""

    def __init__(self, name, reply, date):
        self.model = Model(name=name, version=name, chat=ProviderChat(RoughTokenizer(), date), reads_messages=True)
        self.reply, self.heard = reply, []

    def expect(self, traffic):
        return None

    @contextmanager
    def start(self, attempt):
        yield SimpleNamespace(wait_until_ready=lambda: None, dispatch=self.dispatch)

    def dispatch(self, work):
        requests = (request for shard in work.pending for request in work.take(shard))
        return SimpleNamespace(order=work.pending, advance=lambda: Progress(self.answer_alone([next(requests)])))

    def answer_alone(self, requests):
        self.heard += [json.loads(request.conversation)[0][-1]["content"] for request in requests]
        return [
            Answer(*each.origin(), text=self.reply(text), key=each.key, prompt_tokens=each.length)
            for each, text in zip(requests, self.heard[-len(requests) :], strict=True)
        ]


@pytest.fixture
def parrots(monkeypatch):
    made = {}

    def choose(job, options, tasks, date, kept, **_):
        made.update(loud=Parrot("loud", str.upper, date), back=Parrot("back", lambda text: text[::-1], date))
        return {task: made[task.partition("_")[0]] for task in tasks.columns}

    monkeypatch.setattr("prefixflow.pipeline.run.checked_job.choose_backends", choose)
    return made


def test_two_models_answer_each_other_and_their_answers_are_stored_apart(parrots, run):
    tasks = {"loud": "{{ text }}", "back": "{{ text }}", "back_again": "{{ loud }}!", "loud_again": "{{ back_again }}x"}
    job = Job(input={"text": ["ab", "cd", "ab"]}, tasks=tasks)
    rows = [("AB", "ba", "!BA", "!BAX"), ("CD", "dc", "!DC", "!DCX")]
    assert run(job, cache="all").results.select(*tasks).rows() == [*rows, rows[0]]
    assert sorted(parrots["loud"].heard) == ["!BAx", "!DCx", "ab", "cd"]
    assert sorted(parrots["back"].heard) == ["AB!", "CD!", "ab", "cd"]
