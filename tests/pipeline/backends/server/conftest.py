import random
from contextlib import ExitStack

import polars as pl
import pytest

from prefixflow.pipeline import Job
from tests import stand_ins
from tests.stand_ins import Anthropic, OpenAI, OwnServer, Rates

PROVIDERS = {
    "gpt-4o-mini": (OpenAI, "openai", Rates(0.15, 0.6, 0.075, 0.15, block=128)),
    "claude-sonnet-4-5": (Anthropic, "anthropic", Rates(3, 15, 0.3, 3.75)),
    "explicit": (OpenAI, "openai", Rates(2, 8, 0.2, 2.5, lifetime=1800)),
}
_EXPLICIT_RATES = "{input: 2, output: 8, cache_read: 0.2, cache_write: 2.5, minimum_tokens: 1024, breakpoints: 4}"
_WORDS = ["the", "lease", "runs", "until", "spring", "and", "each", "tenant", "pays", "rent", "for", "one", "room"]


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Starts a stand-in, and gives it with the keys of a job for it. No other address is reachable by name."""
    for name in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{name}_BASE_URL", "http://127.0.0.1:9")
        monkeypatch.setenv(f"{name}_API_KEY", stand_ins.KEY)

    def start(model="own", server=(), **settings):
        own = {"tokenizer": str(stand_ins.tokenizer_folder())}
        if model == "own":
            stand_in = stack.enter_context(OwnServer(**settings))
            (rates := tmp_path / "own.yaml").write_text("{input: 1, output: 2, cache_read: 0.1}")
            return stand_in, {
                "model": model,
                "server": {"url": stand_in.url, "price": str(rates), **own, **dict(server)},
            }
        kind, provider, rates = PROVIDERS[model]
        stand_in = stack.enter_context(kind(rates, **settings))
        monkeypatch.setenv(f"{provider.upper()}_BASE_URL", stand_in.url)
        if model == "explicit":
            (tmp_path / "rates.yaml").write_text(_EXPLICIT_RATES)
            own["price"] = str(tmp_path / "rates.yaml")
        return stand_in, {"model": model, "server": {"url": provider, **own, **dict(server)}}

    with ExitStack() as stack:
        yield start


def prose(seed, words):
    own = random.Random(seed)
    return "\n".join(" ".join(own.choices(_WORDS, k=20)) + "." for _ in range(words // 20))


@pytest.fixture
def questions():
    """A job that asks several questions of each document, in a shuffled table."""

    def make(keys, documents=5, each=6, words=1400, **task):
        rows = [(prose(d, words), f"Question {q} about lease {d}?") for d in range(documents) for q in range(each)]
        random.Random(0).shuffle(rows)
        table = pl.DataFrame(rows, ["text", "question"], orient="row")
        tasks = {"answer": {"prompt": "{{ question }}", "max_tokens": 10, **task}}
        return Job(input=table, document="text", tasks=tasks, **keys)

    return make
