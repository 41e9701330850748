"""Planning a request that thinks: how its thought closes, and how it shares the window with the answer."""

from functools import lru_cache

from prefixflow.pipeline.answers.decoding import Decoding, Limits, Thought, load_decoding
from prefixflow.pipeline.errors import JobError, RowError
from prefixflow.pipeline.prompts.chat import ChatFormat
from prefixflow.pipeline.prompts.thoughts import KNOWN_MARKS, ThoughtMarks

DEFAULT_BUDGET = 2048
_ANCHOR = "0"
"""Text behind it is not taken for the start of a text, and does not merge with it."""


def check_can_think(chat: ChatFormat) -> None:
    if chat.raw:
        raise JobError("'thinking' needs the model's chat template, so it cannot be used with --raw")
    if chat.thought_marks is None:
        raise JobError(
            "'thinking' needs a reasoning model, but this one has no chat template that marks a thought "
            f"(such as {KNOWN_MARKS}). Leave the key out, or choose another model."
        )


class ThoughtFitter:
    def __init__(self, chat: ChatFormat, window: int) -> None:
        self._tokenizer, self._marks, self._window = chat.tokenizer, chat.thought_marks or ThoughtMarks(), window
        self._ending = chat.answer_ending
        self._closed = lru_cache(maxsize=1024)(self._with_closings)
        self._budgeted = lru_cache(maxsize=1024)(_with_budget)

    def reserved(self, decoding: Decoding) -> int:
        """What a text that is cut leaves free for the thought. The default may take a quarter of the window."""
        budget = min(DEFAULT_BUDGET, max(1, self._window // 4)) if decoding.thinking is True else decoding.thinking
        return budget + self._closed(decoding.stored).thought_tokens

    def fit(self, decoding: Decoding, prompt_tokens: int) -> tuple[Decoding, Limits]:
        """The decoding with its thought, and the limits of thought and answer together. Raises `RowError`."""
        closed = self._closed(decoding.stored)
        asked = closed.max_tokens if decoding.labels else decoding.max_tokens
        left = self._window - prompt_tokens - closed.thought_tokens
        budget: int = decoding.thinking
        if budget is True:
            budget = min(DEFAULT_BUDGET, left - (asked or min(decoding.typical_tokens, left // 2)))
        answer, typical = Limits(asked, 0) if asked else decoding.limits(left - budget)
        if min(budget, answer) < 1 or budget + answer > left:
            raise RowError("too_long", self._too_long(decoding, prompt_tokens, asked))
        fitted = self._budgeted(closed.stored, budget)
        return fitted, Limits(fitted.thought_tokens + answer, typical and fitted.thought_tokens + typical)

    def _too_long(self, decoding: Decoding, prompt_tokens: int, asked: int | None) -> str:
        thought = "a thought" if decoding.thinking is True else f"thinking of {decoding.thinking:,}"
        answer = f"{'a label' if decoding.labels else 'max_tokens'} of {asked:,}" if asked else "an answer"
        return (
            f"the prompt has {prompt_tokens:,} tokens; with {thought}, its closing and {answer} that exceeds the "
            f"window of {self._window:,}. Lower thinking or max_tokens, or set long_documents or long_conversations."
        )

    def _with_closings(self, stored: str) -> Decoding:
        """With a budget of 0."""
        decoding, mark, gap = load_decoding(stored), self._marks.closing, self._marks.gap
        if decoding.labels:
            gap, tokens = self._labels_behind_gap(decoding.labels)
            decoding = decoding.with_label_tokens(tokens)
        rests = [self._marks.lead + mark, *(mark[written:] for written in range(len(mark)))]
        closings = tuple(self._continuing(rest + gap) for rest in rests)
        return decoding.changed(thinking=False, thought=Thought(budget=0, mark=mark, closings=closings))

    def _labels_behind_gap(self, labels: tuple[str, ...]) -> tuple[str, list[tuple[int, ...]]]:
        """The part of the gap that merges with no label, and each label's tokens behind that part."""
        mark, gap = self._marks.closing, self._marks.gap
        escaped = [label + self._ending for label in self._tokenizer.escape(list(labels))]
        joined = [self._continuing(mark + gap + label) for label in escaped]
        for kept in reversed(range(len(gap) + 1)):
            before = self._continuing(mark + gap[:kept])
            if all(tokens[:-1][: len(before)] == before for tokens in joined):
                return gap[:kept], [tokens[len(before) :] for tokens in joined]
        # A label would merge with the mark itself, which the model has written by then.
        return gap, [self._continuing(label) for label in escaped]

    def _continuing(self, text: str) -> tuple[int, ...]:
        anchor, joined, alone = self._tokenizer.encode_many([_ANCHOR, _ANCHOR + text, text])
        return tuple(joined[len(anchor) :] if joined[: len(anchor)] == anchor else alone)


def _with_budget(stored: str, budget: int) -> Decoding:
    decoding = load_decoding(stored)
    assert decoding.thought
    return decoding.changed(thought=decoding.thought.model_copy(update={"budget": budget}))
