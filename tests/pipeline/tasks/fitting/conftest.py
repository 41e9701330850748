from dataclasses import asdict
from types import SimpleNamespace

import pytest

from prefixflow.pipeline.backends.engine.worker import Worker
from prefixflow.pipeline.records import Origin


@pytest.fixture
def model(monkeypatch, tokenizer):
    """Keeps each request that the engine ran in `asked`. What `write` returns for one replaces the model's text."""
    model = SimpleNamespace(asked=[], write=lambda request: None, finish_reason="stop")
    answer_of = Worker._answer

    def watched(self, request, completion):
        entry, ids = answer_of(self, request, completion), request.tokens().tolist()
        seen = SimpleNamespace(
            **asdict(Origin(*request.origin())), ids=ids, text=tokenizer.decode(ids), max_tokens=request.max_tokens
        )
        model.asked.append(seen)
        if (text := model.write(seen)) is not None:
            entry.text, entry.finish_reason = text, model.finish_reason
        return entry

    monkeypatch.setattr(Worker, "_answer", watched)
    return model
