"""Cuts requests in tree order into shards."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, Self

from prefixflow.engine.tree import branch_points
from prefixflow.pipeline.planning.front_coding import with_shared
from prefixflow.pipeline.records import Request

SHARD_SECONDS = 60
_MAX_REQUESTS = 8192
_MAX_PROMPT_BYTES = 64 << 20
_SHARDS_A_WORKER = 8

Ordered = tuple[Request, int]
"""A request, and the number of tokens that it shares with the one before."""


class Shard(NamedTuple):
    """A shard's size, for dividing the work."""

    requests: int
    prompt_tokens: int
    """Those to compute, on the worker that had the shard before."""
    answer_tokens: int
    opening: int
    """What its first request shares with the shard before. Any other worker computes that again."""
    forks: Sequence[int] = ()
    """Each lesser length that one of its later requests shares, in order."""

    @classmethod
    def of(cls, requests: list[Ordered]) -> Self:
        own = sum(request.length - shared for request, shared in requests)
        opening, *forks = dict.fromkeys(accumulate((shared for _, shared in requests), min))
        return cls(len(requests), own, sum(request.estimated_tokens for request, _ in requests), opening, forks)


def add_branch_points(requests: Sequence[Request], later: Sequence[Shard]) -> None:
    """To a shard's requests, from each other and from the shards that follow."""
    ahead = dict.fromkeys(accumulate((length for shard in later for length in (shard.opening, *shard.forks)), min))
    found = branch_points([shared for _, shared in with_shared(requests)], list(ahead))
    for request, points in zip(requests, found, strict=True):
        repeat = [request.length - 1] * (request.length in points)  # An equal prompt runs its last token again.
        request.branch_points = sorted({*points, *repeat, *(request.branch_points or ())})


def most_requests(requests: int, workers: int) -> int:
    """The largest default shard. Even a small job is cut finely enough for several workers to share it."""
    return _MAX_REQUESTS if workers == 1 else min(_MAX_REQUESTS, 1 + requests // (_SHARDS_A_WORKER * workers))


def cut_shards(
    requests: Iterable[Ordered], rows: int | None, tokens: float, most: int = _MAX_REQUESTS
) -> Iterator[list[Ordered]]:
    """Shards of `rows` requests, or else of about `tokens` tokens of work, ending where least is shared.

    Where tasks wait for a row's answers, its requests stay together, so that one worker has all those answers.
    """
    shard: list[Ordered] = []
    can_start: list[bool] = []
    fill, held_row, held_bytes = 0.0, -1, 0
    for request, shared in requests:
        is_tied = request.row == held_row and held_bytes < _MAX_PROMPT_BYTES
        held_row, held_bytes = (
            (held_row, held_bytes + request.size) if is_tied else (request.row if request.hold else -1, 0)
        )
        shard.append((request, shared))
        can_start.append(not is_tied)
        if rows is None:
            fill += _share_of_shard(request, shared, tokens, most)
        if not is_tied and len(shard) > 1 and (len(shard) > rows if rows else fill > 1):
            starts = [at for at in reversed(range(len(shard) // 2, len(shard))) if can_start[at]]
            end = starts[0] if rows else min(starts, key=lambda at: shard[at][1])
            yield shard[:end]
            shard, can_start = shard[end:], can_start[end:]
            fill = sum(_share_of_shard(request, shared, tokens, most) for request, shared in shard)
    if shard:
        yield shard


def _share_of_shard(request: Request, shared: int, tokens: float, most: int) -> float:
    """By the scarcest of time, memory and count."""
    work = request.length - shared + request.estimated_tokens
    return max(work / tokens, request.size / _MAX_PROMPT_BYTES, 1 / most)
