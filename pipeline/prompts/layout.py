"""Puts the parts of a prompt in order, from most shared to least."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from prefixflow.pipeline.job.spec import Layout
from prefixflow.pipeline.prompts.messages import Message


class Shot(NamedTuple):
    """An example as the model sees it."""

    user: str
    assistant: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Parts:
    system: str | None = None
    context: str | None = None
    guide: str | None = None
    """The task's labels or schema."""
    examples: Sequence[Shot] = ()
    document: str | None = None
    earlier: Sequence[Message] = ()
    prompt: str


def lay_out(parts: Parts, layout: Layout) -> list[Message]:
    earlier = list(parts.earlier)
    # Templates take one system turn, at the start, so a conversation's own joins the job's.
    own_system = earlier.pop(0)["content"] if earlier and earlier[0]["role"] == "system" else None
    system = (parts.system, parts.guide if layout == "task_first" else None, parts.context, own_system)
    opening = [] if all(text is None for text in system) else [_turn("system", paragraphs(*system))]

    if layout == "task_first":
        opening += _as_turns(tuple(parts.examples))
        request = parts.prompt
    else:
        examples = (f"Example input: {user}\nExample answer: {assistant}" for user, assistant in parts.examples)
        request = paragraphs(parts.guide, *examples, parts.prompt)

    turns = [*earlier, _turn("user", request)]
    if parts.document is not None:
        first = next(index for index, turn in enumerate(turns) if turn["role"] == "user")
        turns[first] = {**turns[first], "content": f"{parts.document}\n\n{turns[first]['content']}"}
    return opening + turns


def paragraphs(*texts: str | None) -> str:
    return "\n\n".join(text for text in texts if text)


@lru_cache(maxsize=64)
def _as_turns(examples: tuple[Shot, ...]) -> list[Message]:
    return [_turn(role, text) for example in examples for role, text in zip(Shot._fields, example, strict=True)]


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}
