"""A long text made short: its ends, or the chunks that best match a query."""

from collections.abc import Sequence

import numpy as np
from more_itertools import interleave_longest, unique_everseen

from prefixflow.pipeline.job.fitting import FittingSettings
from prefixflow.pipeline.tasks.fitting.chunks import Span, head_end, tail_start
from prefixflow.pipeline.tasks.fitting.window import Window

GAP = "\n\n[...]\n\n"
"""Stands where text was left out."""
_RETRIEVED_CHUNK_TOKENS, _FIELD_CHUNK_TOKENS = 256, 64
_NEARLY_BEST = 0.5

Excerpt = tuple[str, int]
"""The text, and the tokens that it lost."""


def truncate(text: str, room: int, keep: str, window: Window) -> Excerpt:
    count, tokenizer = window.count, window.chat.tokenizer
    if count(text) <= room:
        return text, 0
    budget = max(2, room - count(GAP) - 2)
    head_tokens = {"head": budget, "tail": 0, "both": (budget + 1) // 2}[keep]
    head = text[: head_end(tokenizer, text, head_tokens)] if head_tokens else ""
    tail = text[tail_start(tokenizer, text, budget - head_tokens) :] if head_tokens < budget else ""
    gap = GAP.lstrip() if not head else GAP.rstrip() if not tail else GAP
    return head + gap + tail, count(text) - count(head) - count(tail)


def retrieve(
    text: str, queries: Sequence[str], room: int, usual_room: int, settings: FittingSettings, window: Window
) -> Excerpt:
    """Each query's best chunk, then each one's next, as far as they fit `room`.

    Their size follows from `usual_room`, which many requests have alike.
    """
    count, usual = window.count, min(_RETRIEVED_CHUNK_TOKENS, usual_room // 4)
    usual = min(usual, max(_FIELD_CHUNK_TOKENS, usual_room // (4 * len(queries))))
    budget = min(settings.chunk_tokens or usual, room - 4, usual_room - 4)
    chunks = window.chunks(text, budget, settings.chunk_overlap)
    scorer = window.scorer(text, chunks, settings.embedder)
    scores = list(map(scorer, queries))
    rankings = [np.argsort(-own, kind="stable").tolist() for own in scores]
    if len(queries) > 1:  # Chunks that match far worse than the best only distract. If none matches, any may help.
        pairs = zip(rankings, scores, strict=True)
        rankings = [[at for at in ranks if own[at] >= _NEARLY_BEST * own.max()] or ranks for ranks, own in pairs]

    best: list[Span] = []
    left = room + count(GAP)
    for index in unique_everseen(interleave_longest(*rankings)):
        left -= count(chunks[index].of(text).strip()) + count(GAP) + 2
        if left < 0:
            break
        best.append(chunks[index])

    # Together, chunks can take more than apart: neighbors keep the white space between them.
    while count(excerpt := _arranged(text, best, settings.retrieve_order)) > room:
        best.pop()
    kept = sum(count(span.of(text).strip()) for span in united(sorted(best)))
    return excerpt, max(0, count(text) - kept)


def _arranged(text: str, best: list[Span], order: str) -> str:
    # Models attend least to the middle. The best chunk goes last, beside the question, and the next best first.
    spans = united(sorted(best)) if order == "document" else best[1::2] + best[::2][::-1]
    return GAP.join(span.of(text).strip() for span in spans)


def united(spans: list[Span]) -> list[Span]:
    """Sorted spans, with those that touch or overlap made one."""
    found: list[Span] = []
    for span in spans:
        if found and span.start <= found[-1].end:
            span = Span(found.pop().start, span.end)
        found.append(span)
    return found
