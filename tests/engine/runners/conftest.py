import pytest

from prefixflow.engine.runners import startup
from prefixflow.engine.runners.probe import Probe


@pytest.fixture
def short_probe(monkeypatch):
    """The check at start-up runs on a few tokens, since the interpreter takes seconds over the real one."""
    monkeypatch.setattr(startup, "Probe", lambda vocabulary, dtype, **_: Probe(vocabulary, dtype, prefix=2, suffix=1))
