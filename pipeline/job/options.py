"""How a job is run, as against what it asks."""

import datetime
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.job.sampling import as_list
from prefixflow.pipeline.job.server import Server
from prefixflow.pipeline.tables.reading import ReadingSettings
from prefixflow.pipeline.validation import PathText, Settings, explain, path_as_text

ExportFormat = Literal["jsonl", "csv", "xlsx"]


class _Flags(Settings):
    @classmethod
    def of(cls, **options: Any) -> Self:
        """Options from keywords, where None means not given. Raises `JobError`."""
        try:
            return cls(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            flagged = re.sub(r"(^|; )(\w+)(?:\.\d+)?:", lambda m: f"{m[1]}--{m[2].replace('_', '-')}:", explain(error))
            raise JobError(flagged) from None


class Pricing(_Flags):
    price: Annotated[Sequence[PathText], BeforeValidator(as_list), BeforeValidator(path_as_text)] = ()
    hourly_price: PositiveFloat | None = None


class Options(_Flags, ReadingSettings):
    output: PathText | None = None
    overwrite: bool = False
    model: PathText | None = None
    server: Server | None = None
    max_cost: Annotated[float, Field(ge=0)] | None = None
    salt: str | None = None
    """A line ahead of every prompt on a server, so that nothing that it has cached is hit."""
    input: Any = None
    limit: Annotated[int, Field(ge=0)] | None = None
    sample: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    raw: bool = False
    date: datetime.date | None = None
    cache: Literal["off", "prefix", "all"] = "all"
    cache_dir: PathText | None = None
    cache_size: Annotated[ByteSize, Field(gt=0)] = ByteSize(10**10)
    device: str | None = None
    dtype: str | None = None
    attention: Literal["auto", "portable", "native", "triton"] = "auto"
    kv_memory: Annotated[ByteSize, Field(gt=0)] | None = None
    shard_rows: PositiveInt | None = None
    isolate: Literal["auto", "on", "off"] = "auto"
    workers: PositiveInt = 1
    ray_address: str | None = None
    max_failed: str = "0"
    retry_failed: bool = False
    export: Annotated[Sequence[ExportFormat], BeforeValidator(as_list)] = ()
    flat: bool = False

    @property
    def only_plans(self) -> bool:
        return False

    @property
    def uses_ray(self) -> bool:
        return self.workers > 1 or self.ray_address is not None

    def isolates(self, device: str) -> bool:
        """Whether an engine on `device` is kept out of this process."""
        return self.isolate == "on" or (self.isolate == "auto" and device != "cpu")

    @property
    def sampling_overrides(self) -> dict[str, Any]:
        """The settings that win over those of the job, its tasks and its rows."""
        return {"max_tokens": self.max_tokens} if self.max_tokens else {}

    def tolerates(self, failed_rows: int, rows: int) -> bool:
        if self.max_failed.endswith("%"):
            return failed_rows * 100 <= float(self.max_failed[:-1]) * rows
        return failed_rows <= int(self.max_failed)

    @model_validator(mode="after")
    def _ray_picks_cards_and_isolates(self) -> Self:
        if self.uses_ray and ":" in (self.device or ""):
            raise ValueError("with several workers, pass --device cuda and pick the cards with CUDA_VISIBLE_DEVICES")
        if self.uses_ray and self.device == "mps":
            raise ValueError("--device mps takes one worker, without Ray")
        if self.uses_ray and self.isolate == "off":
            raise ValueError("--isolate off cannot go with --workers or --ray-address: each Ray worker is a process")
        return self

    @model_validator(mode="after")
    def _rows_are_picked_one_way(self) -> Self:
        if self.sample and self.limit is not None:
            raise ValueError("--limit takes the first rows and --sample takes rows at random: pass one of them")
        return self

    @model_validator(mode="after")
    def _flat_has_an_export(self) -> Self:
        if self.flat and {"csv", "xlsx"}.isdisjoint(self.export):
            raise ValueError("--flat needs --export csv or --export xlsx")
        return self

    @field_validator("cache_dir")
    @classmethod
    def _is_local(cls, folder: str | None) -> str | None:
        if folder and "://" in folder:
            raise ValueError("the cache must be a folder on this machine, not a URL")
        return folder

    @field_validator("max_failed", mode="before")
    @classmethod
    def _count_or_share(cls, value: Any) -> str:
        if not re.fullmatch(r"[0-9]+|([0-9]{1,2}(\.[0-9]+)?|100(\.0+)?)%", str(value)):
            raise ValueError(f"expected a number of rows or a share such as 2%, not {value!r}")
        return str(value)


class PlanOptions(Options):
    @property
    def only_plans(self) -> bool:
        return True
