"""A round's prompts as text, for looking at a row. What a batch's prompts begin with is stored once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prefixflow.pipeline.planning.drafts import Draft
from prefixflow.pipeline.prompts.encoding import common_beginning
from prefixflow.pipeline.prompts.tokenizer import Tokenizer
from prefixflow.pipeline.records import Origin, schema_of
from prefixflow.pipeline.store.durable import durable
from prefixflow.pipeline.tasks.prompt import Prompt

PROMPTS = "prompts.parquet"
_KEYS = pa.schema([schema_of(Origin).field(name) for name in ("row", "task", "item", "stage")])
_SCHEMA = pa.schema([*_KEYS, ("opening", pa.dictionary(pa.int32(), pa.string())), ("rest", pa.large_string())])


@contextmanager
def prompt_writer(path: Path) -> Iterator[Callable[[Sequence[Draft]], None]]:
    with durable(path) as file, pq.ParquetWriter(file, _SCHEMA, compression="zstd", write_statistics=["row"]) as writer:

        def write(drafts: Sequence[Draft]) -> None:
            by_task: dict[str, list[tuple[Origin, str]]] = {}
            for origin, _, _, prompt, *_ in drafts:
                if isinstance(prompt, Prompt) and not origin.choice:
                    by_task.setdefault(origin.task, []).append((origin, prompt.text))
            if by_task:
                writer.write_table(pa.concat_tables(_table(*zip(*own, strict=True)) for own in by_task.values()))

        yield write


def read_prompts(work: Path, row: int) -> list[dict[str, Any]]:
    """By round. Empty for a run of a release that stored none."""
    files = sorted(work.glob(f"round-*/{PROMPTS}"), key=lambda path: (len(path.parent.name), path))
    found = [pq.read_table(file, filters=pc.field("row") == row, partitioning=None).to_pylist() for file in files]
    return [
        {"task": each["task"], "item": each["item"], "stage": each["stage"], "text": each["opening"] + each["rest"]}
        for own in found
        for each in own
    ]


def _table(origins: Sequence[Origin], escaped: Sequence[str]) -> pa.Table:
    opening = common_beginning(escaped)
    opening = opening[: opening.rfind("\n") + 1]  # Never inside the mark of an escape.
    rests = [Tokenizer.unescape(text[len(opening) :]) for text in escaped]
    same = pa.DictionaryArray.from_arrays(
        pa.repeat(pa.scalar(0, pa.int32()), len(rests)), [Tokenizer.unescape(opening)]
    )
    keys = {name: [getattr(origin, name) for origin in origins] for name in _KEYS.names}
    return pa.table({**keys, "opening": same, "rest": rests}, schema=_SCHEMA)
