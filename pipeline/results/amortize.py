"""Who paid for what: each computed token divided among the requests that used it.

A request computes one span of tokens, and reads the beginnings of other requests' spans. The stored answers are read a
file at a time, and only a few numbers are kept for each.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prefixflow.pipeline.progress import counting

Numbers = np.ndarray[Any, np.dtype[Any]]

_LENGTH_BITS = 32
_LENGTH = (1 << _LENGTH_BITS) - 1
_NONE = np.empty(0, np.int64)


class _Uses(NamedTuple):
    """A use is one number: the span's place among all spans, and then the length that is used."""

    order: Numbers
    """Of each answer in a file."""
    request: Numbers
    """For each use, the answer's place in the file."""
    use: Numbers
    own: int
    """So many of the first uses are by the request that computed the span."""


def amortize(rounds: Sequence[Sequence[Path]]) -> list[tuple[Numbers, Numbers]]:
    """From each round's files of answers, its `shared_tokens` and `amortized_tokens` in input order."""
    files = [path for paths in rounds for path in paths]
    spans = np.unique(np.concatenate([_NONE, *(_read(path, "span")["span"].drop_null().to_numpy() for path in files)]))
    shared, tallies = np.zeros(len(spans), np.int64), [(_NONE, _NONE)]
    for uses in _uses(files, spans):
        np.maximum.at(shared, uses.use[uses.own :] >> _LENGTH_BITS, uses.use[uses.own :] & _LENGTH)
        tallies.append(np.unique(uses.use, return_counts=True))
    distinct, places = np.unique(np.concatenate([use for use, _ in tallies]), return_inverse=True)
    shares = _shares(distinct, np.bincount(places, np.concatenate([counts for _, counts in tallies])))
    del tallies, places

    results = []
    for paths in rounds:
        parts: list[tuple[Numbers, Numbers, Numbers]] = [(_NONE, _NONE, np.empty(0))]
        for order, request, use, own in _uses(paths, spans):
            reused = np.zeros(len(order), np.int64)
            reused[request[:own]] = shared[use[:own] >> _LENGTH_BITS]
            parts.append((order, reused, np.bincount(request, shares[distinct.searchsorted(use)], len(order))))
        orders, *columns = map(np.concatenate, zip(*parts, strict=True))
        in_order = orders.argsort()
        results.append((columns[0][in_order], columns[1][in_order]))
    return results


def _shares(uses: Numbers, counts: Numbers) -> Numbers:
    """What each of these sorted uses costs. Between one length and the next, the same requests use every token."""
    table = pl.DataFrame({"span": uses >> _LENGTH_BITS, "length": uses & _LENGTH, "count": counts})
    is_first = pl.col("span").ne_missing(pl.col("span").shift())
    width = pl.col("length") - pl.when(is_first).then(0).otherwise(pl.col("length").shift())
    table = table.with_columns(step=width / pl.col("count").cum_sum(reverse=True).over("span"))
    return table.select(pl.col("step").cum_sum().over("span")).to_series().to_numpy()


def _uses(files: Sequence[Path], spans: Numbers) -> Iterator[_Uses]:
    for path in counting(files, "Dividing shared tokens", "shards"):
        table = _read(path, "order", "span", "computed_tokens", "used_spans", "used_lengths")
        owners = np.flatnonzero(table["span"].is_valid().to_numpy())
        request, span, length = (
            np.concatenate([own, borrowed.to_numpy()])
            for own, borrowed in (
                (owners, pc.list_parent_indices(table["used_spans"])),
                (table["span"].drop_null().to_numpy(), pc.list_flatten(table["used_spans"])),
                (table["computed_tokens"].to_numpy()[owners], pc.list_flatten(table["used_lengths"])),
            )
        )
        place = spans.searchsorted(span)
        # What no stored request computed costs nobody anything.
        known = place < spans.searchsorted(span, "right")
        yield _Uses(table["order"].to_numpy(), request[known], (place << _LENGTH_BITS | length)[known], len(owners))


def _read(path: Path, *columns: str) -> pa.Table:
    with pq.ParquetFile(path) as file:
        return file.read(list(columns), use_threads=False)
