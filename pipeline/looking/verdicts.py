"""Judges the answers of a run that has stored no verdicts: it is unfinished, or of an earlier release."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import polars as pl

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.results.metrics import Verdict, verdict
from prefixflow.pipeline.tasks.expected import expected_of

_JUDGED = {"answer": pl.String, "cell": pl.String, "expected": pl.String, "is_right": pl.Boolean}


def judge(pairs: pl.DataFrame, keys: Mapping[str, Any], classes: Sequence[str]) -> pl.DataFrame:
    """`pairs` has each `row`, its `answer` and its expected `cell` as text. `keys` are the task's."""
    distinct = pairs.drop_nulls("cell").select("answer", "cell").unique()
    decoding = Decoding(json_schema=_inline(keys["schema"], dict)) if keys.get("schema") is not None else Decoding()
    if keys.get("labels"):  # Of labels in a file, it knows those that were given.
        given = () if keys.get("multiple") else distinct["answer"].drop_nulls().unique()
        labels = tuple(
            dict.fromkeys([*(each for each in _inline(keys["labels"], list) if isinstance(each, str)), *given])
        ) or ("",)
        decoding = Decoding.of_label_list(labels) if keys.get("multiple") else Decoding(labels=labels)

    def of(answer: str | None, cell: str) -> Verdict | None:
        with suppress(RowError, ValueError):
            if keys.get("for_each") is None:
                return verdict(decoding, answer, int(cell) if classes else cell, classes)
            texts = [own if isinstance(own, str | None) else json.dumps(own) for own in json.loads(answer or "[null]")]
            found = list(filter(None, (verdict(decoding, own, expected_of(cell, at)) for at, own in enumerate(texts))))
            return Verdict(cell, all(each.is_right for each in found)) if found else None
        return None

    judged = [(*pair, *found) for pair in distinct.iter_rows() if (found := of(*pair))]
    verdicts = pl.DataFrame(judged, _JUDGED, orient="row")
    return pairs.join(verdicts, ["answer", "cell"], nulls_equal=True).select("row", "expected", "is_right")


def _inline(value: Any, kind: type) -> Any:
    """Empty where the job names a file."""
    return kind() if isinstance(value, str) else kind(value)
