from unittest.mock import Mock

import pytest

from prefixflow.pipeline.errors import RunError, TransientError
from prefixflow.pipeline.retries import RETRY_SECONDS, retrying


@pytest.fixture
def waits(monkeypatch):
    seconds = []
    monkeypatch.setattr("time.sleep", seconds.append)
    return seconds


def test_a_step_is_tried_until_its_fault_has_passed(waits, caplog):
    retrying(Mock(side_effect=[TransientError("lost"), TransientError("busy"), None]))
    assert waits == list(RETRY_SECONDS[:2])
    assert caplog.messages == ["lost. Trying again.", "busy. Trying again."]


@pytest.mark.parametrize(("kind", "expected"), [(TransientError, RETRY_SECONDS), (RunError, ())])
def test_a_fault_that_stays_is_raised_as_it_is(waits, kind, expected):
    step = Mock(side_effect=kind("lost"))
    with pytest.raises(kind, match="lost"):
        retrying(step)
    assert (waits, step.call_count) == (list(expected), len(expected) + 1)
