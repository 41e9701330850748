"""Prefixes that differ only in ways that mean nothing to their author."""

import json
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

from prefixflow.pipeline.advice.sample import Conversation, Finding, Sample, tree_size
from prefixflow.pipeline.prompts.template import to_json

_OBJECT_START = re.compile(r'\{\s*"')
_ODD_SPACING = re.compile(r"[^\S\n]{2,}|[^\S\n ]")
_AROUND_LINE_END = re.compile(r" ?\n\s*")
_MOST_OBJECTS = 1000

Item = TypeVar("Item")


def near_duplicate_findings(sample: Sample) -> Iterator[Finding]:
    trials: list[tuple[str, str, Callable[[Conversation], Conversation]]] = [
        ("spacing or line ends", "Collapse repeated spaces and use one kind of line end.", _each_text(_tidy_spacing)),
        ("the order of JSON keys", "Write JSON with sorted keys.", _each_text(_sorted_keys)),
        ("the order of their examples or lines", "Give every row the same order.", _FirstOrder()),
    ]
    reused = sum(map(len, sample.texts)) - sample.characters
    for difference, fix, tidy in trials:
        changed = {index: tidy(ask.messages) for index, ask in enumerate(sample.asks)}
        texts = sample.with_changes(changed)
        # Tidying also shortens a text that has no twin. That is no matter of caching.
        gained = sum(map(len, texts)) - tree_size(texts) - reused
        if gained > (sample.characters - tree_size(texts)) / 2 and (saved := sample.saving(texts, 1)):
            index = next(index for index, text in enumerate(texts) if text != sample.texts[index])
            turn = next(t for t, message in enumerate(changed[index]) if message != sample.asks[index].messages[t])
            task, row = sample.origins[index]
            place = f"task '{task}', message {turn}, as in {row.place}"
            yield Finding("near_duplicate_prefix", place, f"prompts differ only in {difference}.", fix, saved)


def _each_text(tidy: Callable[[str], str]) -> Callable[[Conversation], Conversation]:
    return lambda messages: [{**message, "content": tidy(message["content"])} for message in messages]


def _tidy_spacing(text: str) -> str:
    text = _ODD_SPACING.sub(" ", text.replace("\r\n", "\n"))
    return _AROUND_LINE_END.sub(lambda found: "\n" * min(2, found[0].count("\n")), text).strip()


def _sorted_keys(text: str) -> str:
    parts, done, decoder = [], 0, json.JSONDecoder(object_pairs_hook=lambda pairs: dict(sorted(dict(pairs).items())))
    for found, _ in zip(_OBJECT_START.finditer(text), range(_MOST_OBJECTS), strict=False):
        if found.start() >= done:
            try:
                value, end = decoder.raw_decode(text, found.start())
            except (ValueError, RecursionError):
                continue
            parts += [text[done : found.start()], to_json(value)]
            done = end
    return "".join(parts) + text[done:]


class _FirstOrder:
    """Gives the same example turns, or the same lines, the order in which they were first seen."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, Sequence[object]] = {}

    def __call__(self, messages: Conversation) -> Conversation:
        start = int(messages[0]["role"] == "system" and len(messages) > 1)
        pairs = [messages[index : index + 2] for index in range(start, len(messages) - 2, 2)]
        turns = [message for pair in self._first(pairs) for message in pair]
        ordered = [*messages[:start], *turns, *messages[start + len(turns) :]]
        lines = [self._lines(message["content"], message is messages[-1]) for message in ordered]
        return [{**message, "content": content} for message, content in zip(ordered, lines, strict=True)]

    def _lines(self, text: str, ends_with_question: bool) -> str:
        separator = "\n\n" if text.count("\n\n") > 1 else "\n"
        units = text.split(separator)
        kept = len(units) - ends_with_question
        return separator.join([*self._first(units[:kept]), *units[kept:]])

    def _first(self, items: list[Item]) -> Sequence[Item]:
        return self._seen.setdefault(tuple(sorted(map(repr, items))), items)  # type: ignore[return-value]
