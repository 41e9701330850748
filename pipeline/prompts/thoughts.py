"""How a model's chat template opens and closes a thought, and what it puts before an answer.

Most of it is read off the template, by having it write a turn that holds a thought.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from prefixflow.pipeline.prompts.messages import Message

Writing = Callable[[Sequence[Message], bool, dict[str, Any]], str]
"""The template's text for a conversation, with thinking on or off and keys laid over its last turn. Or nothing."""


@dataclass(frozen=True, slots=True)
class ThoughtMarks:
    opening: str = "<think>"
    closing: str = "</think>"
    gap: str = "\n\n"
    """Between the closing mark and the answer: white space, or the header of the answer's own message."""
    start: str = "<think>\n"
    """The opening mark with its white space."""
    lead: str = "\n"
    """The white space before the closing mark."""
    skip: str = ""
    """What an answer without a thought needs before it, and the template's prompt lacks."""

    def opened(self, prompt: str) -> str:
        """The prompt, ending inside a thought. Some templates leave it to the model to begin one."""
        if self._is_open(prompt):
            return prompt
        before, opening, rest = prompt.rpartition(self.opening)
        if opening and rest.strip() == self.closing:  # Some obey a switch that the conversation spells.
            return before + self.start.lstrip()
        return prompt + self.start

    def closed(self, prompt: str) -> str:
        """The prompt, ending where the answer begins. Some templates always begin a thought."""
        if self._is_open(prompt):
            if self.opening in self.skip:
                return prompt.rpartition(self.opening)[0] + self.skip
            return prompt + self.lead + self.closing + self.gap
        if self.opening in self.skip and prompt.rstrip().endswith(self.closing):
            return prompt
        return prompt + self.skip

    def continued(self, prompt: str, answer: str) -> str:
        """A prompt that ends in the beginning of an `answer`, which some templates put inside a thought."""
        before, opening, rest = prompt.rpartition(self.opening)
        if not opening or rest.strip() != answer.strip():
            return prompt
        return self.closed(before + opening + _leading_space(rest)) + rest.lstrip()

    def _is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening)


_KNOWN = (
    ThoughtMarks(),
    ThoughtMarks("<thought>", "</thought>", start="<thought>\n"),
    ThoughtMarks("[THINK]", "[/THINK]", gap="", start="[THINK]", lead=""),
    ThoughtMarks("<|channel>thought", "<channel|>", gap="", start="<|channel>thought\n"),
)
"""For templates that never write a thought: many only drop those of earlier turns."""
KNOWN_MARKS = ", ".join(marks.opening for marks in _KNOWN)

_SPOKEN_SWITCHES = ("/no_think", "{'reasoning': False}")
"""Nemotron's templates take no variable, but look for one of these in the system turn."""
_THOUGHT, _ANSWER = "703151", "703152"
_QUESTION = [{"role": "user", "content": "?"}]
_ANSWERED = [*_QUESTION, {"role": "assistant", "content": _ANSWER}]
_WITH_THOUGHT: tuple[dict[str, Any], ...] = (
    dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT),
    {"content": [{"type": "thinking", "thinking": _THOUGHT}, {"type": "text", "text": _ANSWER}]},
)


def find_marks(template: str, added_tokens: Collection[str], write: Writing) -> ThoughtMarks | None:
    off, on = (write(_QUESTION, thinks, {}) for thinks in (False, True))
    header = _behind(off, write(_ANSWERED, False, {}).partition(_ANSWER)[0])
    before, between = _around_thought(write)
    for known in _KNOWN:
        if between.strip() == known.closing and before.rstrip().endswith(known.opening):
            lead, _, gap = between.partition(known.closing)
            start = _behind(on, before)
            start = start if start.strip() == known.opening else before[before.rindex(known.opening) :]
            marks = replace(known, gap=gap, start=start, lead=lead)
            return replace(marks, skip=_skip(marks, off, header, write))
    if marks_of_own := _own_marks(_behind(on, before), between, added_tokens):
        return replace(marks_of_own, skip=header)
    for known in _KNOWN:
        if off.rstrip().endswith(known.closing):
            known = replace(known, gap=off.rpartition(known.closing)[2] + header * header.isspace())
        elif not (known.opening in template or known.closing in template or known.closing in added_tokens):
            continue
        return replace(known, skip=_skip(known, off, header, write))
    return None


def _around_thought(write: Writing) -> tuple[str, str]:
    """What the template writes before a thought, and between that and its answer. Nothing if it drops thoughts."""
    for keys in _WITH_THOUGHT:
        before, _, rest = write(_ANSWERED, True, keys).partition(_THOUGHT)
        between, answer, _ = rest.partition(_ANSWER)
        if answer and not before.endswith(("'", '"')):  # In quotes, the parts were printed as data.
            return before, between
    return "", ""


def _own_marks(start: str, between: str, added_tokens: Collection[str]) -> ThoughtMarks | None:
    """Marks of any spelling, if a token closes the thought. gpt-oss thinks in one message and answers in the next."""
    closing = max(filter(between.lstrip().startswith, added_tokens), key=len, default="")
    if not (start.strip() and closing):
        return None
    lead, _, gap = between.partition(closing)
    return ThoughtMarks(start.strip(), closing, gap, start, lead)


def _skip(marks: ThoughtMarks, off: str, header: str, write: Writing) -> str:
    """`off` is the prompt without thinking, and `header` what the template writes from there to an answer."""
    if off.rstrip().endswith(marks.closing):
        return header if header.isspace() else ""
    for switch in _SPOKEN_SWITCHES:
        switched = write([{"role": "system", "content": switch}, *_QUESTION], False, {})
        _, opening, rest = switched.rpartition(marks.opening)
        if opening and rest.strip() == marks.closing:
            return opening + rest
    is_told_to_think = marks.closing in off and not off.rstrip().endswith(marks.opening)
    return marks.start + marks.lead + marks.closing + marks.gap if is_told_to_think else ""


def _behind(beginning: str, text: str) -> str:
    return text[len(beginning) :] if text.startswith(beginning) else ""


def _leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]
