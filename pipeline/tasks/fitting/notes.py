"""Reduces notes level by level, in the order of their text, until they fit."""

import re
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial

from prefixflow.pipeline.records import Answer
from prefixflow.pipeline.tasks.fitting.chunks import Span, head_end, sentences
from prefixflow.pipeline.tasks.fitting.window import Window
from prefixflow.pipeline.tasks.prompt import Prompt, Prompts

SEPARATOR = "\n\n"
_LAST_WORD = re.compile(r"\s+\S{1,24}$|\d[\d.,]*$")


def joined(notes: Sequence[Answer]) -> str:
    return SEPARATOR.join(filter(None, ((note.text or "").strip() for note in notes)))


def finished(note: Answer) -> Answer:
    """A note that reached its limit, without its last sentence or else its last word, which may be half a value."""
    if note.finish_reason != "length" or not (text := note.text) or re.search(r"\D[.!?]$", text):
        return note
    whole = text[: sentences(text, Span(0, len(text)))[-1].start]
    return replace(note, text=whole if 2 * len(whole) >= len(text) else _LAST_WORD.sub("", text))


def span_of(answer: Answer) -> Span:
    return Span(answer.chunk_start or 0, answer.chunk_end or 0)


def reduce_notes(
    notes: list[Answer], combine: Callable[[str], Prompt], is_done: Callable[[list[Answer]], bool], window: Window
) -> Generator[Prompts, list[Answer], list[Answer]]:
    """`combine` makes the request that turns some notes into one. Each level has fewer notes than the last."""
    while len(notes) > 1 and not is_done(notes):
        notes = list(map(finished, (yield partial(_level, notes, combine, window))))
    return notes


def clipped(text: str, room: int, window: Window) -> tuple[str, int]:
    """A note that fits `room`, and the tokens that it lost. Text can take more tokens than the model wrote it in."""
    if (tokens := window.count(text)) <= room:
        return text, 0
    head = text[: head_end(window.chat.tokenizer, text, room)]
    return head, tokens - window.count(head)


def _level(notes: list[Answer], combine: Callable[[str], Prompt], window: Window) -> Iterator[Prompt]:
    separator = window.count(SEPARATOR) + 2
    room = window.require(window.room(combine("")))
    longest = (room - separator) // 2  # Any two notes fit together, so the level is smaller than the last.

    groups: list[list[Answer]] = []
    left = 0
    for note in notes:
        text, lost = clipped((note.text or "").strip(), longest, window)
        if (left := left - window.count(text) - separator) < 0:
            groups.append([])
            left = room - window.count(text)
        groups[-1].append(replace(note, text=text, truncated_tokens=lost))
    for group in groups:
        request = combine(joined(group)).about("reduce", (group[0].chunk_start or 0, group[-1].chunk_end or 0))
        yield replace(request, truncated_tokens=sum(note.truncated_tokens for note in group))
