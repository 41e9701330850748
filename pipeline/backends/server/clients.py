"""One request over HTTP, with no retries of a library's own, so that each is counted."""

import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from importlib import import_module
from typing import Any, NamedTuple, Protocol

import httpx

from prefixflow.pipeline.backends.server.dialect import Body
from prefixflow.pipeline.errors import JobError

CONNECT_SECONDS, REPLY_SECONDS = 10.0, 600.0
_DEFAULT_KEY = "PREFIXFLOW_API_KEY"
_SDKS = {"openai": "OpenAI", "anthropic": "Anthropic"}
_LONGEST_WAIT = 600.0


class Response(NamedTuple):
    status: int | None
    """None if no reply came."""
    content: bytes
    retry_after: float | None = None
    was_sent: bool = True
    """False if no connection was made, so that nothing can have been billed."""

    @property
    def may_be_billed(self) -> bool:
        """A gateway can answer with an error after the model has done the work."""
        status = self.status or 500
        return self.was_sent and (status in (200, 408) or (status >= 500 and status not in (503, 529)))

    @property
    def complaint(self) -> str:
        """The server's own words."""
        text = self.content.decode(errors="replace")
        with suppress(ValueError, AttributeError, RecursionError):
            error = (parsed := json.loads(text)).get("error", parsed)
            text = error if isinstance(error, str) else str(error.get("message") or error)
        return " ".join(text.split())[:500]

    @property
    def kind(self) -> str:
        """Without the server's words, which may quote a row."""
        return f"status {self.status}" if self.status else self.complaint

    def __str__(self) -> str:
        return f"status {self.status}: {self.complaint}" if self.status else self.complaint


class CallFailed(Exception):
    def __init__(self, response: Response) -> None:
        self.response = response


class Client(Protocol):
    address: str

    def post(self, path: str, body: Body) -> Response:
        """Any number of threads may call it."""

    def close(self) -> None: ...


class UrlClient:
    """Not OpenAI's SDK, which would send along whatever of that provider's it finds in the environment."""

    def __init__(self, url: str, key_variable: str | None) -> None:
        self.address, self._key = url, _key(key_variable) or os.environ.get(_DEFAULT_KEY, "").strip()
        self._http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(REPLY_SECONDS, connect=CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
            mounts={"http://": None},  # A proxy could read it. Of HTTPS it sees only the address.
        )

    def post(self, path: str, body: Body) -> Response:
        try:
            reply = self._http.post(path, json=body)
        except httpx.HTTPError as error:
            return _no_reply(error)
        return _response(reply.status_code, reply.content, reply.headers, self._key)

    def close(self) -> None:
        self._http.close()


class ProviderClient:
    """The provider's SDK finds its key and its address."""

    def __init__(self, provider: str, key_variable: str | None) -> None:
        try:
            self._module = module = import_module(provider)
        except ImportError:
            raise JobError(f"'server: {provider}' needs its SDK: pip install 'prefixflow[{provider}]'") from None
        usual = f"{provider.upper()}_API_KEY"
        self._key = _key(key_variable) or os.environ.get(usual, "").strip()
        if not (self._key or os.environ.get(f"{provider.upper()}_AUTH_TOKEN")):
            raise JobError(f"'server: {provider}' needs a key in the environment variable {usual}")
        self._sdk: Any = getattr(module, _SDKS[provider])(
            api_key=self._key or None,
            max_retries=0,
            timeout=module.Timeout(REPLY_SECONDS, connect=CONNECT_SECONDS),
            http_client=module.DefaultHttpxClient(follow_redirects=False),
        )
        self.address = without_login(str(self._sdk.base_url))

    def post(self, path: str, body: Body) -> Response:
        try:
            with self.calling() as sdk:
                return Response(200, sdk.post(path, body=body, cast_to=bytes))
        except CallFailed as failure:
            return failure.response

    @contextmanager
    def calling(self) -> Iterator[Any]:
        """Gives the SDK's client. Its errors become `CallFailed`."""
        try:
            yield self._sdk
        except self._module.APIStatusError as error:
            reply = error.response
            raise CallFailed(_response(reply.status_code, reply.content, reply.headers, self._key)) from None
        except self._module.APIError as error:
            raise CallFailed(_no_reply(error.__cause__ or error)) from None

    def close(self) -> None:
        self._sdk.close()


def without_login(url: str) -> str:
    return re.sub(r"(?<=//)[^/]*@|\?.*", "", url).rstrip("/")


def _key(variable: str | None) -> str:
    if variable and not os.environ.get(variable, "").strip():
        raise JobError(f"the server's 'api_key_env' names {variable}, which is not set")
    return os.environ[variable].strip() if variable else ""


def _no_reply(error: BaseException) -> Response:
    """Only the kind of error, since its text can quote a header."""
    kind = type(error).__name__
    return Response(None, kind.encode(), was_sent=not kind.startswith(("Connect", "Proxy", "LocalProtocol")))


def _response(status: int, content: bytes, headers: Mapping[str, str], key: str) -> Response:
    if status != 200 and key:
        content = content.replace(key.encode(), b"...")
    seconds = None
    if given := headers.get("retry-after"):
        with suppress(ValueError, TypeError):
            seconds = float(given) if given[0].isdigit() else parsedate_to_datetime(given).timestamp() - time.time()
    return Response(status, content, seconds and min(max(seconds, 0), _LONGEST_WAIT))
