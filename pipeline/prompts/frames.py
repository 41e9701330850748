"""Conversations of one shape share a frame: the prompt, with gaps for the messages that vary."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from prefixflow.pipeline.prompts.messages import Message, Tool
from prefixflow.pipeline.prompts.tracing import Trace, stand_in

_SHAPES = 256
_WAIT = 4
"""Conversations that go through the template before a trace, which costs about as much as they do, is made."""

Tracing = Callable[[Sequence[Message], Sequence[Tool], int], Trace | None]


@dataclass(slots=True)
class _Frame:
    fixed: list[str | None]
    """Each message's text, or None for a gap."""
    seen: int = 0
    gaps: list[int] = field(default_factory=list)
    trace: Trace | None = None


class _LastTurnFrame(NamedTuple):
    """The commonest kind, which is found without a lookup."""

    turns: Sequence[Message]
    role: str
    tools: Sequence[Tool]
    trace: Trace

    def is_for(self, messages: Sequence[Message], tools: Sequence[Tool]) -> bool:
        last = messages[-1]
        has_the_tools = tools is self.tools or not (tools or self.tools)
        return has_the_tools and last["role"] == self.role and len(last) == 2 and messages[:-1] == self.turns


class Frames:
    def __init__(self, tracing: Tracing, escape: Callable[[str], str]) -> None:
        self._tracing, self._escape = tracing, escape
        self._frames: dict[Hashable, _Frame] = {}
        self._latest: _LastTurnFrame | None = None

    def render(self, messages: Sequence[Message], tools: Sequence[Tool]) -> str | None:
        """The prompt, or None if this conversation must go through the template."""
        if (latest := self._latest) and latest.is_for(messages, tools):
            return latest.trace.render([self._escape(messages[-1]["content"])])
        if sum(map(len, messages)) != 2 * len(messages):
            return None
        roles, texts = tuple([m["role"] for m in messages]), [m["content"] for m in messages]
        if (frame := self._frames.get(shape := (roles, repr(tools)))) is None:
            if len(self._frames) == _SHAPES:
                self._frames.clear()
            frame = self._frames[shape] = _Frame(list(texts))
        varying = [texts[gap] for gap in frame.gaps]
        for gap in frame.gaps:
            texts[gap] = None
        if texts != frame.fixed:
            fixed = [old if old == new else None for old, new in zip(frame.fixed, texts, strict=True)]
            self._frames[shape] = _Frame(fixed, gaps=[index for index, text in enumerate(fixed) if text is None])
            return None
        frame.seen += 1
        if frame.seen == _WAIT:
            stand_ins = map(stand_in, range(len(varying)))
            contents = [next(stand_ins) if text is None else text for text in texts]
            framed = [{**message, "content": content} for message, content in zip(messages, contents, strict=True)]
            frame.trace = self._tracing(framed, tools, len(varying))
        if frame.trace and frame.gaps == [len(messages) - 1]:
            self._latest = _LastTurnFrame(messages[:-1], roles[-1], tools, frame.trace)
        return frame.trace.render([self._escape(text) for text in varying]) if frame.trace else None
