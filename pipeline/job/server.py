"""The key `server`, in a job or in a task. See docs/servers.md."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, field_validator, model_validator

from prefixflow.pipeline.job.sampling import as_list
from prefixflow.pipeline.validation import PathText, Settings

LOCAL = "local"
PROVIDERS = ("openai", "anthropic")


class Server(Settings):
    url: Annotated[tuple[str, ...], BeforeValidator(as_list), Field(min_length=1)]
    """`openai`, `anthropic`, `local`, or the URL of a server with OpenAI's chat API, or a list of its replicas."""
    batch: bool = False
    """Use the provider's Batch API, which costs less and can take a day."""
    concurrency: PositiveInt | None = None
    """The most requests in flight. Below it, the level is found while running."""
    requests_per_minute: PositiveFloat | None = None
    tokens_per_minute: PositiveFloat | None = None
    tokenizer: PathText | None = None
    """A hub name or a folder with the model's tokenizer.json, for counting tokens before they are sent."""
    price: PathText | None = None
    """`PROVIDER:MODEL` or a file of rates. By default a provider's own for this model."""
    api_key_env: Annotated[str, Field(pattern=r"^PREFIXFLOW_\w+$")] | None = None
    """The variable that holds the key. Its name starts with PREFIXFLOW_, so a job can send no other secret."""

    @property
    def provider(self) -> Literal["openai", "anthropic"] | None:
        return "openai" if self.url == ("openai",) else "anthropic" if self.url == ("anthropic",) else None

    @model_validator(mode="before")
    @classmethod
    def _url_alone(cls, data: Any) -> Any:
        return {"url": data} if isinstance(data, str | list | tuple) else data

    @field_validator("url")
    @classmethod
    def _is_known(cls, urls: tuple[str, ...]) -> tuple[str, ...]:
        if len(urls) == 1 and urls[0] in (*PROVIDERS, LOCAL):
            return urls
        for parts in map(urlsplit, urls):
            if parts.username or parts.password or parts.query:
                raise ValueError("a server's URL holds no login or query: put its key in PREFIXFLOW_API_KEY")
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("expected openai, anthropic, local, or URLs such as http://localhost:8000/v1")
        return tuple(dict.fromkeys(url.rstrip("/") for url in urls))

    @model_validator(mode="after")
    def _keys_go_together(self) -> Self:
        if self.url == (LOCAL,) and (others := sorted(self.model_fields_set - {"url"})):
            raise ValueError(f"'{others[0]}' is for a server, and does nothing with `local`")
        if self.batch and not self.provider:
            raise ValueError("'batch' is for openai and anthropic")
        paces = ("concurrency", "requests_per_minute", "tokens_per_minute") if self.batch else ()
        for name in filter(self.model_fields_set.__contains__, paces):
            raise ValueError(f"'{name}' does nothing with 'batch'")
        return self
