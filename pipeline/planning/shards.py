"""Cuts requests in tree order into shards."""

from collections.abc import Iterable, Iterator

from prefixflow.pipeline.records import TOKEN_BYTES, Planned

SHARD_SECONDS = 60
_MAX_REQUESTS = 8192
_MAX_PROMPT_BYTES = 64 << 20


def cut_shards(requests: Iterable[tuple[Planned, int]], rows: int | None, tokens: float) -> Iterator[list[Planned]]:
    """Shards of exactly `rows` requests, or else of about `tokens` tokens of work, ending where least is shared.

    Each request comes with the number of tokens that it shares with the one before.
    """
    shard: list[tuple[Planned, int]] = []
    fill = 0.0
    for request, shared in requests:
        shard.append((request, shared))
        if rows is None:
            fill += _share_of_shard(request, shared, tokens)
        if len(shard) > 1 and (len(shard) > rows if rows else fill > 1):
            end = rows or min(reversed(range(len(shard) // 2, len(shard))), key=lambda index: shard[index][1])
            yield [request for request, _ in shard[:end]]
            shard = shard[end:]
            fill = sum(_share_of_shard(request, shared, tokens) for request, shared in shard)
    if shard:
        yield [request for request, _ in shard]


def _share_of_shard(request: Planned, shared: int, tokens: float) -> float:
    """By the scarcest of time, memory and count."""
    work = len(request.prompt) // TOKEN_BYTES - shared + request.max_tokens
    return max(work / tokens, len(request.prompt) / _MAX_PROMPT_BYTES, 1 / _MAX_REQUESTS)
