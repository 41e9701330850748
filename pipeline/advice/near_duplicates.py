"""Prefixes that differ only in ways that mean nothing to their author."""

import json
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import TypeVar

from prefixflow.pipeline.advice.sample import Conversation, Finding, Sample, tree_size
from prefixflow.pipeline.prompts.encoding import shared_length
from prefixflow.pipeline.templates.template import to_json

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
    for difference, fix, tidy in trials:
        texts = sample.with_changes({index: tidy(prompt.messages) for index, prompt in enumerate(sample.prompts)})
        if texts == sample.texts:
            continue
        # Tidying also shortens a text that has no twin. That is no matter of caching.
        shortened = _size_without_new_sharing(sample.texts, texts)
        if shortened - tree_size(texts) > max(0, sample.characters - shortened) and (saved := sample.saving(texts, 1)):
            cause = f"prompts differ only in {difference}."
            yield Finding("near_duplicate_prefix", _place(sample, texts), cause, fix, saved)


def _size_without_new_sharing(old: list[str], new: list[str]) -> int:
    pairs = pairwise(sorted(zip(old, new, strict=True)))
    return sum(map(len, new)) - sum(min(map(shared_length, first, second)) for first, second in pairs)


def _place(sample: Sample, texts: list[str]) -> str:
    """Where the two requests part that tidying brings together most."""

    def gain(pair: tuple[int, int]) -> int:
        return shared_length(*(texts[i] for i in pair)) - shared_length(*(sample.texts[i] for i in pair))

    twins = sorted(max(pairwise(sorted(range(len(texts)), key=texts.__getitem__)), key=gain))
    turns = list(zip(*([m["content"] for m in sample.prompts[index].messages] for index in twins), strict=False))
    turn = next((index for index, (first, second) in enumerate(turns) if first != second), 0)
    column = sample.column_at(twins, turn, shared_length(*turns[turn]))
    place = sample.places(twins[0])[column] if column else f"task '{sample.origins[twins[0]][0]}', message {turn}"
    return f"{place}, as in {' and '.join(dict.fromkeys(sample.origins[index][1].place for index in twins))}"


def _each_text(tidy: Callable[[str], str]) -> Callable[[Conversation], Conversation]:
    tidy = lru_cache(maxsize=256)(tidy)  # Most turns are the same in every row.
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
                to_json(value).encode()  # An escape can spell a lone surrogate, which no tokenizer takes.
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
