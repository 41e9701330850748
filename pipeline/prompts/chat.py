"""Turns a conversation into the text that the model was trained on."""

import datetime
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from prefixflow.pipeline.errors import JobError, RowError
from prefixflow.pipeline.job.thinking import TEMPLATE_SWITCHES
from prefixflow.pipeline.prompts.adapting import Adaptation, transcript, without_tool_syntax
from prefixflow.pipeline.prompts.end_tokens import answer_ending
from prefixflow.pipeline.prompts.frames import Frames
from prefixflow.pipeline.prompts.layout import paragraphs
from prefixflow.pipeline.prompts.messages import Message, Tool, is_prefilled
from prefixflow.pipeline.prompts.thoughts import ThoughtMarks, find_marks
from prefixflow.pipeline.prompts.tokenizer import ModelTokenizer, Tokenizer
from prefixflow.pipeline.prompts.tracing import Trace, stand_in, trace

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_CLOCK_CALL = re.compile(r"""strftime_now\(\s*("[^"]*"|'[^']*')\s*\)""")
_QUESTION = {"role": "user", "content": "?"}
_EFFORTS = ("none", "high")
"""Without thinking, and with it."""
_CUT = f"0{secrets.token_hex(8)}0"
"""Stands behind a turn that the model is to continue. What the template writes from there on is left out."""


