import asyncio

import pytest
from prefect.states import Completed

from prefixflow.flows.failures import failed_state, result_of
from prefixflow.pipeline import JobError


def test_a_result_and_an_error_come_back_under_a_running_event_loop():
    async def notebook():
        assert result_of(lambda: Completed(data=7)) == 7
        with pytest.raises(JobError, match="details may quote the input"):
            result_of(lambda: failed_state(JobError("a row")), full_error=False)

    asyncio.run(notebook())
