"""OpenAI's and Anthropic's Batch APIs, behind one interface. Every call can raise `CallFailed`."""

import json
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, Protocol

from prefixflow.pipeline.backends.server.clients import CallFailed, ProviderClient, Response
from prefixflow.pipeline.backends.server.dialect import Body

_CLOCK_SKEW = 600
"""Seconds by which this machine's clock may be ahead of the provider's."""
_OPENAI_PATH = "/v1/chat/completions"
_ANTHROPIC_STATUS = {
    "invalid_request_error": 400,
    "billing_error": 402,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
}


class Ended(NamedTuple):
    responses: dict[str, Response]
    """By custom id. A request that expired or was canceled has none."""
    fault: str | None = None
    """Why the batch as a whole was refused."""


class BatchApi(Protocol):
    most_requests: int
    most_bytes: int

    def line(self, custom_id: str, body: Body) -> Body: ...

    def submit(self, name: str, lines: Sequence[bytes]) -> str:
        """Returns the provider's id."""

    def find(self, name: str, since: float, requests: int) -> list[str]:
        """The ids of the batches that may be the one whose submission got no reply."""

    def poll(self, batch_id: str) -> Ended | None: ...

    def delete(self, batch_id: str) -> None:
        """Remove its prompts and answers from the provider."""


class OpenAIBatches:
    most_requests, most_bytes = 50_000, 190_000_000

    def __init__(self, client: ProviderClient) -> None:
        self._client = client

    def line(self, custom_id: str, body: Body) -> Body:
        return {"custom_id": custom_id, "method": "POST", "url": _OPENAI_PATH, "body": body}

    def submit(self, name: str, lines: Sequence[bytes]) -> str:
        with self._client.calling() as sdk:
            file = sdk.files.create(file=(f"{name}.jsonl", b"\n".join(lines)), purpose="batch")
            settings = {"endpoint": _OPENAI_PATH, "completion_window": "24h", "metadata": {"prefixflow": name}}
            return str(sdk.batches.create(input_file_id=file.id, **settings).id)

    def find(self, name: str, since: float, requests: int) -> list[str]:
        with self._client.calling() as sdk:
            recent = takewhile(lambda batch: batch.created_at > since - _CLOCK_SKEW, sdk.batches.list(limit=100))
            return [batch.id for batch in recent if (batch.metadata or {}).get("prefixflow") == name]

    def poll(self, batch_id: str) -> Ended | None:
        with self._client.calling() as sdk:
            batch = sdk.batches.retrieve(batch_id)
            if batch.status == "failed":
                errors = batch.errors.data if batch.errors else None
                return Ended({}, f"{errors[0].code}: {errors[0].message}" if errors else "no reason is given")
            if batch.status not in ("completed", "expired", "cancelled"):
                return None
            files = [sdk.files.content(file).content for file in (batch.output_file_id, batch.error_file_id) if file]
        replies = ((line["custom_id"], line["response"]) for file in files for line in _lines(file))
        return Ended({name: _response(reply["status_code"], reply["body"]) for name, reply in replies if reply})

    def delete(self, batch_id: str) -> None:
        with self._client.calling() as sdk:
            batch = sdk.batches.retrieve(batch_id)
            for file in filter(None, (batch.input_file_id, batch.output_file_id, batch.error_file_id)):
                sdk.files.delete(file)


class AnthropicBatches:
    most_requests, most_bytes = 100_000, 245_000_000

    def __init__(self, client: ProviderClient) -> None:
        self._client = client

    def line(self, custom_id: str, body: Body) -> Body:
        return {"custom_id": custom_id, "params": body}

    def submit(self, name: str, lines: Sequence[bytes]) -> str:
        with self._client.calling() as sdk:
            return str(sdk.messages.batches.create(requests=list(map(json.loads, lines))).id)

    def find(self, name: str, since: float, requests: int) -> list[str]:
        """A batch carries no name here, so its size and age must do until its results show whose it is."""
        with self._client.calling() as sdk:
            listed = sdk.messages.batches.list(limit=100)
            recent = takewhile(lambda batch: batch.created_at.timestamp() > since - _CLOCK_SKEW, listed)
            return [batch.id for batch in recent if sum(batch.request_counts.to_dict().values()) == requests]

    def poll(self, batch_id: str) -> Ended | None:
        with self._client.calling() as sdk:
            if (batch := sdk.messages.batches.retrieve(batch_id)).processing_status != "ended":
                return None
            content = sdk.get(batch.results_url, cast_to=bytes)
        responses = {}
        for line in _lines(content):
            if (result := line["result"])["type"] == "succeeded":
                responses[line["custom_id"]] = _response(200, result["message"])
            elif result["type"] == "errored":
                status = _ANTHROPIC_STATUS.get(result["error"]["error"]["type"], 500)
                responses[line["custom_id"]] = _response(status, result["error"])
        return Ended(responses)

    def delete(self, batch_id: str) -> None:
        with self._client.calling() as sdk:
            sdk.messages.batches.delete(batch_id)


def _lines(content: bytes) -> Iterator[Any]:
    try:
        yield from map(json.loads, filter(None, content.splitlines()))
    except ValueError:
        raise CallFailed(Response(None, b"results that are not JSON")) from None


def _response(status: int, body: object) -> Response:
    return Response(status, json.dumps(body).encode())
