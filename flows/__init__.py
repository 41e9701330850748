"""Run a job as a Prefect flow."""

import os

# Prefect's client reports usage as it is imported unless this is set, and has no setting of its own for that.
os.environ.setdefault("DO_NOT_TRACK", "1")

from prefixflow.flows.batch import batch_flow
from prefixflow.flows.failures import FailedRowsError

__all__ = ["FailedRowsError", "batch_flow"]
