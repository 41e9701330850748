"""What a response that is no answer calls for."""

import re
from collections.abc import Collection
from enum import Enum, auto

from prefixflow.pipeline.backends.server.clients import Response
from prefixflow.pipeline.errors import JobError, RunError

_NO_MONEY = re.compile(r"(?i)insufficient_quota|credit balance|billing_(hard_limit|error|not_active)")
_NO_MODEL = re.compile(r"(?i)model_not_found|model.{0,200}(does not exist|not found)|invalid model")
_TOO_LONG = re.compile(r"(?i)context[ _](length|size|window)|too long|max_(completion_)?tokens.{0,30}too large")
_SCHEMA_FIELDS = {"response_format", "output_config"}
_OF_A_SCHEMA = re.compile(r"(?i)schema|grammar|structured")


class Verdict(Enum):
    SLOW_DOWN = auto()
    UNREACHABLE = auto()
    """Another try costs the request nothing, since the fault is not its own."""
    FAILED = auto()
    TOO_LONG = auto()
    REJECTED = auto()


def verdict(response: Response, address: str, model: str) -> Verdict:
    """Raises `JobError` or `RunError` for what no other request would get past."""
    status, text = response.status, response.content.decode(errors="replace")
    if status in (401, 403):  # Its words may quote a part of the key.
        raise JobError(f"{address} refuses the key (status {status}). Check the variable that holds it.")
    if status == 402 or (status in (400, 429) and _NO_MONEY.search(text)):
        raise RunError(f"the quota or credit at {address} is used up: {response.complaint}")
    if status in (404, 405) or (status == 400 and _NO_MODEL.search(text)):
        hint = "Check the model's name, and that a URL ends as its API does, often in /v1."
        raise JobError(f"{address} does not serve the model {model} (status {status}): {response.complaint} {hint}")
    if status and 300 <= status < 400:
        raise JobError(f"{address} redirects elsewhere, and text goes only to the server that the job names")
    if status == 429:
        return Verdict.SLOW_DOWN
    if not response.was_sent or status in (502, 503, 529):
        return Verdict.UNREACHABLE
    if status is None or status in (200, 408, 409) or status >= 500:
        return Verdict.FAILED
    return Verdict.TOO_LONG if status == 413 or _TOO_LONG.search(text) else Verdict.REJECTED


def refused_field(response: Response, optional: Collection[str]) -> str | None:
    """The field of ours that a rejection is about, if any."""
    text = response.content.decode(errors="replace")
    named = (field for field in sorted(optional) if field in text)
    return next(named, None) or next((f for f in _SCHEMA_FIELDS & set(optional) if _OF_A_SCHEMA.search(text)), None)


def is_constraint(field: str) -> bool:
    return field in _SCHEMA_FIELDS
