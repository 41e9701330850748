import pytest

from prefixflow.pipeline import retries


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr(retries, "RETRY_SECONDS", (0,) * len(retries.RETRY_SECONDS))