class ChatFormat(Protocol):
    raw: bool
    has_template: bool
    date: datetime.date
    """The run's."""
    uses_date: bool
    thought_marks: ThoughtMarks | None
    """None unless the model can think."""
    answer_ending: str
    """What the model writes between an answer and its end token."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    def on(self, date: datetime.date) -> "ChatFormat":
        """The same format, for a run of that date."""

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), thinks: bool = False) -> str:
        """The prompt, with users' text escaped unless the run is raw. Raises `RowError`.

        It ends inside a thought if `thinks`, and otherwise where the answer begins, which may be in the last turn.
        """


class ModelChat:
    def __init__(
        self,
        source: "PreTrainedTokenizerFast",
        options: Mapping[str, Any],
        raw: bool,
        today: datetime.date | None = None,
        date: datetime.date | None = None,
    ) -> None:
        """`today` is what the template gets in place of `date`. Raises `JobError` if it cannot show even a question."""
        self._source, self._options, self._today = source, options, today
        self.raw = raw
        self.has_template = bool(options.get("chat_template") or source.chat_template) and not raw
        self.date = date or datetime.date.today()
        templates = f"{source.chat_template} {options.get('chat_template')}"
        self.uses_date = self.has_template and today is None and "strftime_now" in templates
        self._own_switches = [options[name] for name in TEMPLATE_SWITCHES if name in options]
        self._has_efforts = False
        self._adaptation = Adaptation(self._probe)
        if self.has_template and not self._adaptation.can_show([_QUESTION]):
            self._refuse_template()
        # Some models mark their turns with added tokens that they do not call special. The marks of the empty thought
        # that a switch adds are not among them: the template must find those in earlier turns, to drop old thoughts.
        question = self._adapted([_QUESTION], ())[0]
        frame = self._probe(question, thinks=None)
        added = source.added_tokens_decoder.values()
        controls = [
            token.content for token in added if token.special or (token.content in frame and token.content.strip())
        ]
        self.tokenizer = ModelTokenizer(source.backend_tokenizer, controls)
        self._frames = {thinks: Frames(partial(self._trace, thinks), self.tokenizer.escape) for thinks in (False, True)}
        template = str(options.get("chat_template", source.chat_template))
        self._has_efforts = self._switches_by_effort(question)
        marks = find_marks(template, [token.content for token in added], self._write)
        self.thought_marks = marks if self.has_template else None
        self.answer_ending = answer_ending(source, options) if self.has_template else ""

    def on(self, date: datetime.date) -> "ModelChat":
        return self if date == self.date else ModelChat(self._source, self._options, self.raw, self._today, date)

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), thinks: bool = False) -> str:
        if prefilled := is_prefilled(messages):
            begun = messages[-1]["content"]
            messages = [*messages[:-1], {**messages[-1], "content": begun + _CUT}]
        try:
            text = self._frames[thinks].render(messages, tools) if self.has_template else None
            text = self._render(messages, tools, thinks) if text is None else text
            if not text.isascii():
                text.encode()  # A tool call's JSON or a template can spell what no column holds.
        except UnicodeEncodeError:
            raise RowError("invalid_text", "the prompt is not valid text: it has a lone surrogate") from None
        except Exception as error:  # A template is a small program, and can fail like any other.
            raise RowError("chat_template_error", f"the model's chat template refuses the prompt: {error}") from None
        text = text.partition(_CUT)[0] if prefilled else text
        if (marks := self.thought_marks) is None or any(self._own_switches):
            return text
        if prefilled:
            return text if thinks else marks.continued(text, self.tokenizer.escape(begun))
        return marks.opened(text) if thinks else marks.closed(text)

    def _switches_by_effort(self, question: Sequence[Message]) -> bool:
        """Mistral's templates have no switch but an effort. They refuse one that they do not know; others print it."""
        if self._probe(question) != self._probe(question, thinks=True):
            return False
        off, on, unknown = (self._probe(question, reasoning_effort=effort) for effort in (*_EFFORTS, "?"))
        return bool(off and on and not unknown)

    def _write(self, messages: Sequence[Message], thinks: bool, keys: dict[str, Any]) -> str:
        if not (self.has_template and self._adaptation.can_show(messages)):
            return ""
        *earlier, last = self._adapted(messages, ())[0]
        return self._probe([*earlier, {**last, **keys}], (), thinks)

    def _refuse_template(self) -> NoReturn:
        fault = "leaves a user's text out of the prompt"
        try:
            self._apply([_QUESTION], (), False)
        except Exception as error:  # A template is a small program, and can fail like any other.
            fault = f"refuses a plain question: {error}"
        raise JobError(
            f"the model's chat template {fault}. Give it what it needs, or another chat_template, in "
            "'chat_template_options'; or write whole prompts and pass --raw."
        )

    def _adapted(self, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[Sequence[Message], Sequence[Tool]]:
        if self.has_template:
            return self._adaptation.apply(messages, tools)
        return without_tool_syntax(messages, tools), ()

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool], thinks: bool) -> str:
        messages, tools = self._adapted(messages, tools)
        if not self.raw:
            messages, tools = self.tokenizer.escape([list(messages), list(tools)])
        return self._apply(messages, tools, thinks) if self.has_template else _plain_text(messages)

    def _trace(self, thinks: bool, messages: Sequence[Message], tools: Sequence[Tool], stand_ins: int) -> Trace | None:
        messages, tools = self.tokenizer.escape(list(map(list, self._adapted(messages, tools))))
        options = self._settings(messages, tools, thinks)
        given = {"messages": messages, "tools": tools or None, "documents": None}
        traced = trace(options.pop("chat_template"), {**self._source.special_tokens_map, **given, **options}, stand_ins)
        # The trace has an environment of its own, which is held to transformers' here.
        text = traced.render([stand_in(number) for number in range(stand_ins)]) if traced else None
        return traced if text == self._probe(messages, tools, thinks) else None

    def _settings(self, messages: Sequence[Message], tools: Sequence[Tool], thinks: bool | None) -> dict[str, Any]:
        """None leaves thinking to the template."""
        switches: dict[str, bool | str] = {}
        if thinks is not None and not self._own_switches:
            switches |= dict.fromkeys(TEMPLATE_SWITCHES, thinks)
            switches |= {"reasoning_effort": _EFFORTS[thinks]} if self._has_efforts else {}
        template = self._source.get_chat_template(self._options.get("chat_template"), list(tools) or None)
        settings = {"add_generation_prompt": not is_prefilled(messages), **switches, **self._options}
        return settings | {"chat_template": _with_date(template, self._today or self.date)}

    def _apply(self, messages: Sequence[Message], tools: Sequence[Tool], thinks: bool | None, **more: Any) -> str:
        options = more | self._settings(messages, tools, thinks)
        return str(self._source.apply_chat_template(list(messages), list(tools) or None, tokenize=False, **options))

    def _probe(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), thinks: bool | None = False, **more: Any
    ) -> str:
        try:
            return self._apply(messages, tools, thinks, **more) if self.has_template else ""
        except Exception:  # Refusing is one way of not supporting it.
            return ""


@lru_cache(maxsize=8)
def _with_date(template: str, date: datetime.date) -> str:
    """The date is written into the template, because transformers passes a template data but no functions."""
    return _CLOCK_CALL.sub(lambda call: f"({date.strftime(call[1])})", template)


def _plain_text(messages: Sequence[Message]) -> str:
    """For a model without a chat template: the texts as paragraphs, with speakers' names if it is a dialogue."""
    if all(message["role"] in ("system", "user") for message in messages):
        return paragraphs(*(message["content"] for message in messages))
    return paragraphs(*transcript(messages), "Assistant:")
