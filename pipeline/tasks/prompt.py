"""What a task makes of a row, before it is tokenized."""

import re
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.prompts.chat import ChatFormat
from prefixflow.pipeline.prompts.messages import Message, Tool, is_prefilled
from prefixflow.pipeline.records import Answer


@dataclass(slots=True)
class Prompt:
    """What a row asks of the model, as text."""

    text: str
    """The whole prompt, with users' text escaped."""
    decoding: Decoding
    messages: Sequence[Message] = ()
    tools: Sequence[Tool] = ()
    """What `text` was rendered from."""
    stage: str = "answer"
    span: tuple[int, int] | None = None
    """The characters of the long text that it is about."""
    truncated_tokens: int = 0
    fitted_by: tuple[str, ...] = ()
    """What was done because the row did not fit."""
    item: int | None = None
    choice: int = 0
    is_raw: bool = False
    """No chat template has framed it, although the run has one."""
    quoted: str | None = None
    """For a retry: the answer that it shows."""

    def fitted(self, by: str, dropped_tokens: int = 0) -> "Prompt":
        return replace(self, fitted_by=(*self.fitted_by, by), truncated_tokens=self.truncated_tokens + dropped_tokens)

    def about(self, stage: str, span: tuple[int, int]) -> "Prompt":
        return replace(self, stage=stage, span=span)


Prompts = Callable[[], Iterable[Prompt]]
"""One round's prompts, made only when that round is planned."""

Program = Generator[Prompts, list[Answer], None]
"""A task's rounds for one row. It is sent each round's answers, and is replayed from its start to plan the next."""


def prompt_for(messages: Sequence[Message], tools: Sequence[Tool], decoding: Decoding, chat: ChatFormat) -> Prompt:
    if is_prefilled(messages):
        if messages[-1]["content"] or len(messages) == 1 or is_prefilled(messages[:-1]):
            return _prompt_to_continue(messages, tools, decoding, chat)
        messages = messages[:-1]  # An empty turn only marks where the answer goes.
    text = chat.render(messages, tools, bool(decoding.thinking))
    # Where no template opens the answer, a label would run into the prompt's last word. A raw prompt is left alone.
    if decoding.labels and not chat.has_template and not chat.raw and not text[-1:].isspace():
        text += " "
    return Prompt(text, decoding, messages, tools)


def _prompt_to_continue(
    messages: Sequence[Message], tools: Sequence[Tool], decoding: Decoding, chat: ChatFormat
) -> Prompt:
    begun = messages[-1]["content"]
    if decoding.thinking or (decoding.json_schema is not None and re.search(r"[{\[]", begun)):
        clash = "thinking comes before an answer" if decoding.thinking else "a schema holds for the JSON from its start"
        raise RowError("invalid_messages", f"the last turn begins the answer, but {clash}; leave one of them out")
    text = chat.render(messages, tools)
    if decoding.labels:  # It follows a word or a stop as a word of its own, but a quote or a bracket directly.
        text += " " if re.fullmatch(r"[\w.,:;!?]", begun[-1:]) else ""
    elif decoding.json_schema is None:
        decoding = decoding.continuing
    return Prompt(text, decoding, messages, tools)


ROW_TEXT = "\ue000row\ue000"
"""Stands for whatever a row puts into a prompt."""


def text_before_row(messages: Sequence[Message], tools: Sequence[Tool], chat: ChatFormat, thinks: bool) -> str:
    try:
        return chat.render(messages, tools, thinks).partition(ROW_TEXT)[0]
    except RowError:
        return ""
