"""A model on a server: what is known of it beforehand, and the connection to it."""

import datetime
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import tokenizers

from prefixflow.pipeline.backends.backend import Attempt, Workers
from prefixflow.pipeline.backends.server.anthropic_messages import AnthropicMessages
from prefixflow.pipeline.backends.server.batch_apis import AnthropicBatches, OpenAIBatches
from prefixflow.pipeline.backends.server.batches import Batches, read_batches
from prefixflow.pipeline.backends.server.branches import Branches
from prefixflow.pipeline.backends.server.clients import Client, ProviderClient, UrlClient, without_login
from prefixflow.pipeline.backends.server.connection import Connection
from prefixflow.pipeline.backends.server.dialect import Dialect
from prefixflow.pipeline.backends.server.dispatcher import Replicas
from prefixflow.pipeline.backends.server.openai_chat import OpenAIChat, OwnServerChat
from prefixflow.pipeline.backends.server.replicas import Pace, Replica
from prefixflow.pipeline.backends.server.spending import Spending
from prefixflow.pipeline.backends.server.translator import Translator
from prefixflow.pipeline.backends.server.width import Width
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.job.server import Server
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.models.model import Model
from prefixflow.pipeline.planning.traffic import Traffic
from prefixflow.pipeline.prices.catalog import CacheRules, Price, load_prices
from prefixflow.pipeline.prices.expectation import Expected, expected
from prefixflow.pipeline.prompts.provider import (
    FileTokenizer,
    ProviderChat,
    RoughTokenizer,
    TiktokenTokenizer,
    openai_encoding,
)
from prefixflow.pipeline.prompts.tokenizer import Tokenizer
from prefixflow.pipeline.records import Answer, Request
from prefixflow.pipeline.validation import user_path

logger = logging.getLogger(__name__)

_MOST_AT_A_URL, _MOST_AT_A_PROVIDER = 64, 256
"""Requests in flight to one replica. A server of one's own queues what it cannot run, and never pushes back."""
_ASSUMED_RULES = {None: CacheRules(), "openai": CacheRules(minimum_tokens=1024)}
_ASSUMED_RULES["anthropic"] = CacheRules(minimum_tokens=1024, breakpoints=4)
_SHARD_TOKENS_A_SECOND = 20_000


