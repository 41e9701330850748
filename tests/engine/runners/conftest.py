import pytest

from prefixflow.engine.runners import kernel_checks


@pytest.fixture
def short_probe(monkeypatch):
    """The check at start-up runs on few keys, since the interpreter takes seconds over the real one."""
    step = kernel_checks.made_up_step(4, [kernel_checks.Row(2, 1)])
    monkeypatch.setattr(kernel_checks, "made_up_step", lambda prefix, rows: step)
