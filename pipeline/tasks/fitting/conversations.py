"""Conversations longer than the window: keep the newest turns, and perhaps a summary of the rest."""

from bisect import bisect_left
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.prompts.layout import paragraphs
from prefixflow.pipeline.prompts.messages import Message, calls_as_text
from prefixflow.pipeline.records import Answer
from prefixflow.pipeline.tasks.fitting.notes import clipped, finished, joined, reduce_notes
from prefixflow.pipeline.tasks.fitting.window import JOIN_TOKENS, Window
from prefixflow.pipeline.tasks.prompt import Prompt, Prompts, prompt_for

_SUMMARY_TOKENS = 256
_HEADING = "Summary of the earlier conversation:\n"
_SUMMARIZE = "Summarize the conversation above briefly. Keep every fact, name, number and decision."
_COMBINE = "Combine the summaries above into one brief summary. Keep every fact, name, number and decision."


class Fitted(NamedTuple):
    messages: Sequence[Message]
    dropped_tokens: int = 0
    policy: str = ""

    def mark(self, final: Prompt) -> Prompt:
        return final.fitted(self.policy, self.dropped_tokens) if self.dropped_tokens else final

    def mark_note(self, note: Prompt) -> Prompt:
        """The dropped tokens are counted once, with the answer."""
        return note.fitted(self.policy) if self.dropped_tokens else note


def fit_conversation(
    messages: Sequence[Message],
    prompt_with: Callable[[Sequence[Message]], Prompt],
    policy: str,
    window: Window,
    *,
    keep_last: bool,
    reserved: int = 0,
) -> Generator[Prompts, list[Answer], Fitted]:
    """Messages with which `prompt_with` leaves `reserved` tokens free.

    A turn runs from one user message to the next, so a tool call always stays with its result. With `keep_last`, the
    newest turn is the question itself.
    """
    if policy == "error":
        return Fitted(messages)
    whole = prompt_with(messages)
    if (not reserved and window.surely_fits(whole)) or window.left(whole) >= reserved:
        return Fitted(messages)
    system = list(messages[:1]) if messages and messages[0]["role"] == "system" else []
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
    starts += [] if keep_last else [len(messages)]
    if not starts:
        return Fitted(messages)

    summary_tokens = max(1, min(_SUMMARY_TOKENS, window.size // 8))
    needed = reserved + (window.count(_HEADING) + summary_tokens + JOIN_TOKENS if policy == "summarize" else 0)
    opening = _with_summary(system, "") if policy == "summarize" else system
    fitting = bisect_left(
        starts, True, key=lambda start: window.left(prompt_with([*opening, *messages[start:]])) >= needed
    )
    if fitting == len(starts) and (keep_last or policy == "summarize") and not reserved:
        size = window.size - window.left(prompt_with([*opening, *messages[starts[-1] :]])) + needed
        raise RowError(
            "too_long", f"even with only its newest turn the request takes {size:,} of {window.size:,} tokens"
        )
    start = starts[min(fitting, len(starts) - 1)]
    older, recent = messages[len(system) : start], messages[start:]
    dropped = window.left(prompt_with([*system, *recent])) - window.left(whole)
    if policy == "recent" or not older:
        return Fitted([*system, *recent], dropped, policy)
    summary, _ = clipped((yield from _summarize(older, summary_tokens, window)), summary_tokens, window)
    return Fitted([*_with_summary(system, _HEADING + summary), *recent], dropped, policy)


def _with_summary(system: list[Message], summary: str) -> list[Message]:
    return [{"role": "system", "content": paragraphs(*(message["content"] for message in system), summary)}]


def _summarize(messages: Sequence[Message], tokens: int, window: Window) -> Generator[Prompts, list[Answer], str]:
    transcript = paragraphs(*(f"{m['role'].title()}: {calls_as_text(m)['content']}" for m in messages))
    decoding = Decoding(max_tokens=tokens)

    def prompt(text: str, instruction: str) -> Prompt:
        content = f"{window.chat.tokenizer.escape(text)}\n\n{instruction}"
        return prompt_for([{"role": "user", "content": content}], (), decoding, window.chat)

    def first_level() -> Iterator[Prompt]:
        for span in window.chunks(transcript, window.require(window.room(prompt("", _SUMMARIZE))), overlap=0):
            yield prompt(span.of(transcript), _SUMMARIZE).about("map", span).fitted("summarize")

    notes = list(map(finished, (yield first_level)))
    return joined((yield from reduce_notes(notes, lambda text: prompt(text, _COMBINE), lambda _: False, window)))
