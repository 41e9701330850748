"""What a round computes, and the memory that it takes, on a model that may share all, some or nothing."""

import numpy as np

from prefixflow.engine.footprint import Footprint
from prefixflow.engine.running import FIRST_ROOM
from prefixflow.pipeline.planning.traffic import Traffic

_FULL_BATCH = 256


def reused_tokens(traffic: Traffic, footprint: Footprint | None) -> int:
    """Without a footprint, what any engine could reuse. Where it is not known whether the model shares, nothing."""
    if footprint and not footprint.shares:
        return 0
    if footprint and footprint.shares_up_to:
        traffic = traffic.only(traffic.length + np.minimum(traffic.output, FIRST_ROOM) <= footprint.shares_up_to)
    return int(traffic.shared.sum())


def kv_bytes(traffic: Traffic, footprint: Footprint) -> dict[str, int]:
    """The `least` memory for KV and states with which every request runs, and what a `full_batch` takes."""
    rows = min(_FULL_BATCH, len(traffic.length)) if footprint.shares else 1
    return {
        "least": footprint.kv_memory(traffic.kv_tokens(1), states=1),
        # Each row has its own state, and a tree has fewer branch points than leaves.
        "full_batch": footprint.kv_memory(traffic.kv_tokens(rows), states=2 * rows),
    }
