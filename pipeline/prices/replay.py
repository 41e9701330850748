"""Replays requests against a provider's cache, one after another at a steady pace."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from prefixflow.engine.step import Indices
from prefixflow.pipeline.planning.branches import Branch
from prefixflow.pipeline.planning.traffic import Traffic
from prefixflow.pipeline.prices.catalog import CacheRules

_LEAST_STEP = 64
"""Nobody sets a breakpoint for fewer tokens than this, such as a word that some questions happen to begin with."""


class Usage(NamedTuple):
    """For each request, in tree order. The rest of its prompt is billed as plain input."""

    read: Indices
    written: Indices


def replay(traffic: Traffic, rules: CacheRules, sequence: Iterable[int]) -> Usage:
    """`sequence` is the order of sending. A prefix lives for the time to live after each request that has it."""
    usage = Usage(np.zeros_like(traffic.length), np.zeros_like(traffic.length))
    lifetime = rules.ttl_seconds * rules.requests_per_minute / 60
    last_sent: dict[Branch, int] = {}
    stored: set[Branch] = set()
    lengths = traffic.length.tolist()
    for now, request in enumerate(sequence):
        branches = list(_cacheable(traffic.deepest[request], rules.minimum_tokens))
        if rules.breakpoints:
            branches = _breakpoints(branches, rules)[: rules.breakpoints]
        hits = alive = [branch for branch in branches if branch in last_sent and now - last_sent[branch] <= lifetime]
        if rules.hits_from_third:
            stored.difference_update(branches[: len(branches) - len(alive)])
            hits = [branch for branch in alive if branch in stored]
            stored.update(alive[:1], (branch for branch in branches[:1] if branch.end == lengths[request]))
        read = hits[0].end if hits else 0
        last_sent |= dict.fromkeys(branches, now)

        cached = (branches[0].end if branches else 0) if rules.breakpoints else lengths[request]
        read, cached = (tokens - tokens % rules.block_tokens for tokens in (read, cached))
        usage.read[request] = read = read if read >= rules.minimum_tokens else 0
        usage.written[request] = cached - read if cached >= rules.minimum_tokens else 0
    return usage


def _cacheable(branch: Branch, minimum: int) -> Iterator[Branch]:
    while branch.parent and branch.end >= minimum:
        yield branch
        branch = branch.parent


def is_worth_marking(end: int, above: int, rules: CacheRules) -> bool:
    """Whether a shared prefix of `end` tokens gets a breakpoint, where the one before it is at `above`."""
    return end >= rules.minimum_tokens and end - above >= _LEAST_STEP


def _breakpoints(branches: list[Branch], rules: CacheRules) -> list[Branch]:
    """Where a careful user would mark a request: at the ends of the long parts that it shares. Deepest first."""
    marked: list[Branch] = []
    for branch in reversed(branches):
        if is_worth_marking(branch.end, marked[-1].end if marked else 0, rules):
            marked.append(branch)
    return marked[::-1]
