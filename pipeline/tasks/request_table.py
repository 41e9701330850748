"""The one task of a request table, whose rows are finished prompts."""

import json
from collections.abc import Sequence
from functools import lru_cache

from pydantic import ValidationError

from prefixflow.pipeline.decoding import Decoding
from prefixflow.pipeline.errors import JobError, RowError
from prefixflow.pipeline.job.sampling import SamplingSettings
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.options import Options
from prefixflow.pipeline.prompts.chat import ChatFormat
from prefixflow.pipeline.prompts.messages import Message, canonical_tools, check_messages, without_nulls
from prefixflow.pipeline.tables.rows import Row
from prefixflow.pipeline.tables.table import Table
from prefixflow.pipeline.tasks.outputs import TextOutput
from prefixflow.pipeline.tasks.task import Ask
from prefixflow.pipeline.validation import explain


class RequestTableTask:
    name = "output"

    def __init__(self, job: Job, options: Options, table: Table) -> None:
        names = table.names
        if names and "prompt" not in names and ("messages" not in names or options.raw):
            wanted = "--raw needs a 'prompt' column" if options.raw else "a request table needs 'prompt' or 'messages'"
            raise JobError(f"{wanted}, but the columns are: {', '.join(names)}. A job file can make prompts of them.")
        self._settings = [name for name in SamplingSettings.model_fields if name in names]
        self.columns = [name for name in ("prompt", "messages", "tools") if name in names] + self._settings
        self.output = TextOutput(self.name)
        self._tools = canonical_tools(job.tools)
        self._defaults = job.given()
        self._overrides = {"max_tokens": options.max_tokens} if options.max_tokens else {}

    def asks(self, row: Row, chat: ChatFormat) -> Sequence[Ask]:
        messages = self._messages(row, chat.raw)
        own_tools = row.nested("tools")
        tools = self._tools if own_tools is None else canonical_tools(without_nulls(own_tools))
        own = {name: row[name] for name in self._settings if row[name] is not None}
        decoding = _decoding(json.dumps(self._defaults | own | self._overrides, default=str))
        return [Ask(chat.render(messages, tools), decoding)]

    def _messages(self, row: Row, raw: bool) -> list[Message]:
        if row["messages"] is None and "prompt" in self.columns:
            return [{"role": "user", "content": row.text("prompt")}]
        if row["prompt"] is not None:
            raise RowError("invalid_messages", "the row has both a prompt and messages; give one of them")
        if raw:
            raise RowError("invalid_messages", "the row has messages, but --raw takes only a prompt")
        if not (messages := check_messages(row.nested("messages"), "messages")):
            raise RowError("invalid_messages", "column 'messages' is an empty list")
        return messages


@lru_cache(maxsize=1024)
def _decoding(settings: str) -> Decoding:
    try:
        return Decoding.model_validate_json(settings)
    except ValidationError as error:
        raise RowError("invalid_setting", f"column {explain(error)}") from None
