"""What every dialect's reply is made from."""

from dataclasses import dataclass
from typing import Any

from prefixflow.pipeline.records import Answer
from prefixflow.pipeline.tasks.batch_file.request import BatchRequest

Json = dict[str, Any]


@dataclass(frozen=True)
class Reply:
    request: BatchRequest
    answers: list[Answer]
    """All that the line took, such as a summary of its earlier turns."""
    name: str
    """Unique to the run and the line."""
    model: str | None
    created: int

    @property
    def finals(self) -> list[Answer]:
        return [answer for answer in self.answers if answer.stage == "answer"]

    @property
    def prompt_tokens(self) -> int:
        return sum(answer.prompt_tokens for answer in self.answers)

    @property
    def cached_tokens(self) -> int:
        return self.prompt_tokens - sum(answer.computed_tokens for answer in self.answers)

    @property
    def completion_tokens(self) -> int:
        return sum(answer.completion_tokens for answer in self.answers)


def token_logprobs(answer: Answer) -> list[Json]:
    return [
        _described(*picked) | {"top_logprobs": [_described(*token) for token in top]}
        for picked, *top in answer.logprobs or ()
    ]


def token_text(token: bytes) -> str:
    return token.decode(errors="backslashreplace")


def _described(token: bytes, logprob: float) -> Json:
    return {"token": token_text(token), "logprob": logprob, "bytes": list(token)}
