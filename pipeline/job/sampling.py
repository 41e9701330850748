"""The sampling settings that a job, a task or a row may give."""

import hashlib
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveInt

from prefixflow.pipeline.validation import Settings


def hashed_seed(source: object) -> int:
    """The same in every process, unlike `hash`."""
    return int.from_bytes(hashlib.sha256(ascii(source).encode()).digest()[:8], signed=True)


def as_list(value: Any) -> Any:
    """One text where a list of them may stand."""
    return [value] if isinstance(value, str) else value


class SamplingSettings(Settings):
    """None leaves a setting to the level above, and in the end to its default."""

    max_tokens: PositiveInt | None = None
    """The longest answer, its end token included."""
    temperature: Annotated[float, Field(ge=0)] | None = None
    """Decoding is greedy unless this is above 0."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    """Picks the draws. Under a job's or a task's, each row still has its own."""
    stop: Annotated[list[Annotated[str, Field(min_length=1)]] | None, BeforeValidator(as_list)] = None
    """Texts that end the answer. They are not part of it."""
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None

    def given(self) -> dict[str, Any]:
        return self.model_dump(include=set(SamplingSettings.model_fields), exclude_none=True)

    def request_defaults(self) -> dict[str, Any]:
        """For rows that are finished requests. The seed is left out, so that a row's own can be told from it."""
        return {name: value for name, value in self.given().items() if name != "seed"}
