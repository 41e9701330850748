"""The columns that a partitioned folder keeps in its names, as in `day=2026-01-31/part-0.parquet`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from prefixflow.pipeline.tables.names import template_name, template_names
from prefixflow.pipeline.tables.source import Source
from prefixflow.pipeline.templates.untyped import untyped_field

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_values(inside: Path) -> dict[str, str | None]:
    pairs = (part.partition("=") for part in inside.parent.parts)
    return {unquote(key): None if value == _NULL else unquote(value) for key, sign, value in pairs if key and sign}


class PartitionSource:
    """A file with those columns, where it does not have them itself."""

    def __init__(self, file: Source, values: dict[str, str | None]) -> None:
        own = template_names(file.schema.names)
        self._file = file
        self._values = {name: value for name, value in values.items() if template_name(name) not in own}
        self.schema = file.schema
        for name in self._values:
            self.schema = self.schema.append(untyped_field(name))

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for batch in self._file.batches([column for column in columns if column not in self._values]):
            for name, value in self._values.items():
                batch = batch.append_column(name, pa.array([value] * len(batch), pa.large_string()))
            yield batch
