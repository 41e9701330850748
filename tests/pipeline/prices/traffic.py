"""Prompts of token ids as the planner would log them."""

import numpy as np

from prefixflow.pipeline.planning.front_coding import with_shared
from prefixflow.pipeline.planning.traffic import TrafficLog
from prefixflow.pipeline.records import Request


def in_tree_order(prompts, output=0):
    """Each request, and what it shares with the one before."""
    settings = {"task": "a", "decoding": "{}", "max_tokens": output, "seed": 0}
    order = sorted(range(len(prompts)), key=prompts.__getitem__)
    return with_shared(Request(order=i, row=i, prompt=np.array(prompts[i], ">i4").tobytes(), **settings) for i in order)


def traffic_of(prompts, output=0):
    log = TrafficLog()
    for request, shared in in_tree_order(prompts, output):
        log.add(request, shared)
    return log.traffic()
