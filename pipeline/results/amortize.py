"""Who paid for what: each computed token divided among the requests that used it.

A request computes one span of tokens, and reads the beginnings of other requests' spans.
"""

import polars as pl

SPAN_COLUMNS = ("span", "computed_tokens", "used_spans", "used_lengths")


def amortize(entries: pl.DataFrame) -> pl.DataFrame:
    """`shared_tokens` and `amortized_tokens` for each row of `entries`, which has `SPAN_COLUMNS`, in its order."""
    requests = entries.lazy().with_row_index("request")
    own = requests.select("request", "span", length="computed_tokens").drop_nulls()
    borrowed = (
        requests.filter(pl.col("used_spans").list.len() > 0)
        .select("request", span="used_spans", length="used_lengths")
        .explode("span", "length")
        .join(own, on="span", how="semi")  # What no stored request computed costs nobody anything.
    )
    uses = pl.concat([own, borrowed])

    # Between one length in use and the next, the same requests use every token.
    width = pl.col("length") - pl.col("length").shift(fill_value=0)
    users = pl.col("len").cum_sum(reverse=True)
    shares = (
        uses.group_by("span", "length")
        .len()
        .sort("span", "length")
        .select("span", "length", share=(width / users).cum_sum().over("span"))
    )
    amortized = uses.join(shares, on=["span", "length"]).group_by("request").agg(amortized_tokens=pl.sum("share"))
    shared = borrowed.group_by("span").agg(shared_tokens=pl.max("length"))
    return (
        requests.join(shared, on="span", how="left")
        .join(amortized, on="request", how="left")
        .sort("request")
        .select(pl.col("shared_tokens", "amortized_tokens").fill_null(0))
        .collect()
    )
