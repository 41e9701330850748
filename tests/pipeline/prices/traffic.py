"""Prompts of token ids as the planner would log them."""

import numpy as np
from more_itertools import chunked

from prefixflow.pipeline.planning.columns import RequestColumns
from prefixflow.pipeline.planning.front_coding import with_shared
from prefixflow.pipeline.planning.traffic import TrafficLog
from prefixflow.pipeline.records import Request, packed


def in_tree_order(prompts, output=0):
    """Parts of up to four requests, with what each shares with the one before."""
    settings = {"task": "a", "decoding": "{}", "max_tokens": output, "seed": 0}
    order = sorted(range(len(prompts)), key=prompts.__getitem__)
    requests = [Request(i, i, prompt=packed(prompts[i]), **settings) for i in order]
    for part in chunked(with_shared(requests), 4):
        yield RequestColumns.of([request for request, _ in part]), np.array([shared for _, shared in part])


def traffic_of(prompts, output=0):
    log = TrafficLog()
    for part, shared in in_tree_order(prompts, output):
        log.add(part, shared)
    return log.traffic()