class ServerBackend:
    def __init__(self, name: str, server: Server, job: Job, options: Options, date: datetime.date) -> None:
        self._server, self._cap, provider = server, options.max_cost, server.provider
        self._price = price = _price(name, server, job.folder)
        self._tiers = (price.batch_tiers if price and server.batch else None) or (price.tiers if price else None)
        if options.max_cost is not None and price is None:
            raise JobError(f"--max-cost needs the rates of {name}: give them as the server's 'price'")
        self._rules = None if options.cache == "off" else _rules(server, price)
        tokenizer, counted_by = _tokenizer(name, server, job.folder)
        self._chat = ProviderChat(tokenizer, date)
        dialect = _dialect(server, job, takes_breakpoints=bool(_rules(server, price).breakpoints))
        self._translator = Translator(
            model=name,
            dialect=dialect,
            tiers=self._tiers,
            always_thinks=bool(price and price.thinking_tokens),
            constrains=not (provider and (job.shares_document or (job.system and len(job.tasks) > 1))),
            salt=f"{options.salt}\n" if options.salt else "",
        )
        self._has_heads = bool(provider) and self._translator.constrains
        own = {"chat_template_options": job.chat_template_options, "salt": options.salt}
        # Some servers answer to any name, so the address is a part of what the model is.
        addresses = [*sorted(server.url), *filter(None, [provider and os.environ.get(f"{provider.upper()}_BASE_URL")])]
        self.model = Model(
            name=name,
            version=f"{name} at {', '.join(map(without_login, addresses))}",
            chat=self._chat,
            window=int(price.window / price.token_ratio) if provider and price and price.window else None,
            tokens_per_second=_SHARD_TOKENS_A_SECOND,
            reads_messages=True,
            refusal=dialect.refusal,
            counts_spans=False,
            in_table_order=options.cache == "off",
            is_priced=price is not None,
            counted_by=counted_by,
            options={name: value for name, value in own.items() if value},
        )

    def expect(self, traffic: Traffic) -> Expected:
        return expected(traffic, self._price, self._tiers, self._rules, has_heads=self._has_heads)

    @contextmanager
    def start(self, attempt: Attempt) -> Iterator[Workers]:
        server, most = self._server, _MOST_AT_A_PROVIDER if self._server.provider else _MOST_AT_A_URL
        with ExitStack() as stack:
            kind = ProviderClient if server.provider else UrlClient
            clients: list[Client] = [kind(url, server.api_key_env) for url in server.url]
            for client in clients:
                stack.callback(client.close)
            addresses = ", ".join(client.address for client in clients)
            logger.info("Sending the prompts for %s to %s.", self.model.name, addresses)
            spending = stack.enter_context(closing(Spending(attempt, self._cap)))
            connection = Connection(attempt.name, self._translator, Branches(self._rules, self._chat), spending)
            if server.batch and isinstance(only := clients[0], ProviderClient):
                api = (OpenAIBatches if server.provider == "openai" else AnthropicBatches)(only)
                yield (batches := Batches(connection, api, attempt, addresses))
                batches.forget_collected()
            elif read_batches(attempt.folder, self.model.name):
                raise JobError("the run has batches at the provider, which are paid for: put 'batch: true' back")
            else:
                most = max(1, server.concurrency // len(clients)) if server.concurrency else most
                pace = Pace(server.requests_per_minute, server.tokens_per_minute)
                width = Width(most if server.provider else 2 * len(clients) - 1)
                yield Replicas(connection, [Replica(client, most) for client in clients], pace, width)

    def answer_alone(self, requests: list[Request]) -> list[Answer]:
        raise JobError("the semantic cache's 'verifier: model' needs exact scores, which a server cannot give")


def _price(name: str, server: Server, folder: Path) -> Price | None:
    now = datetime.datetime.now(datetime.UTC)
    if server.price:
        is_file = Path(server.price).suffix.lower() in (".yaml", ".yml", ".json")
        return load_prices([str(folder / user_path(server.price)) if is_file else server.price], now)[0]
    try:
        return load_prices([f"{server.provider}:{name}"], now)[0] if server.provider else None
    except JobError:
        logger.warning("The rates of %s are not known, so no dollars are counted. Give the server a 'price'.", name)
        return None


def _rules(server: Server, price: Price | None) -> CacheRules:
    rules = price.rules if price and price.rules else _ASSUMED_RULES[server.provider]
    breakpoints = {None: 0, "openai": rules.breakpoints, "anthropic": 4}[server.provider]
    pace = server.requests_per_minute or rules.requests_per_minute
    return rules.model_copy(update={"breakpoints": breakpoints, "requests_per_minute": pace})


def _dialect(server: Server, job: Job, *, takes_breakpoints: bool) -> Dialect:
    if server.provider is None:
        return OwnServerChat(job.chat_template_options)
    if job.chat_template_options:
        raise JobError(f"'chat_template_options' cannot be used with 'server: {server.provider}'")
    return OpenAIChat(takes_breakpoints) if server.provider == "openai" else AnthropicMessages()


def _tokenizer(name: str, server: Server, folder: Path) -> tuple[Tokenizer, str]:
    if not server.tokenizer:
        encoding = openai_encoding(name) if server.provider == "openai" else None
        return (TiktokenTokenizer(encoding), "tiktoken") if encoding else (RoughTokenizer(), "estimate")
    try:
        if (own := folder / user_path(server.tokenizer)).is_dir():
            return FileTokenizer(tokenizers.Tokenizer.from_file(str(own / "tokenizer.json"))), "tokenizer"
        return FileTokenizer(tokenizers.Tokenizer.from_pretrained(server.tokenizer)), "tokenizer"
    except Exception as error:  # The library raises nothing more particular.
        raise JobError(f"server.tokenizer: cannot read the tokenizer.json of {server.tokenizer}: {error}") from None
